"""Run both sides of each comparison in turn, and print their medians. A missed target is shown, and is no failure."""

import argparse
import os
import platform
import statistics
from importlib.metadata import version

from . import paths
from .conversations import conversations
from .mirror import mirror
from .topics import footprint, many_topics

GROUPS = [
    *(paths.backlog, paths.mirroring, paths.fields, paths.links, paths.live, paths.unary, paths.history, paths.agent),
    *(many_topics, footprint, conversations, mirror, paths.other_libraries, paths.startup, paths.marks),
]


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def report(comparison, rounds):
    if comparison.theirs is None:
        print(f"{comparison.path:<42}{figure(comparison.ours()):>9} {comparison.unit}", flush=True)
        return
    samples = {comparison.ours: [], comparison.theirs: []}
    for number in range(comparison.rounds or rounds):
        for side in list(samples)[:: -1 if number % 2 else 1]:
            samples[side].append(side())
    ours, theirs = map(statistics.median, samples.values())
    verdict = ""
    if comparison.target:
        is_rate = comparison.unit == "/s"
        met = ours / theirs >= comparison.target if is_rate else ours / theirs <= comparison.target
        verdict = f"{'at least' if is_rate else 'at most'} {comparison.target}{'' if met else ': MISSED'}"
    print(
        f"{comparison.path:<42}{figure(ours):>9} {comparison.unit:<13}"
        f"{comparison.baseline:<24}{figure(theirs):>9}{ours / theirs:>8.2f}x  {verdict}".rstrip(),
        flush=True,
    )


def main():
    groups = {group.__name__: group for group in GROUPS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(groups)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", metavar="FOLDER", help="use the grpc-go server there instead of the benchmark's own")
    options = parser.parse_args()
    if unknown := set(options.groups) - groups.keys():
        parser.error(f"there is no group {unknown.pop()!r}")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("grpcio", "protobuf"))
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, {libraries}")
    for name in options.groups or groups:
        for comparison in groups[name](options.peer):
            report(comparison, options.rounds)


if __name__ == "__main__":
    main()
