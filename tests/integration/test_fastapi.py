"""examples/fastapi_agent.py under uvicorn."""

import http.client
import signal
import socket
import sys
from contextlib import closing

import pytest

from .programs import EXAMPLES, free_port


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def launch(fake, start, port):
    fake.add_topic("general")

    def launch(status_port):
        settings = fake.environment(STATUS_URL=f"http://127.0.0.1:{status_port}/live", PYTHONPATH=EXAMPLES)
        program = start(sys.executable, "-m", "uvicorn", "fastapi_agent:app", f"--port={port}", env=settings)
        program.wait_for_log("Uvicorn running")
        return program

    return launch


def liveness(port):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/live")
        return connection.getresponse().status


def test_a_handler_uses_the_lifespans_session_and_sigterm_lets_it_finish(fake, launch, port):
    program = launch(status_port=port)  # The handler calls its own server, so the loop must be free meanwhile.
    fake.delay("AgentPostMessage", 1)
    question = fake.server.say("general", "/status " + "x" * 630_000)
    program.until(lambda: fake.calls("AgentPostMessage"))
    assert program.stop() in (0, -signal.SIGTERM)  # uvicorn raises the signal again after its shutdown.
    assert fake.server.messages("general")[-1].content == "The site answers with 200."
    assert fake.cursor(topic="general") >= question.sequence
    assert "Application shutdown complete" in program.stderr
    assert "Traceback" not in program.stderr


def test_a_site_that_is_down_is_reported_and_a_stopped_agent_fails_liveness(fake, launch, port):
    with socket.socket() as deaf:  # It holds a port, and refuses connections.
        deaf.bind(("127.0.0.1", 0))
        program = launch(status_port=deaf.getsockname()[1])
        question = fake.server.say("general", "/status")
        assert fake.server.wait_for_reply(question, timeout=15).content == "The site does not answer."
    assert liveness(port) == 200
    fake.rotate_token("bot")
    fake.end_streams()
    program.until(lambda: liveness(port) == 503)
