"""Gather deliveries into lists, for ``Subscription.batches``."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..._process.clock import monotonic
from ...errors import RpcError
from ..threads.driver import Driver
from ..threads.inbox import Inbox
from .delivery import Delivery, is_current, origin_of, size_of


def batches(driver: Driver, size: int, max_wait: float) -> Iterator[list[Delivery]]:
    while True:
        batch: list[Delivery] = []
        try:
            if not _gather(driver, batch, size, max_wait):
                return
        except BaseException:
            # The application may catch Ctrl-C or an alarm, and go on reading. These deliveries have left the queue and
            # would never be marked, so put them back.
            driver.inbox.put_back([(origin_of(delivery), delivery) for delivery in batch])
            raise
        yield batch


def _gather(driver: Driver, batch: list[Delivery], size: int, max_wait: float) -> bool:
    """Fill the batch, and return ``False`` if the loop has ended instead."""
    inbox = driver.inbox
    deadline = math.inf
    ended_generations = inbox.ended_generations
    room = driver.options.max_queued_bytes
    while driver.handle_halt():
        with driver.lock:
            if ended_generations != inbox.ended_generations:
                # A generation has ended, and its messages will come again. Drop them, or the batch could hold one
                # twice.
                ended_generations = inbox.ended_generations
                batch[:] = filter(is_current, batch)
                room = driver.options.max_queued_bytes - sum(map(size_of, batch))
            try:
                room = _fill(inbox, batch, size, room)
            except RpcError as error:  # The frame is garbled.
                driver.fail(error)
            if batch and not inbox.halted:
                # The wait counts from the first delivery, even if that was dropped since. If it began again with each
                # stream, streams that end within `max_wait` would never yield a batch.
                deadline = min(deadline, monotonic() + max_wait)
                if len(batch) == size or room <= 0 or monotonic() >= deadline:
                    return True
            inbox.wait(deadline if batch and deadline < math.inf else None)
    return False


def _fill(inbox: Inbox, batch: list[Delivery], size: int, room: int) -> int:
    """Add what is waiting, up to a count or just past a number of bytes. Return the bytes that are left."""
    while len(batch) < size and room > 0 and (delivery := inbox.take()):
        batch.append(delivery)
        room -= size_of(delivery)
    return room
