from laichat_client.subscription import Arrivals, inbox
from laichat_client.subscription.inbox import Inbox

from .support.waiting import in_thread, until


def test_reading_ahead_is_bounded_and_holds_deliveries_back_until_the_reader_stops(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(inbox, "monotonic", lambda: now[0])
    arrivals = Arrivals()
    box = Inbox(arrivals, max_count=2, max_bytes=1000)

    def read():
        for sequence in range(1, 9):
            with arrivals.lock:
                box.add(bytes([sequence] * 10))

    reader = in_thread(read)
    for queued in (2, 7, 7):  # The second request for more room changes nothing.
        until(lambda: box.is_blocked)
        assert box.qsize() == queued
        with arrivals.lock:
            box.read_ahead(50)
    with arrivals.lock:
        assert box.peek() is None
        now[0] += 1
        assert [frame[0] for frame in iter(box.peek, None) if box.remove(frame)] == [1, 2, 3, 4, 5, 6, 7]
    reader.result(5)
