"""Measure each row beside its baseline, and say whether it meets its target. A missed target is no failure.

A run without arguments also rewrites the figures and the chart of docs/performance.rst.
"""

import argparse
import logging
import resource
import sys
import time

from tests.support.waiting import ROOT

from . import agents, calls, commands, conversations, mirror, page, resources, retries, rivals, streams, texts, topics
from .rows import measure
from .stage import Stage, generated

# These run at every size and behind HAProxy.
CORE = [
    *(streams.loop, streams.large, topics.group, calls.history, calls.posts),
    *(agents.agent, agents.replies, conversations.context, conversations.asks),
    *(texts.parts, texts.prompts, texts.routing, texts.digests),
]
# Ten times as many would only take longer.
FIXED = [streams.live, calls.calls, conversations.waiting, topics.topics, commands.commands]
# A proxy would change nothing, or they bring their own link.
DIRECT = [
    *(streams.fields, streams.links, agents.workers, resources.resources, resources.marks),
    *(retries.retries, texts.huge, mirror.mirror, rivals.rivals),
]
GROUPS = {group.__name__: group for group in CORE + FIXED + DIRECT}
SIZES = {"trial": 0.01, "usual": 1, "tenfold": 10}


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("-k", dest="text", default="", help="only the rows that have this text in their name")
    parser.add_argument("--size", choices=SIZES, default="usual", help="a trial shows only that the rows run")
    parser.add_argument("--haproxy", action="store_true", help="put HAProxy in front of the server, for both sides")
    parser.add_argument("--rounds", type=int, metavar="N", help="measure each row N times at most")
    options = parser.parse_args(arguments)
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"there is no group {unknown.pop()!r}; choose from {', '.join(GROUPS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def chosen_groups(options):
    if options.groups:
        return [GROUPS[name] for name in options.groups]
    if options.size == "tenfold" and not options.text:
        return CORE
    if options.haproxy and not options.text:
        return CORE + FIXED
    return GROUPS.values()


def run(options):
    """Print each result as it comes, and return them all."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))  # Each topic has a connection.
    logging.getLogger("laichat_client").setLevel(logging.ERROR)  # A reset logs a warning for each topic.
    generated()  # Before any stopwatch runs.
    rounds = options.rounds or (None if options.size == "usual" else 1)
    results = []
    for group in chosen_groups(options):
        with Stage(SIZES[options.size], haproxy=options.haproxy) as stage:
            rows = [row for row in group(stage) if options.text.lower() in row.name.lower()]
            if rows:
                print(f"\n{group.__name__}", flush=True)
            for result in measure(rows, rounds):
                print(result, flush=True)
                results.append(result)
    return results


def main(arguments):
    options = parse(arguments)
    print(page.machine())
    began = time.monotonic()
    results = run(options)
    if not results:
        sys.exit(f"no row has {options.text!r} in its name")
    missed = [result for result in results if result.missed]
    print(f"\n{len(results)} rows took {time.monotonic() - began:.0f} s, and {len(missed)} missed their target")
    for result in missed:
        print(result)
    if not arguments:
        page.write(results, ROOT / "docs")
        print("\nRewrote docs/performance.rst and docs/performance.svg")


if __name__ == "__main__":
    main(sys.argv[1:])
