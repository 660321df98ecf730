"""A few seconds of the simulation. ``make simulate`` and ``make soak`` run many more seeds."""

import subprocess
import sys

import pytest

from ..support.waiting import ROOT
from .scenarios import SCENARIOS
from .seeds import ONCE_FAILED


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout[-5000:]
    return done.stdout


@pytest.mark.timeout(600)  # It is all computation, which takes many times as long under emulation.
def test_the_first_seeds_of_every_scenario_keep_every_invariant():
    assert f"=== {20 * len(SCENARIOS)} seeds, 0 failed" in simulate("--seeds=20")


def test_the_seeds_that_once_failed_pass():
    assert f"=== {len(ONCE_FAILED)} seeds, 0 failed" in simulate(*ONCE_FAILED)


def test_a_seed_replays_exactly_whatever_ran_before_it():
    runs = [f"{name}:{seed}" for name in SCENARIOS for seed in range(2)]
    forward = simulate("--trace", *runs).split("=== ")[1:-1]
    backward = simulate("--trace", *reversed(runs)).split("=== ")[1:-1]
    assert len(forward) == len(runs)
    for trace, replay in zip(forward, reversed(backward), strict=True):
        assert trace.splitlines() == replay.splitlines()
