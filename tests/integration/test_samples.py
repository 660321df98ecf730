"""The samples against what people type and models answer, on a server that takes 4,000 characters."""

import re
import signal
import sys
from contextlib import closing

import pytest

from laichat_client import AuthorType, whole_texts

from ..support.samples import MIRROR, README_AGENT, README_ECHO, mirrored, sample
from ..support.services import PeerService
from ..support.waiting import clean_environment
from .programs import EXAMPLES, free_port, model_settings

PASTES = ["ERROR disk full\n" * 10_000, "ошибка диска 💥\n" * 42_000]


class Chat:
    """The topic ``general``, in which a sample runs as ``helper`` and gets every message."""

    def __init__(self, peer, model, start):
        self.peer = peer
        self._model = model
        self._start = start
        self._topic = peer.add_topic("general")
        self._reader = peer.client("reader")

    def launch(self, *arguments, agent="helper"):
        if not self.cursor(agent):
            self.peer.rewind(agent, self._topic)
        settings = self.peer.environment(agent, **model_settings(self._model))
        return self._start(sys.executable, *arguments, env=settings)

    def say(self, content):
        return self.peer.say(content=content, topic=self._topic)[0]

    def cursor(self, agent="helper"):
        return self.peer.cursor(agent, self._topic)

    def answer(self, program, content, agent="helper"):
        """Say something, wait until the program has acknowledged it, and return its one answer."""
        sequence = self.say(content)
        program.until(lambda: self.cursor(agent) >= sequence)
        (answer,) = self.answers(sequence)
        return answer

    def answers(self, sequence):
        question, *later = whole_texts(self._reader.history("general", after=sequence - 1))
        assert question.author_type is AuthorType.HUMAN
        return [m.content for m in later if m.reply_to_message_id == question.id and not m.delegation]


@pytest.fixture
def chat(model, start):
    with closing(PeerService("-content-max", "4000")) as peer:
        yield Chat(peer, model, start)


@pytest.fixture(params=["README", "team.py"])
def launch_agent(request, chat):
    """Starts an agent that has a model, and returns it with its name."""
    if request.param == "README":
        return lambda: (chat.launch("-c", README_AGENT), "helper")

    def launch_team():
        for name in ("dba", "netops"):
            chat.launch(EXAMPLES / "team.py", name, "general", agent=name)
        return chat.launch(EXAMPLES / "team.py", "coordinator", "general", agent="coordinator"), "coordinator"

    return launch_team


def test_the_readmes_echo_repeats_whatever_is_typed(chat):
    program = chat.launch("-c", README_ECHO)
    for content in ["hi", "x" * 3995, PASTES[0].strip(), "⟦1/…⟧\nhi"]:
        assert chat.answer(program, content) == f"You said: {content}"


@pytest.mark.parametrize("name", ["plain_loop.py", "probes.py", "monitoring.py"])
def test_an_echo_that_cannot_be_posted_becomes_an_apology(chat, name):
    port = [f"--port={free_port()}"] if name in ("probes.py", "monitoring.py") else []
    program = chat.launch(EXAMPLES / name, "general", *port)
    assert chat.answer(program, PASTES[0]) == f"You said: {PASTES[0]}"
    for content in [PASTES[1], "x" * (5 << 20)]:
        assert chat.answer(program, content) == "Sorry, I cannot repeat that."
    assert chat.answer(program, "hi") == "You said: hi"


def test_the_plain_loop_outlives_an_outage_and_obeys_sigterm_during_one(chat):
    program = chat.launch(EXAMPLES / "plain_loop.py", "general")
    program.wait_for_log("listening")
    chat.peer.database("INTERNAL")
    first = chat.say("one")
    program.wait_for_log("is not answered yet")
    chat.peer.database("OK")
    program.until(lambda: chat.cursor() > first)

    chat.peer.database("INTERNAL")
    posts = chat.peer.calls("AgentPostMessage")
    second = chat.say("two")
    program.until(lambda: chat.peer.calls("AgentPostMessage") > posts)
    assert program.stop(timeout=30) == 0
    chat.peer.database("OK")
    assert (chat.answers(first), chat.answers(second), chat.cursor() < second) == (["You said: one"], [], True)


@pytest.mark.parametrize(
    "page, containing, command",
    [("agents", "All green", "@helper"), ("agents", "/weekday", "/weekday"), ("teams", "d.ask", "@helper")],
)
def test_the_manuals_agents_answer_a_paste(chat, page, containing, command):
    if page == "teams":
        chat.launch("-c", sample(page, containing), agent="dba")
    program = chat.launch("-c", sample(page, containing))
    for paste in PASTES:
        assert chat.answer(program, f"{command} {paste}")


def test_the_manuals_on_error_gives_up_only_on_a_bad_message(chat):
    program = chat.launch("-c", sample("agents", "/weekday"))
    assert chat.answer(program, "/weekday 2030-12-31") == "That is a Tuesday."
    assert chat.answer(program, "/weekday soon").startswith("Write the date")

    chat.peer.fail("AgentPostMessage", "PERMISSION_DENIED", count=3)  # An apology would get through.
    question = chat.say("/weekday 2031-01-01")
    assert program.process.wait(30) == 1
    assert (chat.answers(question), chat.cursor() < question) == ([], True)


def test_an_agent_answers_a_paste_and_the_question_after_it(chat, model, launch_agent):
    model.misbehave = lambda prompt: 400 if len(prompt) > 400_000 else 429 if len(prompt) > 40_000 else None
    program, name = launch_agent()
    for paste in PASTES:
        answer = chat.answer(program, f"@{name} what is this? {paste} And why?", name)
        assert "what is this?" in model.prompts[answer]
        assert "And why?" in model.prompts[answer]
    for _ in range(20):
        chat.say(PASTES[0])
    answer = chat.answer(program, f"@{name} hi there", name)
    assert "hi there" in model.prompts[answer]


def test_an_agent_tells_the_person_when_the_models_answer_is_unusable(chat, model, launch_agent):
    program, name = launch_agent()
    for unusable in ["", " \n", 400, 403, 413, 422]:
        model.misbehave = lambda prompt, unusable=unusable: unusable if "why?" in prompt else None
        assert chat.answer(program, f"@{name} why?", name).startswith("Sorry")

    model.misbehave = lambda prompt: "First. " + "x" * 9000 + " Last."
    answer = chat.answer(program, f"@{name} why?", name)
    assert answer == "First. " + "x" * 9000 + " Last."

    model.misbehave = lambda prompt: "a\0b \ud83d"
    assert chat.answer(program, f"@{name} why?", name) == "a\ufffdb \ufffd"


def test_the_readmes_agent_apologises_for_an_answer_of_over_50_parts(chat, model):
    model.misbehave = lambda prompt: None if prompt == "Hi" else "x" * 250_000
    assert chat.answer(chat.launch("-c", README_AGENT), "@helper why?").startswith("Sorry")


def test_the_readmes_agent_answers_once_after_a_kill_between_its_note_and_its_answer(chat, model):
    model.hold(1)
    program = chat.launch("-c", README_AGENT)
    question = chat.say("@helper question 1")
    program.until(lambda: model.calls)
    program.kill()
    model.release()
    chat.launch("-c", README_AGENT).until(lambda: chat.cursor() >= question)
    stored = chat.peer.client("reader").history("general", after=question)
    assert [message.content for message in stored] == ["⟦⏳⟧ Looking into it", "<text 2>"]


@pytest.mark.parametrize("launch_agent", ["team.py"], indirect=True)
def test_the_team_answers_a_question_whose_context_is_refused(chat, model, launch_agent):
    program, name = launch_agent()
    chat.say("a forbidden word")
    for refusal in [400, 403, 413, 422, " "]:
        model.misbehave = lambda prompt, refusal=refusal: refusal if "forbidden" in prompt else None
        answer = chat.answer(program, f"@{name} why?", name)
        assert "why?" in model.prompts.get(answer, "")
        assert "Sorry" not in model.prompts[answer]  # The specialists have answered too.

    model.misbehave = lambda prompt: 400 if "<text" in prompt else None  # Earlier answers, and the findings.
    assert model.prompts[chat.answer(program, f"@{name} how?", name)].endswith(f"@{name} how?</message>")


def test_the_readmes_agent_shows_the_model_the_message_that_is_meant(chat_server, model, start):
    old = chat_server.say("general", "Guten Morgen", author="Bob")
    for _ in range(250):
        chat_server.say("general", "lunch?", author="Bob")
    settings = {"LAICHAT_ADDRESS": f"http://{chat_server.address}", "LAICHAT_TOKEN": chat_server.token("helper")}
    program = start(sys.executable, "-c", README_AGENT, env=clean_environment(**settings, **model_settings(model)))
    program.until(chat_server.open_streams)

    request = chat_server.say("general", "@helper translate this", reply_to=old)
    answer = chat_server.wait_for_reply(request, timeout=30)
    texts = re.findall(r">(.*?)</message>", model.prompts[answer.content])
    assert texts[-2:] == ["Guten Morgen", "@helper translate this"]

    follow_up = chat_server.say("general", "and into French?", reply_to=answer)  # It has no mention.
    assert chat_server.wait_for_reply(follow_up, timeout=30).content == "<text 2>"


def test_the_readmes_agent_waits_for_a_model_that_is_busy_or_down(chat, model):
    statuses = [429] * 10 + [503] * 6  # The OpenAI client and the agent together make nine attempts.
    model.misbehave = lambda prompt: statuses.pop(0) if statuses and prompt != "Hi" else None
    answer = chat.answer(chat.launch("-c", README_AGENT), "@helper why?")
    assert answer == "<text 1>"


@pytest.mark.parametrize("status", [400, 401, 402, 403, 404, "", " \n"])
@pytest.mark.parametrize("name", ["README", "team.py"])
def test_a_model_that_refuses_everything_stops_the_agent_with_nothing_acknowledged(chat, model, name, status):
    def launch():
        if name == "README":
            return chat.launch("-c", README_AGENT, agent="coordinator")
        return chat.launch(EXAMPLES / name, "coordinator", "general", "--patience=0.1", agent="coordinator")

    for specialist in ("dba", "netops"):
        chat.peer.client(specialist).sync_topic_memberships(["general"])
    # A refused key is never the question's fault, even if a gateway has a good key for the next call.
    model.misbehave = lambda prompt: None if (status, prompt) == (401, "Hi") else status
    questions = [chat.say("@coordinator why?") for _ in range(3)]
    program = launch()
    assert program.process.wait(60) == 1
    assert "HandlerError" in program.stderr
    assert (chat.cursor("coordinator"), list(map(chat.answers, questions))) == (0, [[], [], []])

    if status == 401:  # With a new key, the questions are still there.
        model.misbehave = lambda prompt: None
        launch().until(lambda: chat.cursor("coordinator") >= questions[-1])
        assert [chat.answers(question)[0][:5] for question in questions] == ["<text"] * 3


def test_the_manuals_mirror_stores_pastes_and_obeys_sigterm_as_a_containers_first_process(chat, tmp_path):
    # The kernel drops the signals for which process 1 has no handler. Starting with SIGTERM ignored does the same.
    mirror = chat.launch("-c", f"import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\n{MIRROR}")
    said = [(chat.say(paste), paste) for paste in PASTES]
    mirror.until(lambda: mirrored(tmp_path) == said)
    assert (mirror.stop(signal.SIGTERM), mirror.stderr) == (0, "")
