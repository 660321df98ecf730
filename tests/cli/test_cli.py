import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from types import SimpleNamespace

import pytest

from laichat_client._cli.transcript import batches
from laichat_client._proto import chat_pb2 as pb
from laichat_client.testing import FakeChatServer

from ..support import broken
from ..support.command import ASCII_LOCALE, COMMAND, TIME, failure, output, run
from ..support.waiting import Child, clean_environment, until


def test_tables_are_aligned_also_with_wide_characters(fake):
    for agent, name in [("a", "米拉"), ("b", "Zoe\u0308\x1b")]:
        fake.client(agent).update_profile(display_name=name)
        fake.client(agent).sync_topic_memberships(["ops"])
    assert [line[:24] for line in output(fake, "participants", "ops").splitlines()] == [
        "NAME     TYPE   AGENT  R",
        "米拉     agent  a      -  ",
        "Zoe\u0308\\x1b  agent  b      ",
    ]
    assert re.fullmatch(f"SLUG  NAME  CREATED +ID\nops   Ops   {TIME}  {fake.topic_id}\n", output(fake, "topics"))


def test_json_is_one_to_dict_a_line_and_flags_go_on_either_side(service, client):
    client.sync_topic_memberships(["ops"])
    env = {**service.environment(), "LAICHAT_ADDRESS": "", "LAICHAT_INSECURE": ""}
    _, out, _ = run(env, "--json", "--insecure", "topics", "--address", service.address)
    assert json.loads(out) == client.get_topic("ops").to_dict()
    assert json.loads(output(service, "participants", "ops", "--json")) == client.get_my_participant().to_dict()


def test_json_keeps_every_script_readable_and_escapes_controls(service, client):
    text = "Привет 米拉 👩\u200d💻 \x1b\x7f\x9b\u2028\u202e\n!"
    shown = "Привет 米拉 👩\u200d💻 " + r"\u001b\u007f\u009b\u2028\u202e\n!"
    service.add_topic("чат")
    client.update_profile(display_name=text)
    client.sync_topic_memberships(["ops"])
    posted = output(service, "post", "ops", "-", "--json", input=text.encode())
    assert shown in posted and json.loads(posted)["content"] == text
    assert output(service, "history", "ops", "--json") == posted
    assert shown in output(service, "participants", "ops", "--json")
    assert shown in output(service, "doctor", "--json")
    assert '"чат"' in output(service, "topics", "--json")


def test_history_shows_names_times_and_replies_and_no_control_character(service, client):
    service.say(content="first")
    question = next(client.history("ops"))
    me = client.update_profile(display_name="Mi\x1b[31mra")
    client.reply(question, "a\x1b]0;x\x07\x9b\u202e\rb\r\n\tc", delegate_to=me)
    name = r"Mi\x1b[31mra"
    answer = (
        f"T #2 {name} [agent] (reply to #1, delegated to {name}): " + r"a\x1b]0;x\x07\x9b\u202e\rb" + "\n        c\n"
    )
    assert re.sub(TIME, "T", output(service, "history", "ops")) == "T #1 Alice: first\n" + answer
    assert re.sub(TIME, "T", output(service, "history", "ops", "--limit", 1)) == answer
    assert output(service, "history", "ops", "--json").replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ([], slice(-20, None)),
        (["--limit", 250], slice(-250, None)),
        (["--limit", 0], slice(0)),
        (["--all"], slice(None)),
        (["--after", 20], slice(10, None)),
        (["--after", 20, "--limit", 2], slice(10, 12)),
    ],
)
def test_history_is_oldest_first(service, flags, shown):
    said = service.say(300, gap=1)
    lines = output(service, "history", "ops", "--json", *flags).splitlines()
    assert [json.loads(line)["sequence"] for line in lines] == said[shown]


def test_only_a_long_export_to_a_file_shows_progress(service, tmp_path):
    service.say(6000)
    with open(tmp_path / "export", "wb") as file:
        status, _, errors = run(service.environment(), "history", "ops", "--all", stdout=file)
    assert status == 0 and errors.endswith("so far\n6,000 messages written\n")
    assert (tmp_path / "export").read_text() == output(service, "history", "ops", "--all")


@pytest.mark.posix
@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_no_color_is_set(service, no_color, coloured):
    import pty

    service.say()
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        run(service.environment(NO_COLOR=no_color, TERM="xterm"), "history", "ops", stdout=terminal)
        assert (b"\x1b[" in screen.read(4096)) is coloured


@pytest.mark.skipif(sys.platform != "win32", reason="only a Windows console can have ANSI turned off")
def test_a_windows_console_gets_colour_only_if_it_has_turned_ansi_on():
    """The null device claims to be a terminal, and has no mode. It then stands in for a console, with each mode."""
    source = """
        import ctypes, ctypes.wintypes, os, sys
        from laichat_client._cli.terminal import uses_colour
        def get_mode(console, pointer):
            ctypes.cast(pointer, ctypes.wintypes.LPDWORD).contents.value = mode
        with open(os.devnull, "w") as sys.stdout:
            print(sys.stdout.isatty(), uses_colour(), file=sys.__stdout__)
            ctypes.windll.kernel32.GetConsoleMode = get_mode
            for mode in (3, 7):
                print(uses_colour(), file=sys.__stdout__)
        sys.stdout = sys.__stdout__
    """
    with Child.running(source, env=clean_environment(NO_COLOR="", TERM="")) as child:
        assert child.succeed() == "True False\nFalse\nTrue\n"


@contextmanager
def closed_pipe():
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as pipe:
        yield pipe


@pytest.mark.parametrize("arguments", [["history", "ops", "--all"], ["doctor"], ["sandbox"], ["--help"]], ids=" ".join)
def test_a_closed_pipe_is_quiet(service, arguments):
    service.say(300)
    with closed_pipe() as pipe:
        assert run(service.environment(PYTHONUNBUFFERED=""), *arguments, stdout=pipe) == (141, "", "")


def test_tail_ends_quietly_when_its_reader_has_gone(service):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "tail", "ops"], env=service.environment(PYTHONUNBUFFERED=""), **pipes) as tail:
        try:
            until(lambda: service.calls("History") > 1, timeout=60)
            service.say(content="read")
            assert b"read" in tail.stdout.readline()
            tail.stdout.close()
            service.say(content="unread")
            assert (tail.wait(30), tail.stderr.read()) == (141, b"")
        finally:
            tail.kill()


def test_every_command_takes_an_endless_timeout(service):
    (sequence,) = service.backlog(1)
    service.add_topic("scratch")
    for arguments in (
        ["doctor"],
        ["topics"],
        ["participants", "ops"],
        ["history", "ops"],
        ["post", "ops", "hi"],
        ["skip", "ops", sequence],
        ["verify", "scratch", "--race=2", "--ignore-online"],
    ):
        assert output(service, *arguments, "--timeout", "inf")


def test_post_prints_the_id_and_takes_a_parent_and_a_key(service, client):
    first = output(service, "post", "ops", "héllo", "--key", "k").strip()
    assert output(service, "post", "ops", "héllo", "--key", "k").strip() == first
    status, out, errors = run(service.environment(), "post", "ops", "other", "--key", "k")
    assert (status, out.strip()) == (0, first) and "nothing was posted" in errors
    for parent in (first, "#1"):
        reply = json.loads(output(service, "post", "ops", "hi", "--reply-to", parent, "--json"))
        assert reply["reply_to_message_id"] == first
    assert client.get_message(first).content == "héllo"


def test_post_reads_standard_input_as_people_save_it(service, client):
    posted = output(service, "post", "ops", "-", input="\ufeff  Привет\r\n\r\nмир\r\n".encode())
    assert client.get_message(posted.strip()).content == "  Привет\n\nмир"
    for data in ("é".encode("latin-1"), "hi".encode("utf-16-le")):
        assert "UTF-8" in failure(service.environment(), "post", "ops", "-", input=data)


@pytest.mark.parametrize("code", ["UNAVAILABLE", "INTERNAL"])
def test_a_post_with_an_unknown_outcome_names_its_key(service, client, code):
    service.fail("AgentPostMessage", code, count=10_000, after_commit=True)
    key = failure(service.environment(), "post", "ops", "hi", "--timeout", 1).split("--key ")[1].strip()
    service.heal("AgentPostMessage")
    assert client.post_message("ops", "hi", idempotency_key=key).duplicated


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["history", "opps"], "no topic 'opps'"),
        (["history", "ops", "--limit", "-1"], "--limit"),
        (["post", "ops", " "], "content is empty"),
        (["post", "ops", "x", "--reply-to", "7"], "no message #7"),
        (["topics", "--token-file", "absent"], "absent"),
        (["--token", "s3cret", "topics"], "LAICHAT_TOKEN"),
        (["-t", "s3cret", "topics"], "choose from"),
        (["topics", "--tok", "s3cret"], "no option --tok"),
        (["topics", "s3cret"], "too many arguments"),
        (["topics", "--timeout", "s3cret"], "--timeout"),
        (["topics", "--insecure=s3cret"], "--insecure"),
        (["topics", "--token-file", "s3cret" * 4], "looks like a token"),
        ([], "COMMAND"),
    ],
)
def test_a_failure_is_one_line_that_names_the_cause(service, arguments, cause):
    errors = failure(service.environment(), *arguments)
    assert cause in errors and "s3cret" not in errors


def test_a_token_in_the_wrong_place_is_not_repeated(service, tmp_path):
    env = service.environment()
    token = env["LAICHAT_TOKEN"]
    (tmp_path / "token").write_text(token)
    assert "no topic '<token>'" in failure(env, "history", token)
    from_file = {**env, "LAICHAT_TOKEN": "", "LAICHAT_TOKEN_FILE": str(tmp_path / "token")}
    assert "no topic '<token>'" in failure(from_file, "history", token)
    assert "same as the token" in failure(env, "doctor", "--address", token)
    for name in ("q3Zk9vB1x/7TfLm0aPw8RrYc2+uN/5HdJ=", "/3Zk9vB1x/7TfLm0aPw8RrYc", "eyJhbGciOiJIUzI1NiJ9.e30.x"):
        assert name not in failure(env, "topics", "--token-file", name)
    for name in ("secrets/laichat_production_token_2", "missing-production-token.txt"):
        assert os.path.basename(name) in failure(env, "topics", "--token-file", name)


@pytest.mark.posix
def test_closed_standard_streams_do_no_harm(service):
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *COMMAND, "history", "ops"]
    assert subprocess.run(command, env=service.environment(), timeout=60).returncode == 0


def test_history_needs_no_access_to_names(service):
    service.say(content="hi")
    service.fail("BatchGetParticipants", "PERMISSION_DENIED")
    assert re.fullmatch(f"{TIME} #1 [0-9a-f]{{8}}: hi\n", output(service, "history", "ops"))


def test_large_messages_are_written_a_few_at_a_time():
    messages = [SimpleNamespace(content="x" * size) for size in [600_000] * 4 + [1] * 201]
    assert list(map(len, batches(messages))) == [2, 2, 200, 1]


def test_tail_follows_through_an_outage_without_subscribing(service):
    service.say(content="old")
    with Child("-m", "laichat_client", "tail", "ops", "--json", "--timeout", 1, env=service.environment()) as child:
        until(lambda: service.calls("History") > 1)
        said = service.say()
        shown = [json.loads(child.line())["sequence"]]
        service.fail("History", "INTERNAL", count=2)
        service.reset()
        said += service.say(2)
        shown += [json.loads(child.line())["sequence"] for _ in range(2)]
        child.process.kill()
        _, rest, errors = child.finish()
    assert (shown, rest, service.calls("Subscribe")) == (said, "", 0)
    assert errors.count("still trying") == 1 and "Traceback" not in errors


@pytest.mark.posix
def test_ctrl_c_ends_tail_quietly(service):
    with Child("-m", "laichat_client", "tail", "ops", "--timeout=inf", env=service.environment()) as child:
        until(lambda: service.calls("History") > 1)
        child.process.send_signal(signal.SIGINT)
        assert child.finish() == (130, "", "")


def test_doctor_says_who_you_are(service):
    lines = output(service, "doctor").splitlines()
    assert [line.split()[1] for line in lines] == ["settings", "proxy", "connection", "TLS", "token"]
    assert lines[-1].endswith("you are bot")


def test_doctor_names_the_cure_for_the_first_failure(fake, certificates):
    with (
        socket.socket() as closed,
        HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as web,
        FakeChatServer(cert_file=certificates.server_cert, key_file=certificates.server_key) as secure,
    ):
        threading.Thread(target=web.serve_forever, daemon=True).start()
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        for settings, cure in [
            ({"LAICHAT_ADDRESS": ""}, "settings: LAICHAT_ADDRESS is not set"),
            ({"LAICHAT_TOKEN": "", "LAICHAT_TOKEN_FILE": "absent"}, "settings: cannot read the token file"),
            ({"https_proxy": f"http://me:s3cret@{nowhere}"}, "proxy in https_proxy .* add it to no_proxy"),
            ({"LAICHAT_ADDRESS": nowhere}, "connection: cannot reach"),
            ({"LAICHAT_INSECURE": "no"}, "TLS: .*LAICHAT_INSECURE=yes"),
            ({"LAICHAT_INSECURE": "no", "LAICHAT_ADDRESS": secure.address}, "TLS: .*LAICHAT_CA_FILE"),
            ({"LAICHAT_ADDRESS": secure.address}, "TLS: .*drop --insecure"),
            ({"LAICHAT_ADDRESS": f"127.0.0.1:{web.server_port}"}, "connection: no answer"),
            ({"LAICHAT_TOKEN": "s3cret", "http_proxy": nowhere}, "token: [^;]*;[^;]*$"),
            ({"LAICHAT_TOKEN": "s3cret", "http_proxy": f"http://{nowhere}", "no_proxy": "127.0.0.0/8"}, "token: "),
        ]:
            errors = failure({**fake.environment(), **settings}, "doctor", "--timeout", 1)
            assert re.search(cure, errors) and "s3cret" not in errors
        web.shutdown()


def test_version():
    assert run(clean_environment(), "--version") == (0, f"laichat {metadata.version('laichat-client')}\n", "")


def test_skip_acknowledges_the_first_waiting_message_and_no_other(service):
    first, second = service.backlog(2, content="poison", gap=1)
    assert f"handle #{first} first" in failure(service.environment(), "skip", "ops", second)
    subscriptions = service.calls("Subscribe")
    assert "no message #3" in failure(service.environment(), "skip", "ops", 3)
    assert (service.cursor(), service.calls("Subscribe")) == (0, subscriptions)
    assert output(service, "skip", "ops", f"#{first}").endswith("Alice: poison\n")
    assert f"handle #{second} first" in failure(service.environment(), "skip", "ops", first)
    assert service.cursor() == first and "replaces" in output(service, "skip", "--help")


def test_skip_waits_for_a_server_that_is_slow_to_begin(fake):
    (sequence,) = fake.backlog(1)
    fake.server.delay_first_delivery(3)
    assert output(fake, "skip", "ops", sequence) and fake.cursor() == sequence


def test_text_is_utf_8_in_an_ascii_locale(service, client):
    env = service.environment(**ASCII_LOCALE)
    service.add_topic("чат")
    assert run(env, "post", "чат", "Привет", "--key", "ключ")[::2] == (0, "")
    assert client.post_message("чат", "Привет", idempotency_key="ключ").duplicated
    assert run(env, "history", "чат")[1].endswith(": Привет\n")
    assert "no topic 'нет'" in failure(env, "history", "нет")


def test_doctor_names_the_cure_for_an_agent_without_a_profile(fake):
    fake.fail("GetMyParticipant", "NOT_FOUND")
    status, out, errors = run(fake.environment(), "doctor")
    assert (status, out.splitlines()[-1].split()[:2]) == (1, ["ok", "token"])
    assert errors.startswith("laichat: profile: ") and "update_profile(" in errors


def diagnosis(service, **settings):
    """Return the steps that a failing doctor calls ok, and its error."""
    status, out, errors = run(service.environment(**settings), "doctor", "--timeout", 2)
    assert status == 1
    return [line.split()[1] for line in out.splitlines()], errors


def test_doctor_fails_for_a_profile_that_nobody_can_mention(fake):
    @broken.wrap("GetMyParticipant")
    def without_the_agent_id(call, request, service):
        profile = call(request)
        return pb.Participant(author_id=profile.author_id, aliases=profile.aliases)

    without_the_agent_id(fake)
    assert re.match("laichat: profile: it has no agent_id and no name.*update_profile", diagnosis(fake)[1])
    fake.client().update_profile(aliases={"ru": "Мира"})
    assert "you are" in output(fake, "doctor")


def test_doctor_tells_missing_participant_rpcs_from_another_service(fake):
    fake.fail("GetMyParticipant", "UNIMPLEMENTED", count=2)
    passed, errors = diagnosis(fake)
    assert "token" in passed and "lacks the participant RPC" in errors and "not l-ai-chat" not in errors
    fake.fail("ListTopics", "UNIMPLEMENTED")
    passed, errors = diagnosis(fake)
    assert "token" not in passed and "not l-ai-chat" in errors


def test_doctor_does_not_pass_a_token_on_the_strength_of_not_found(fake):
    fake.fail("GetMyParticipant", "NOT_FOUND")
    fake.fail("ListTopics", "UNAUTHENTICATED")
    passed, errors = diagnosis(fake)
    assert "token" not in passed and "token: the server refuses it" in errors


def test_doctor_does_not_pass_a_token_on_the_strength_of_an_empty_answer(fake):
    broken.wrap("GetMyParticipant")(lambda call, request, service: pb.Participant())(fake)
    passed, errors = diagnosis(fake)
    assert "token" not in passed and "no author_id" in errors


def test_doctor_does_not_pass_a_proxy_that_it_did_not_get_through(fake):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert diagnosis(fake, https_proxy=f"http://127.0.0.1:{closed.getsockname()[1]}")[0] == ["settings"]


def test_doctor_says_which_part_a_peer_without_participants_lacks(start_peer):
    service = start_peer("-no-participants")
    assert "lacks the participant RPC" in diagnosis(service)[1]
    assert "token: the server refuses it" in failure({**service.environment(), "LAICHAT_TOKEN": "wrong"}, "doctor")


@pytest.mark.parametrize("flag", ["-unregistered", "-nameless"])
def test_the_cure_that_doctor_names_for_an_unregistered_agent_works(start_peer, flag):
    service = start_peer(flag)
    assert "update_profile(display_name=" in failure(service.environment(), "doctor")
    service.client().update_profile(display_name="Mira")
    assert output(service, "doctor").endswith("you are bot, shown as Mira\n")


def test_a_slug_with_a_capital_works_on_a_server_that_refuses_capitals(start_peer):
    service = start_peer("-strict-slugs")
    output(service, "post", "Ops", "hello")
    assert output(service, "history", "Ops").endswith(": hello\n")


@contextmanager
def as_first_process(env, *arguments, stdout=subprocess.PIPE):
    """Start the command as a container does. Yields the process, and a function that sends it SIGTERM."""
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine cannot make a PID namespace")
    pipes = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": subprocess.PIPE}
    # unshare itself ignores SIGTERM while it waits, so the signal can go to the whole group.
    with subprocess.Popen([*unshare, *COMMAND, *arguments], env=env, start_new_session=True, **pipes) as process:
        try:
            yield process, lambda: os.killpg(process.pid, signal.SIGTERM)
        finally:
            process.kill()


@pytest.mark.posix
@pytest.mark.parametrize(
    ("arguments", "slow_call"),
    [
        (["tail", "ops"], "History"),
        (["skip", "ops", "1"], "Subscribe"),
        (["doctor"], "GetMyParticipant"),
        (["verify", "ops"], "Subscribe"),
    ],
)
def test_a_command_exits_on_sigterm_as_a_containers_first_process(fake, arguments, slow_call):
    fake.say()
    fake.delay(slow_call, 600)
    with as_first_process(fake.environment(), *arguments, "--timeout=600") as (process, terminate):
        until(lambda: fake.calls(slow_call))
        terminate()
        assert (process.wait(30), process.stderr.read()) == (143, b"")


@pytest.mark.posix
def test_the_sandbox_exits_on_sigterm_as_a_containers_first_process():
    with as_first_process(clean_environment(), "sandbox") as (process, terminate):
        # Python misses a signal that comes just as it begins to read, so let the sandbox settle into reading.
        for text in (b"one\n", b"two\n"):
            process.stdin.write(text)
            process.stdin.flush()
            assert any(line.endswith(text) for line in process.stdout)
        terminate()
        assert (process.wait(30), process.stderr.read()) == (143, b"")


@pytest.mark.posix
def test_sigterm_ends_a_first_process_whose_output_nobody_reads(fake):
    read, write = os.pipe()
    with open(read, "rb"), open(write, "wb", buffering=0) as pipe:
        os.set_blocking(write, False)
        while pipe.write(b"x" * 4096):
            pass
        os.set_blocking(write, True)
        with as_first_process(fake.environment(PYTHONUNBUFFERED=""), "topics", stdout=pipe) as (process, terminate):
            until(lambda: fake.calls("ListTopics"))
            pytest.raises(subprocess.TimeoutExpired, process.wait, 0.3)
            terminate()
            assert process.wait(20) == 143


@pytest.mark.posix
def test_elsewhere_a_command_dies_of_sigterm_as_supervisors_expect(fake):
    with Child("-m", "laichat_client", "tail", "ops", env=fake.environment()) as child:
        until(lambda: fake.calls("History"))
        child.process.terminate()
        assert child.finish() == (-signal.SIGTERM, "", "")
