"""The benchmark's verdicts, and the page that it writes. With --peer, its rows run too."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import page
from benchmarks.rows import CHART, HEADLINES, RESOURCES, Result, Row, measure

from ..support.waiting import ROOT, clean_environment


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (Result("rate", 240, "stub", 100, 2.4), "at least 2.4: met"),
        (Result("rate", 239, "stub", 100, 2.4), "at least 2.4: MISSED"),
        (Result("delay", 140, "stub", 100, 1.5, "µs"), "at most 1.5: met"),
        (Result("delay", 160, "stub", 100, 1.5, "µs"), "at most 1.5: MISSED"),
        (Result("alone", 4, target=5, unit="s"), "at most 5: met"),
        (Result("alone", 6, target=5, unit="s"), "at most 5: MISSED"),
        (Result("no target", 1, "stub", 100), "0.01x"),
    ],
)
def test_a_rate_must_reach_its_target_and_a_cost_stay_below(result, verdict):
    assert str(result).endswith(verdict)


def test_sides_take_turns_and_a_shared_baseline_runs_once_a_round():
    order = []

    def side(name, *figures):
        remaining = list(figures)

        def run():
            order.append(name)
            return remaining.pop()

        return run

    stub = side("s", 1, 2, 90)
    rows = [Row("a", side("a", 8, 6, 1), "stub", stub, rounds=3), Row("b", side("b", 4, 4, 4), "stub", stub, rounds=3)]
    assert [result.ratio for result in measure(rows)] == [3, 2]
    assert "".join(order) == "asb" + "bsa" + "asb"


def test_a_run_replaces_the_figures_of_the_page_and_keeps_its_text(tmp_path):
    shutil.copy(ROOT / "docs/performance.rst", tmp_path)
    results = [
        Result("fast_call", 12_345, "stub", 5000, place=HEADLINES),
        Result("level_call", 95, "stub", 100),
        Result("slow_call", 50, "stub", 100),
        Result("late_call", 200, "stub", 100, unit="µs"),
        Result("Topics", 7, unit="threads", place=RESOURCES),
        Result("Topics", 9, unit="MiB", place=RESOURCES),
        Result("laichat-client", 800, "this & that", 200, place=CHART),
    ]
    page.write(results, tmp_path)
    text = (tmp_path / "performance.rst").read_text(encoding="utf-8")
    page.write(results, tmp_path)
    assert (tmp_path / "performance.rst").read_text(encoding="utf-8") == text

    headlines, rest = text.split("Where is it slower")
    assert "``fast_call``  12,300/s  stub           2.47" in headlines
    assert [name for name in ("fast", "level", "slow", "late") if f"{name}_call" in rest] == ["slow", "late"]
    assert "Topics  7 threads, 9 MiB" in rest
    assert "post_message``" not in text
    assert "make soak" in text
    ours, theirs = ElementTree.parse(tmp_path / "performance.svg").findall("{*}rect")
    assert int(ours.get("width")) == pytest.approx(4 * int(theirs.get("width")), abs=2)


@pytest.mark.usefixtures("start_peer")  # The benchmark starts its own, so only `make interop` runs this.
@pytest.mark.parametrize(
    "groups",
    [
        "loop large group history live",
        "posts calls agent replies context asks waiting",
        "parts prompts routing digests huge",
    ],
)
def test_the_rows_run(groups):
    pytest.importorskip("grpc_tools")
    command = [sys.executable, "-m", "benchmarks", "--size=trial", *groups.split()]
    run = subprocess.run(command, cwd=ROOT, env=clean_environment(), capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    assert set(groups.split()) <= set(run.stdout.splitlines())
