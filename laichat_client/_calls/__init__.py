"""The service's calls, and what is built from them. They all block, on the caller's thread.

    service, paging, participants    the unary calls, however many requests one takes
    posting, long_posts, notes       post a message, a reply, a text in parts or a progress note
    keys                             the idempotency keys of those posts
    texts, periods                   read a long text's parts, or the messages between two times
    surroundings, context            read the messages around a message, and choose those that a model needs
    following, replies               poll History for new messages, and for answers among them
    asking, outage_meter             delegate tasks, and wait for their answers
    attempt                          how all these behave inside an agent's handler

A *mark* here is the sign that begins a part or a note; see ``_texts``.
"""
