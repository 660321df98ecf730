"""Threads mark in random order while streams end, connections reset and ACKs fail. `make soak` runs it long."""

import logging
import random
import time
from collections import Counter

import pytest

from laichat_client import Backoff, ClosedError

from .support.waiting import in_thread, until

SEED = 111
ENDINGS = ["UNAVAILABLE", "OK", "INTERNAL", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "CANCELLED"]


def mark_in_random_order(sub, processed, dice):
    held = []
    while True:
        try:
            d = sub.get(timeout=0.005)
        except ClosedError:
            return
        held.extend([d] * (d is not None))
        while held and (d is None or dice.random() < len(held) / 20):
            chosen = held.pop(dice.randrange(len(held)))
            processed.add(chosen.message.sequence)
            sub.mark_processed(chosen)


def inject(service, sub, dice):
    """Cause one fault, and wait until the subscription has met it."""
    fault = dice.choice(["stream ended", "connection reset", "ACK lost", "ACK's reply lost"])
    generation, acks = sub.stats().generation, service.calls("Acknowledge")
    if "ACK" in fault:
        service.fail("Acknowledge", dice.choice(ENDINGS[2:]), after_commit="reply" in fault)
        until(lambda: service.calls("Acknowledge") > acks or not sub.stats().unmarked)
        return fault if service.calls("Acknowledge") > acks else None
    service.reset() if fault == "connection reset" else service.end_streams(dice.choice(ENDINGS))
    until(lambda: sub.stats().generation > generation)
    return fault


@pytest.mark.timeout(3600)
def test_the_cursor_never_passes_an_unprocessed_message_and_reaches_the_end(service, request, caplog):
    caplog.set_level(logging.ERROR, "laichat_client")
    wanted_faults, each = (10_000, 100) if request.config.getoption("--soak") else (150, 40)
    dice, began = random.Random(SEED), time.monotonic()
    sub = service.client().subscribe("ops", max_queued=200, reconnect=Backoff(0.001, 0.005))
    said, processed, faults, checked = [], set(), Counter(), 0
    markers = [in_thread(mark_in_random_order, sub, processed, random.Random(SEED + n)) for n in range(4)]

    def check_cursor():
        nonlocal checked
        cursor = service.cursor()
        while checked < len(said) and said[checked] <= cursor:
            assert said[checked] in processed
            checked += 1
        return checked

    while faults.total() < wanted_faults:
        said.extend(service.say(each, gap=dice.randrange(3)))
        until(lambda: len(said) - check_cursor() < 10 * each and sub.stats().connected)
        faults.update(filter(None, [inject(service, sub, dice)]))
        check_cursor()
    until(lambda: check_cursor() == len(said))
    sub.close()
    assert [marker.result(5) for marker in markers] == [None] * 4
    assert processed == set(said)
    print(f"{len(said)} messages, {dict(faults)}, {sub.stats().generation} streams, {time.monotonic() - began:.0f} s")
