"""``laichat sandbox``."""

import os
import re
import select
import socket
import subprocess

import pytest

from laichat_client import ALL_TOPICS, Agent, Client, InvalidArgumentError
from laichat_client._cli.sandbox_server import SandboxServer
from laichat_client.testing import FakeChatServer

from ..support.command import ASCII_LOCALE, COMMAND, TIME, failure, run
from ..support.waiting import Child, clean_environment, until

ASSIGNMENT = r"^\$env:LAICHAT_\w+='(.*)'" if os.name == "nt" else r"^export LAICHAT_\w+=(.*)"


def sandbox(*arguments):
    return Child("-m", "laichat_client", "sandbox", *arguments, env=clean_environment())


def settings(child):
    """Read the instructions to their end, and return each agent's address and token."""
    values = []
    while "Ctrl-" not in (line := child.line()):
        values += re.findall(ASSIGNMENT, line)
    return values


def chat(typed, *arguments, **environment):
    """Return the messages that the sandbox shows for these lines, without their times, and its errors."""
    status, out, errors = run(clean_environment(**environment), "sandbox", *arguments, input=typed.encode())
    assert status == 0
    return re.findall(f"{TIME} (.*)", out), errors


def test_the_sandbox_lets_a_person_chat_with_an_agent(monkeypatch):
    with Child("-m", "laichat_client", "sandbox", "--topic", "ops", "--topic", "dev", env=clean_environment()) as child:
        address, token = settings(child)
        monkeypatch.setenv("LAICHAT_ADDRESS", address)
        monkeypatch.setenv("LAICHAT_TOKEN", token)
        child.tell("typed before the agent started")
        assert child.line().endswith("#1 You: typed before the agent started")
        agent = Agent(Client.from_env(), ["ops", "dev"])
        agent.on_message()(lambda d: d.reply("heard"))
        with agent.client, agent:
            assert child.line().endswith("#2 helper [agent] (reply to #1): heard")
            child.tell(":reply 2 thanks")
            assert child.line().endswith("#3 You (reply to #2): thanks") and "#4" in child.line()
            assert [member.agent_id for member in agent.client.list_topic_participants("dev")] == ["helper"]
        child.tell(":quit\n:reply\n:topic dev\n:) elsewhere")
        child.process.stdin.close()
        status, rest, errors = child.finish()
    assert status == 0 and re.fullmatch(f"-- dev --\n{TIME} #5 You: :\\) elsewhere\n", rest)
    assert errors.count(":reply N TEXT") == 2


@pytest.mark.posix
def test_the_sandbox_keeps_a_half_typed_line_and_restores_the_terminal_when_it_is_terminated():
    import pty
    import termios

    pytest.importorskip("readline")
    ours, theirs = pty.openpty()
    seen = bytearray()

    def shows(pattern):
        if select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 4096))
        return re.search(pattern, seen)

    def echoes():
        return termios.tcgetattr(theirs)[3] & termios.ECHO

    env = clean_environment(NO_COLOR="1", TERM="xterm")
    with open(ours, "wb", 0) as keys, open(theirs, "wb") as tty:
        child = subprocess.Popen([*COMMAND, "sandbox"], stdin=tty, stdout=tty, stderr=tty, env=env)
        try:
            until(lambda: shows(rb"Ctrl-D") and not echoes())
            keys.write(b"half")
            until(lambda: shows(rb"half"))
            address, token = (shows(rb"%s=(\S+)" % name)[1].decode() for name in (b"ADDRESS", b"TOKEN"))
            with Client(address, token, insecure=True) as client:
                client.post_message("general", "hello")
            until(lambda: shows(rb"half\r\x1b\[K.*: hello\r\nhalf$"))
        finally:
            child.terminate()
        assert child.wait(30) == 143 and echoes()


def test_the_sandbox_hosts_a_team_with_two_variables_each():
    with Child("-m", "laichat_client", "sandbox", "--agent", "ann", "--agent", "bob", env=clean_environment()) as child:
        printed = settings(child)
        for name, address, token in zip(["ann", "bob"], printed[::2], printed[1::2], strict=True):
            with Client(address, token) as client:
                assert client.get_my_participant().agent_id == name
                assert len(client.list_topic_participants("general")) == 2


def test_the_sandbox_can_limit_an_agents_posts_and_not_a_persons():
    with sandbox("--max-content", 5) as child, Client(*settings(child)) as client:
        pytest.raises(InvalidArgumentError, client.post_message, "general", "sixsix")
        client.post_message("general", "пять!")
        child.tell("more than five")
        assert child.line().endswith(": пять!") and child.line().endswith("You: more than five")
    assert "--max-content: needs a whole number of one" in failure(clean_environment(), "sandbox", "--max-content", 0)


def test_the_person_at_the_keyboard_can_speak_as_another():
    shown, errors = chat("restart?\n:as  Bob Ray \n:reply 1 yes\n:as\nstill me\n:as You\nback\n")
    assert shown == ["#1 You: restart?", "#2 Bob Ray (reply to #1): yes", "#3 Bob Ray: still me", "#4 You: back"]
    assert errors == "laichat: the name after :as is empty\n"


def test_the_person_at_the_keyboard_can_create_a_topic():
    shown, errors = chat(":topic\n:topic two words\n:topic ops\nfirst\n:topic general\n:topic ops\n:reply 1 second\n")
    assert shown == ["#1 You: first", "#2 You (reply to #1): second"]
    refusal = "laichat: the topics are general; a new one needs a slug of one word"
    assert errors.splitlines() == [refusal, refusal, "laichat: created the topic ops"]


def test_a_running_mirror_gets_a_created_topic_from_its_first_message():
    with sandbox() as child, Client(*settings(child)) as client, client.subscribe_many(ALL_TOPICS, after=0) as sub:
        child.tell(":topic ops\nfirst")
        d = sub.get(timeout=30)
        assert (d.topic.slug, d.message.content) == ("ops", "first")


def test_verify_passes_on_a_created_topic_that_holds_a_message():
    with sandbox() as child:
        address, token = settings(child)
        child.tell(":topic scratch\nhello")
        assert child.line() == "-- scratch --"
        status, out, _ = run(clean_environment(LAICHAT_ADDRESS=address, LAICHAT_TOKEN=token), "verify", "scratch")
    assert status == 0, out


def test_the_sandbox_is_utf_8_in_an_ascii_locale():
    typed = "\ufeffПривет\r\n:topic чат\r\n:as Пётр\r\nда\r\n"
    shown, errors = chat(typed, "--name=Алёна", "--topic=чат", "--agent=бот", **ASCII_LOCALE)
    assert (shown, errors) == (["#1 Алёна: Привет", "#2 Пётр: да"], "")


def test_on_windows_the_sandbox_prints_lines_for_powershell():
    source = """
        import sys, types
        from laichat_client._cli import main, sandbox
        sandbox.sys = types.SimpleNamespace(**{**vars(sys), "platform": "win32"})
        main(["sandbox"])
    """
    with Child.running(source, env=clean_environment()) as child:
        heading, clearing, address, token, _, keys = (child.line() for _ in range(6))
        assert "PowerShell" in heading and "Ctrl-Z" in keys
        assert clearing.startswith("$env:LAICHAT_TOKEN_FILE=$null; ")
        address = re.fullmatch(r"\$env:LAICHAT_ADDRESS='(.*)'", address)[1]
        token = re.fullmatch(r"\$env:LAICHAT_TOKEN='(.*)'", token)[1]
        with Client(address, token) as client:
            assert client.get_my_participant().agent_id == "helper"


def test_a_screen_that_is_stuck_does_not_hold_up_ctrl_c():
    source = """
        import signal, sys, threading
        from laichat_client._cli import main, sandbox
        sandbox._Screen.watch = lambda screen, done: threading.Event().wait()
        sandbox._Keyboard.run = lambda keyboard: signal.raise_signal(signal.SIGINT)
        sandbox._LAST_ROUND_AFTER_A_SIGNAL = 0.01
        sys.exit(main(["sandbox"]))
    """
    with Child.running(source, env=clean_environment()) as child:
        assert child.finish(20)[::2] == (130, "")


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


def test_a_running_agent_survives_a_restart_on_the_same_port():
    port = free_port()
    with sandbox("--port", port) as first:
        printed = settings(first)
        agent = Agent(Client(*printed), ["general"])
        agent.on_message()(lambda d: d.reply(f"heard {d.message.content}"))
        with agent.client, agent:
            first.tell("one")
            assert first.line().endswith("#1 You: one")
            assert first.line().endswith("heard one")
            first.process.stdin.close()
            first.succeed()
            with sandbox("--port", port) as second:
                assert settings(second) == printed
                second.tell("two")
                assert second.line().endswith("#1 You: two")
                assert second.line().endswith("#2 helper [agent] (reply to #1): heard two")


def test_the_sandbox_knows_its_agents_and_topics_before_it_serves(monkeypatch):
    start = FakeChatServer._start
    seen = []

    def look_and_start(server):
        seen.append((list(server._frontend.tokens), len(server._service.cursors)))
        start(server)

    monkeypatch.setattr(FakeChatServer, "_start", look_and_start)
    SandboxServer(0, ["ops", "dev"], ["bot"]).close()
    assert seen == [(["bot"], 2)]


def test_without_a_fixed_port_no_token_repeats():
    with SandboxServer(0, ["ops"], ["ann", "bob"]) as one, SandboxServer(0, ["ops"], ["ann"]) as other:
        assert len({one.token("ann"), one.token("bob"), other.token("ann")}) == 3
