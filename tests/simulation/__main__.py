"""The simulation's command line."""

import argparse
import os
import subprocess
import sys
from functools import partial

from . import process

COMMAND = [sys.executable, "-m", "tests.simulation"]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("runs", nargs="*", metavar="SCENARIO[:SEED]", help="by default, every scenario")
    parser.add_argument("--seeds", type=int, default=100, help="how many seeds of each scenario to run")
    parser.add_argument("--first", type=int, default=0, help="the first of those seeds")
    parser.add_argument("--trace", action="store_true", help="print every event")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the seeds")
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    return parser.parse_args()


def start_workers(count):
    """The order of a set of strings depends on the hash seed, which can only be fixed when Python starts."""
    environment = {**os.environ, "PYTHONHASHSEED": "0"}
    workers = [subprocess.Popen([*COMMAND, *sys.argv[1:], f"--share={n}"], env=environment) for n in range(count)]
    return any([worker.wait() for worker in workers])  # noqa: C419 - wait for all of them.


def work(arguments):
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=not arguments.trace)
    process.install()
    # These import the SDK, so they come second.
    from .scenarios import SCENARIOS
    from .world import World

    def play(name, seed):
        SCENARIOS[name](World(f"{name}:{seed}"))

    runs = []
    for run in arguments.runs or SCENARIOS:
        name, _, seed = run.partition(":")
        if name not in SCENARIOS:
            sys.exit(f"there is no scenario {name!r}; choose from {', '.join(SCENARIOS)}")
        seeds = [int(seed)] if seed else range(arguments.first, arguments.first + arguments.seeds)
        runs += [(name, seed) for seed in seeds]
    runs = runs[arguments.share :: arguments.jobs]

    failed = []
    for name, seed in runs:
        if arguments.trace:
            print(f"=== {name}:{seed}")
        failure = process.run(f"{name}:{seed}", partial(play, name, seed), arguments.trace)
        if failure:
            failed.append(f"{name}:{seed}")
            print(f"{name}:{seed} failed: {failure}")
    print(f"=== {len(runs)} seeds, {len(failed)} failed")
    if failed and not arguments.trace:
        print(f"To see why: python -m tests.simulation {failed[0]} --trace")
    return bool(failed)


if __name__ == "__main__":
    arguments = parse_arguments()
    sys.exit(start_workers(arguments.jobs) if arguments.share is None else work(arguments))
