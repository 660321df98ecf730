"""Hand out the messages of any number of topics, and acknowledge those that the application has marked.

Start here. These words matter throughout, and the manual's glossary has the rest:

- To **mark** is to call ``mark_processed``. An **ACK** is the call that then moves the server's **cursor**.
- A **frame** is one item of a gRPC stream.
- A **generation** is a run of one topic's deliveries whose marks can be acknowledged together. It begins when a stream
  is ready, and ends when that stream is given up. Only a fork carries a generation over to the next stream.
- A mark is **late** if its delivery's generation has ended.

The package has three layers, and imports point down only:

    api        what the application and the agent call: Subscription, Delivery, batches, drain and flush
    threads    all that waits or makes a call: the driver, the readers and the inbox
    rules      all that decides: the ledger, the machine and the feed. Nothing there waits or does I/O.

A subscription has one ``Driver`` and one ``Inbox``. Each of its topics has a ``Feed``, which holds that topic's queue
of frames, its ``Ledger`` and its ``Machine``. The ledger knows how far an ACK may go. The machine knows when to send
one, and when to open or give up a stream.

Threads
-------

    a reader for each topic      opens the topic's stream, and puts its frames into the inbox
    the driver's threads         watch the timers, send ACKs and probes, close connections, and log.
                                 There is one at rest, and more while calls are in flight.
    a watcher, for ALL_TOPICS    lists the topics every few seconds, and adds the new ones
    the application's threads    take deliveries and mark them, and call flush, stop and close

The lock
--------

A subscription has one re-entrant lock, ``Driver.lock``. It guards the inbox and every feed, ledger and machine. Each of
the threads above takes it briefly, and waiting on a condition releases it. No I/O, logging or application code runs
under it. The one busy path that does without it is a reader appending a frame; ``Feed.append`` says why that is safe.

The application's threads can be interrupted at any line, by Ctrl-C or by a signal handler that calls ``close``. So they
never run a machine. They queue a ``Trigger``, and one of the SDK's threads runs the machine for them.

No one thread owns a machine. A reader runs it for the events of its stream, and a driver thread for timers and for the
answers to calls. Whichever comes first also handles the queued triggers.

A message
---------

1. ``threads.reader`` receives a frame, and ``Inbox.put`` appends it, undecoded, to the feed's queue.
2. The application asks for a delivery. ``Feed.take`` decodes the frame, and enters it in the ledger as unmarked.
3. ``mark_processed`` removes that entry, and queues the trigger MARKED. If an ACK's answer or timer is about to wake
   the machine anyway, no trigger is needed.
4. A driver thread runs the machine, which returns ``Acknowledge``. ``rules.acks`` decides when.
5. ``threads.stream_calls`` makes the call. The machine gets ``AckAnswered``, and records the cursor in the ledger.

A reconnect
-----------

1. The stream ends, and the reader runs the machine with ``StreamEnded``. Or a driver thread runs it for a timer, and
   ``rules.probes`` finds that a silent stream is dead.
2. The machine ends the generation. The ledger lets go of its unmarked deliveries, and the feed drops its queued frames.
   None of them was acknowledged, so all will come again.
3. The machine returns ``Cancel``, and a driver thread closes the connection. That frees a reader that is still on it.
4. After a pause, a driver thread gives the machine a TICK, and it returns ``Open``. ``threads.streams`` passes that to
   the same reader, which subscribes on a new connection.
5. The reader runs the machine with ``Ready``, and the next generation begins. A driver thread probes for the topic's
   head. With ``after=``, the reader first gets the missing messages from History (``threads.backfill``).
6. The server resumes from its own cursor. The first frame shows the ledger where that is (``Feed.catch_up``). From
   there on, the replays are queued and handed out like any message.

A late mark
-----------

``Feed.mark`` passes it to ``Ledger.mark_late``, on the application's thread. By default it does not count:
``mark_processed`` returns ``False``, and the message is handed out again.

It counts if marks are **remembered**. They are with ``remember_marks`` or ``after=``, in an agent, and in a topic that
``ALL_TOPICS`` found later. The ledger also begins to remember by itself, once two generations have lost the mark of one
message. What happens next depends on where the replay is:

    yet to arrive         the reader skips it on arrival, unless other frames are queued before it
    queued                the marking thread skips it, or else the thread that takes the frame before it
    handed out already    the mark counts for that delivery too

``Feed.skip_marked`` does the skipping. In each case the new stream sends the ACK, since the old one no longer can.

A flush
-------

1. On the caller's thread, ``api.flush`` reads from each ledger how far the application has marked without a gap. That
   is the topic's goal.
2. It queues the trigger FLUSH, and waits on ``Driver.changed``.
3. The machine returns ``Acknowledge`` without waiting for the usual interval. If an ACK is in flight, it does so when
   that one is answered.
4. A driver thread makes the call, and runs the machine with ``AckAnswered``. That wakes the caller.
5. The caller returns once the server has stored each goal. It raises after its timeout, or as soon as it is clear that
   the marks were lost with their stream. A late mark that did not count is part of no goal, so it causes no error.

``close`` is a stop, a flush, and then the trigger CLOSE, which cancels the streams. See ``api.lifecycle``.

Read ``rules.ledger`` next, then ``rules.machine``, and then ``threads.driver``.
"""

from .api.delivery import AsyncCalls, Delivery, for_attempt
from .api.intake import Intake
from .api.lifecycle import close_client, subscribe
from .api.subscription import Subscription, SubscriptionGroup
from .rules.options import ALL_TOPICS, AllTopics, Position, SubscriptionOptions
from .rules.stats import SubscriptionStats

__all__ = [
    "ALL_TOPICS",
    "AllTopics",
    "AsyncCalls",
    "Delivery",
    "Intake",
    "Position",
    "Subscription",
    "SubscriptionGroup",
    "SubscriptionOptions",
    "SubscriptionStats",
    "close_client",
    "for_attempt",
    "subscribe",
]
