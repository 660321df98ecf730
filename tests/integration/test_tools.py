"""examples/tools.py as the tools of a pydantic-ai agent, whose model makes the calls that a test lists."""

import asyncio
import json
import runpy
import sys
from contextlib import closing

import pydantic_ai
import pytest
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from laichat_client import AuthorType, whole_texts

from ..support.services import FakeService
from .programs import EXAMPLES, model_settings

EXAMPLE = runpy.run_path(str(EXAMPLES / "tools.py"))
LONG_TEXT = "word " * 1500 + "end"


@pytest.fixture
def fake():
    with closing(FakeService(max_content=1000)) as running:
        yield running


@pytest.fixture
def call(fake):
    """Let the model call one tool, and return the JSON that it gets back."""
    tools = EXAMPLE["chat_tools"](fake.client(), "ops")

    def call(name, **arguments):
        def model(messages, info):
            if len(messages) == 1:
                return ModelResponse([ToolCallPart(name, arguments)])
            return ModelResponse([TextPart(messages[-1].parts[0].model_response_str())])

        return json.loads(asyncio.run(pydantic_ai.Agent(FunctionModel(model), tools=tools).run("Go.")).output)

    return call


def test_the_model_pages_through_whole_texts_and_sees_no_part_or_note(fake, call):
    first = fake.server.say("ops", "first")
    fake.client("dba").reply(first, LONG_TEXT)
    fake.server.say("ops", "⟦⏳⟧ Thinking", author="dba", author_type=AuthorType.AGENT, reply_to=first)
    later = [fake.server.say("ops", f"later {number}").content for number in range(16)]  # A page ends amid the parts.

    newest = call("read_messages")
    older = call("read_messages", before=newest["before"])
    assert [m["content"] for m in older["messages"] + newest["messages"]] == ["first", LONG_TEXT, *later]
    assert older["before"] is None


def test_a_paste_is_cut_and_the_model_is_told(fake, call):
    fake.server.say("ops", "x" * 630_000)
    (paste,) = call("read_messages")["messages"]
    assert (len(paste["content"]), paste["cut"]) == (8000, True)


def test_the_model_posts_a_long_text_and_finds_its_author(fake, call):
    fake.client().sync_topic_memberships(["ops"])
    posted = call("post_message", text=LONG_TEXT)
    assert [(m.id, m.content) for m in whole_texts(fake.server.messages("ops"))] == [(posted["id"], LONG_TEXT)]
    assert posted["author_id"] in [participant["author_id"] for participant in call("list_participants")]


def test_the_models_mistakes_go_back_to_it(fake, call):
    assert "before" in call("read_messages", before=-1)["error"]
    for text in (" ", "x" * 100_000):
        assert "error" in call("post_message", text=text)
    assert fake.server.messages("ops") == []


def test_the_script_prints_the_models_answer(fake, model, start):
    program = start(sys.executable, EXAMPLES / "tools.py", "ops", "Hi", env=fake.environment(**model_settings(model)))
    assert (program.process.wait(60), program.stdout) == (0, "<text 1>\n")
