"""Finds lost wake-ups, which the next timeout or the next message would hide from an ordinary test.

While all is at rest, a thread that waits on one of the SDK's conditions is woken for nothing. It must go straight
back to sleep. If it finds work, or a deadline that no waiter was watching, somebody forgot to notify it.
"""

from .scheduler import MOMENT, place, require, sim

_LONGEST_POLL = 0.21


def _is_polling(thread):
    """Whether it may count on its timeout to find work. On the SDK's threads, only a round timeout is a poll."""
    is_round = thread.timeout == round(thread.timeout, 3)
    return thread.timeout <= _LONGEST_POLL and (is_round or not thread.is_the_sdks)


def wake_for_nothing():
    sleepers = [thread for thread in sim.threads if getattr(thread.blocked_on, "is_the_sdks", False)]
    for thread in sleepers:
        if not _goes_back_to_sleep(thread, sleepers):
            return


def _goes_back_to_sleep(thread, sleepers):
    condition = thread.blocked_on
    earliest = min(other.deadline for other in sleepers if other.blocked_on is condition)
    if condition.lock.holder or earliest < sim.now + MOMENT:  # A stall has made a waiter late.
        return True
    where = place(thread)
    is_polling = _is_polling(thread)
    sim.trace(f"wakes {thread.name}#{thread.ident} for nothing")
    if sim.run_alone(thread) or thread.blocked_on is not condition:
        require(is_polling, f"a lost wake-up: {thread.name} had work to do, and slept at {where}")
        return False
    if thread.deadline < earliest - MOMENT and place(thread) == where:
        sim.fail(f"a lost wake-up: {thread.name} had an earlier deadline, and slept at {where}")
    return sim.is_at_rest()
