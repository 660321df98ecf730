"""Hand out the messages of any number of topics, and acknowledge those that the application has marked.

Start here. The manual's glossary explains the words, such as *cursor*, *generation* and *seam*. In this package, to
*mark* always means ``mark_processed``, and a *frame* is one item of a gRPC stream.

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

A message
---------

1. ``threads.reader`` receives a frame, and ``Inbox.put`` appends it, undecoded, to the feed's queue.
2. The application asks for a delivery. ``Feed.take`` decodes the frame, and enters it in the ledger as unmarked.
3. ``mark_processed`` removes that entry. If the machine has no ACK or ACK timer pending, it gets the trigger MARKED.
4. A driver thread runs the machine, which returns ``Acknowledge``. ``rules.acks`` decides when.
5. ``threads.stream_calls`` makes the call. The machine gets ``AckAnswered``, and records the cursor in the ledger.

A reconnect
-----------

1. The reader reports ``StreamEnded``, or ``rules.probes`` finds that a silent stream is dead.
2. The machine ends the generation and returns ``Cancel``. The ledger lets go of its unmarked deliveries, and the feed
   drops its queued frames. None of them was acknowledged, so all will come again.
3. After a pause, the machine returns ``Open``. ``threads.streams`` passes that to the reader, which subscribes.
4. The reader reports ``Ready``, and the next generation begins. The server resumes from its own cursor. With
   ``after=``, ``threads.backfill`` first reads the missing messages from History.

A late mark of the old generation's delivery does not count, unless marks are remembered. In that case the feed skips
the message's replay, and the new stream acknowledges it.

A flush
-------

1. ``api.flush`` reads from each ledger how far the application has marked without a gap. That is the topic's goal.
2. It queues the trigger FLUSH, so that the machine sends the ACK without waiting for the usual interval.
3. It waits on ``Driver.changed`` until the server has stored each goal. It raises after its timeout, or as soon as it
   is clear that the marks were lost with their stream.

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
