"""The rules for what a message says: marks, parts, mentions, commands and prompts. Nothing here makes a call.

A text that the server finds too long is posted in **parts**. The first line of each is its **mark**. The first
part is the **head**, and the others reply to it, so the parts of two texts cannot be confused::

    Alice: Tell me everything.
     |-- helper: ⟦⏳⟧ Looking into it       a note, which is never an answer
     '-- helper: ⟦1/…⟧ ...                  the head
          |-- helper: ⟦2/…⟧ ...
          '-- helper: ⟦3/3⟧ ...             the last part, which finishes the text

``cutting`` makes the parts, and ``joining`` gives readers the whole text again.

Two words mean something else in a subscription. There, a mark is ``mark_processed``, and the head is a topic's newest
message.
"""
