"""Runs the SDK's real threads under a seeded scheduler, on a virtual clock and a simulated network.

    python -m tests.simulation --seeds 500          500 seeds of every scenario
    python -m tests.simulation drain:17 --trace     one seed again, event by event

A seed decides the options, the faults and the order in which threads run. On the same code and the same
version of Python, it does the same every time. The SDK does not know that it is simulated.

    scheduler       which thread runs next, the clock, and the check for hangs
    wake_ups        the check for lost wake-ups
    stand_ins       threads, locks, conditions and an event loop that obey the scheduler
    stalls          pauses between the SDK's lines, traps, and the check for loops that spin
    kernel          forks, as the parent sees them
    process         puts those in place, and resets the SDK's globals between seeds
    network         gRPC channels that lead to the fake's service, and their faults
    world           the story of a seed, and the checks that hold for every application
    subscribers     applications that read a subscription
    agents          applications that are agents
    texts           agents that post long texts and notes
    scenarios       which applications meet which events
    seeds           the seeds that once failed
    private         every private name of the SDK that the simulation uses
"""
