import re
from contextlib import closing

import pytest

from ..support.services import PeerService
from .model_server import ModelServer

pytest.register_assert_rewrite("tests.integration.programs")

from .programs import Program  # noqa: E402 - its assertions are rewritten only if it is imported later.


@pytest.fixture
def start(tmp_path):
    """Start programs in the test's folder. They are killed afterwards, and a failed test shows their logs."""
    programs = []

    def start(*command, **options):
        programs.append(Program(command, tmp_path / f"program{len(programs)}", **options))
        return programs[-1]

    yield start
    for program in reversed(programs):
        program.kill()
    for program in programs:
        print("$", *program.process.args, f"\n{program.stdout[-2000:]}{program.stderr[-6000:]}")


@pytest.fixture
def peer():
    with closing(PeerService()) as running:
        yield running


@pytest.fixture
def model():
    """It names each call by the number of the last "question N" in its prompt."""

    def name_call(instructions, prompt):
        numbers = re.findall(r"question (\d+)", prompt)
        return int(numbers[-1]) if numbers else None

    with closing(ModelServer(name_call)) as server:
        yield server
