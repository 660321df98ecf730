"""``laichat verify``: it passes on a good server, and each check fails on a server that breaks its rule."""

import inspect
import json
import re
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

from laichat_client import ChatError, Subscription, UnauthenticatedError, UnavailableError
from laichat_client._cli.arguments import parse
from laichat_client._cli.verify import assumptions
from laichat_client._cli.verify.stream_checks import DRAIN_IDLE
from laichat_client._proto import chat_pb2 as pb
from laichat_client.testing.service import Refusal

from ..support import broken
from ..support.command import failure, output, run
from ..support.services import FakeService
from ..support.waiting import ROOT, Child, until

CHECKED = [value for value in vars(assumptions).values() if isinstance(value, assumptions.Assumption)]
ACKS = {"stale-ack", "ack", "ack-repeat"}
# For runs in which a check waits in vain. The others get enough time for any load.
SHORT = "--timeout=2"


@pytest.fixture
def verify(monkeypatch, capsys):
    """Runs the command in this process, which takes a tenth of the time of starting one."""

    def verify(service, *flags):
        for name, value in service.environment().items():
            if name.startswith("LAICHAT_"):
                monkeypatch.setenv(name, value)
        options = parse(["verify", "ops", "--json", "--timeout=30", *flags])
        report = SimpleNamespace(
            error=None, ok=set(), failed=set(), skipped=set(), unchecked=set(), findings={}, breaks={}
        )
        try:
            options.command(options)
        except ChatError as error:
            report.error = error
        printed = capsys.readouterr().out
        assert service.token("bot") not in printed + str(report.error)
        for line in map(json.loads, printed.splitlines()):
            getattr(report, line["status"]).add(line["check"])
            report.findings[line["check"]] = line["finding"]
            report.breaks[line["check"]] = line["breaks"]
            assert bool(line["breaks"]) == (line["status"] == "failed")
        assert report.error or not (report.failed or report.skipped)
        return report

    return verify


def stored(service):
    return [message.content for message in service.client("reader").history("ops", after=0)]


def test_a_good_server_passes_with_one_stored_message_and_no_other_change(service, client, verify):
    service.say(201, content="earlier", gap=5)
    report = verify(service)
    assert report.error is None
    assert report.ok == {assumption.name for assumption in CHECKED} - {"order", "content-limit"}
    assert report.unchecked == {"order", "content-limit", *(assumption.name for assumption in assumptions.UNCHECKED)}
    assert stored(service) == ["earlier"] * 201 + ["laichat verify"]
    assert service.cursor() == next(client.history("ops")).sequence
    assert client.get_my_participant().profile_version == 0
    assert client.list_topic_participants("ops") == []
    until(lambda: not service.streams())


def test_what_an_empty_topic_or_a_used_token_cannot_show_is_not_called_ok(service, verify):
    first = verify(service)
    until(lambda: not service.streams())
    second = verify(service)
    assert (first.error, second.error) == (None, None)
    assert {"history-bounds", "history-limit"} <= first.unchecked and "cursor" in first.ok
    assert {"history-limit", "cursor"} <= second.unchecked and "history-bounds" in second.ok
    assert "does not show the cap" in second.findings["history-limit"]


def test_a_token_that_was_online_before_shows_nothing_about_a_first_cursor(fake, verify):
    fake.say()
    fake.backlog(0)
    until(lambda: not fake.streams())
    report = verify(fake)
    assert "cursor" in report.unchecked and "online before" in report.findings["cursor"]


def test_without_history_nothing_is_known_about_a_first_cursor(fake, verify):
    fake.fail("History", "PERMISSION_DENIED")
    assert "cursor" in verify(fake).unchecked


def test_a_race_stores_that_many_more_messages_and_acknowledges_none_of_them(service, verify):
    report = verify(service, "--race=70")
    assert report.error is None and "order" in report.ok
    assert len(set(stored(service))) == len(stored(service)) == 71
    assert service.cursor() == 1


@broken.wrap("GetMyParticipant")
def gives_a_name_but_no_agent_id(call, request, service):
    return pb.Participant(author_id=call(request).author_id, display_name="Bot")


def shows_a_post_late(fake):
    behind = []

    @broken.wrap("AgentPostMessage")
    def fall_behind(call, request, service):
        response = call(request)
        if not response.duplicated:
            behind.append(response.message.sequence)
        return response

    @broken.wrap("History")
    def catch_up_after_one_read(call, request, service):
        if behind:
            request.before_sequence = behind.pop()
        return call(request)

    fall_behind(fake)
    catch_up_after_one_read(fake)


@broken.wrap("History")
def has_nothing_from_the_start(call, request, service):
    return pb.HistoryResponse() if request.after_sequence == 1 and request.limit > 1 else call(request)


@broken.wrap("History")
def always_has_more(call, request, service):
    return pb.HistoryResponse(messages=call(request).messages, has_more=True)


@broken.wrap("History")
def has_more_only_backward(call, request, service):
    page = call(request)
    page.has_more &= not request.after_sequence
    return page


@broken.wrap("History")
def has_no_more_after_a_capped_page(call, request, service):
    page = call(request)
    return pb.HistoryResponse(messages=page.messages[:2]) if request.limit > 200 else page


def accepts_a_replaced_stream_whose_marker_has_no_id(fake):
    opened = []

    @broken.wrap("open_stream")
    def remember_ids(call, request, service):
        opened.append(call(request))
        return opened[-1]

    @broken.wrap("Acknowledge")
    def accept_the_second(call, request, service):
        if request.subscription_id == opened[1].id:
            request.subscription_id = opened[-1].id
        return call(request)

    remember_ids(fake)
    accept_the_second(fake)
    broken.puts_no_id_on_the_marker(fake)


def accepts_a_stale_ack_after_a_short_outage(fake):
    broken.accepts_a_stale_ack(fake)
    fake.fail("Acknowledge", "UNAVAILABLE", count=2)


BREAKAGES = [
    (broken.sends_no_marker, "ready", [SHORT]),
    (broken.begins_with_another_frame, "ready", []),
    (broken.wants_uuids_as_keys, "reply-key", []),
    (broken.hides_own_posts, "echo", [SHORT]),
    (broken.puts_the_id_only_on_the_marker, "echo", []),
    (broken.ends_a_replaced_stream_cleanly, "takeover", []),
    (broken.never_ends_a_replaced_stream, "takeover", [SHORT]),
    (broken.forgets_an_unacknowledged_cursor, "cursor", [SHORT]),
    (broken.accepts_a_stale_ack, "stale-ack", []),
    (accepts_a_replaced_stream_whose_marker_has_no_id, "stale-ack", []),
    (accepts_a_stale_ack_after_a_short_outage, "stale-ack", []),
    (broken.wants_ready_in_an_ack, "ack", []),
    (broken.returns_no_cursor, "ack", []),
    (broken.refuses_a_repeated_ack, "ack-repeat", []),
    (broken.never_says_duplicated, "same-text", []),
    (broken.overwrites_the_content, "other-text", []),
    (broken.fails_inside_on_a_long_post, "content-limit", []),
    (broken.includes_the_upper_bound, "history-bounds", []),
    (broken.includes_the_lower_bound, "history-bounds", []),
    (broken.pages_backward_oldest_first, "history-bounds", []),
    (broken.overflows_on_the_largest_bound, "history-bounds", []),
    (shows_a_post_late, "history-bounds", []),
    (has_nothing_from_the_start, "history-bounds", []),
    (always_has_more, "history-limit", []),
    (has_more_only_backward, "history-limit", []),
    (has_no_more_after_a_capped_page, "history-limit", []),
    (broken.refuses_a_large_limit, "history-limit", []),
    (broken.ignores_the_limit, "history-limit", []),
    (broken.never_has_more, "history-limit", []),
    (broken.has_no_profiles, "profile", []),
    (gives_a_name_but_no_agent_id, "profile", []),
    (broken.gives_another_author_id, "profile", []),
    (broken.loses_a_racing_post, "order", [SHORT, "--race=4"]),
    (broken.swaps_racing_posts, "order", ["--race=4"]),
]


@pytest.mark.parametrize(("breakage", "check", "flags"), BREAKAGES, ids=[row[0].__name__ for row in BREAKAGES])
def test_a_broken_rule_fails_its_own_check_and_no_other(fake, verify, breakage, check, flags):
    fake.say(2)
    breakage(fake)
    assert verify(fake, *flags).failed == {check}
    assert len(fake.server.messages("ops")) == (7 if check == "order" else 3)


def test_every_check_has_a_server_that_fails_it():
    assert {check for _, check, _ in BREAKAGES} == {assumption.name for assumption in CHECKED}


@pytest.mark.parametrize(
    ("breakage", "check"), [(broken.ignores_keys, "same-text"), (broken.keys_on_the_content_too, "other-text")]
)
def test_a_server_that_stores_a_repeat_gets_no_further_post(fake, verify, breakage, check):
    breakage(fake)
    report = verify(fake)
    assert report.failed == {check} and "content-limit" in report.skipped
    assert len(stored(fake)) == 2


def test_an_ack_that_hangs_is_no_refusal(fake, verify):
    broken.never_answers_an_ack(fake)
    assert verify(fake, "--timeout=1").failed >= {"stale-ack", "ack"}


def test_a_server_that_refuses_every_ack_shows_nothing_about_stale_ones(fake, verify):
    broken.wants_ready_in_an_ack(fake)
    assert "stale-ack" in verify(fake).skipped


def test_a_stream_that_is_aborted_for_no_reason_is_no_takeover(fake, verify):
    @broken.filter_frames
    def aborts_instead_of_a_replay(frames):
        for frame in frames:
            if frame.replay:
                raise Refusal("ABORTED", "serialization failure")
            yield frame

    aborts_instead_of_a_replay(fake)
    assert "takeover" in verify(fake).skipped


def test_an_empty_answer_to_the_post_passes_no_check_that_needs_the_post(fake, verify):
    broken.wrap("AgentPostMessage")(lambda call, request, service: pb.PostMessageResponse())(fake)
    report = verify(fake)
    assert report.error and report.ok == {"ready", "takeover"}


def test_a_backlog_that_starts_later_than_drain_waits_fails(fake, verify):
    assert inspect.signature(Subscription.drain).parameters["idle"].default == DRAIN_IDLE

    @broken.wrap("open_stream")
    def pause_before_the_first_replay(call, request, service):
        fake.server.delay_first_delivery(3 if fake.calls("Subscribe") == 2 else 0)
        return call(request)

    pause_before_the_first_replay(fake)
    report = verify(fake)
    assert report.failed == {"cursor"} and not report.skipped
    assert "after the ready marker" in report.findings["cursor"] and "drain()" in report.breaks["cursor"]


def test_a_lost_answer_to_the_post_does_not_store_it_twice(service, verify):
    service.fail("AgentPostMessage", "UNAVAILABLE", after_commit=True)
    assert verify(service).error is None
    assert stored(service) == ["laichat verify"]


def test_a_token_that_may_not_post_leaves_the_server_unverified(service, verify):
    service.fail("AgentPostMessage", "PERMISSION_DENIED", count=100)
    report = verify(service)
    assert not report.failed and "PERMISSION_DENIED" in report.findings["reply-key"]
    assert report.error and report.ok == {"ready", "takeover"}


@pytest.mark.parametrize("limit", [14, 4000, 999_999])
def test_the_content_limit_is_found_exactly(verify, limit):
    with closing(FakeService(max_content=limit)) as fake:
        report = verify(fake)
        assert report.error is None and stored(fake) == ["laichat verify"]
    assert report.findings["content-limit"] == f"the longest content is {limit:,} characters"


def test_a_limit_in_bytes_is_named_so(fake, verify):
    broken.limits_bytes(fake)
    assert verify(fake).findings["content-limit"] == "the longest content is 4,096 bytes"


@pytest.mark.parametrize("request_limit", [None, 500_000])
def test_a_limit_that_hides_behind_the_key_is_not_called_ok(fake, verify, request_limit):
    @broken.wrap("AgentPostMessage")
    def limit_the_request(call, request, service):
        if request_limit and request.ByteSize() > request_limit:
            raise Refusal("RESOURCE_EXHAUSTED", "grpc: received message larger than max")
        return call(request)

    limit_the_request(fake)
    report = verify(fake)
    assert report.error is None and "content-limit" in report.unchecked
    assert "looks up the key first" in report.findings["content-limit"]


@pytest.mark.parametrize(
    "unregistered",
    [broken.leaves_out_the_agent_id, lambda fake: fake.fail("GetMyParticipant", "NOT_FOUND")],
    ids=["nameless", "not found"],
)
def test_a_profile_that_is_not_registered_yet_is_neither_ok_nor_a_fault(fake, verify, unregistered):
    unregistered(fake)
    report = verify(fake)
    assert report.error is None and "profile" in report.unchecked and "update_profile(" in report.findings["profile"]


def test_what_the_sdk_copes_with_passes(fake, verify):
    broken.puts_no_id_on_the_marker(fake)
    fake.server.delay_first_delivery(0.2)
    fake.server.delay_takeover_notice(0.2)
    report = verify(fake)
    assert report.error is None and {"cursor", "takeover", *ACKS} <= report.ok


def test_a_backlog_is_never_acknowledged(service, verify):
    service.backlog(3)
    until(lambda: not service.streams())
    report = verify(service, "--race=2")
    assert (report.failed, report.skipped) == (set(), {"echo", "cursor", "order", *ACKS})
    assert "other messages are waiting" in report.findings["ack"]
    assert "ready" in report.unchecked
    assert (service.calls("Acknowledge"), len(stored(service))) == (0, 4)


def chatter(fake, *, before_the_post):
    """Let a person write just before each post, or just after."""

    @broken.wrap("AgentPostMessage")
    def with_chatter(call, request, service):
        if before_the_post:
            fake.say()
        response = call(request)
        fake.say(3)
        return response

    with_chatter(fake)


def test_on_a_busy_topic_only_its_own_message_is_acknowledged(fake, verify):
    chatter(fake, before_the_post=False)
    assert verify(fake, "--race=5").error is None
    assert fake.cursor() == 1 and stored(fake)[0] == "laichat verify"


def test_a_message_that_slips_in_before_its_own_is_not_acknowledged(fake, verify):
    chatter(fake, before_the_post=True)
    report = verify(fake)
    assert (report.failed, report.skipped) == (set(), ACKS)
    assert "other messages are waiting" in report.findings["ack"]
    assert fake.calls("Acknowledge") == 0


def test_a_running_agent_is_not_replaced(fake, verify):
    with fake.client().subscribe("ops"):
        assert "online" in str(verify(fake).error)
    assert (fake.calls("Subscribe"), stored(fake)) == (1, [])


def test_a_flag_overrides_a_server_that_shows_every_caller_as_online(fake, verify):
    @broken.wrap("GetMyParticipant")
    def always_online(call, request, service):
        profile = call(request)
        profile.online = True
        profile.presence_version = 1
        return profile

    fake.say()
    always_online(fake)
    assert "--ignore-online" in str(verify(fake).error) and fake.calls("Subscribe") == 0
    report = verify(fake, "--ignore-online")
    assert report.error is None and "cursor" in report.ok


def test_a_stream_that_the_network_cuts_is_no_verdict(fake, verify):
    fake.fail("Subscribe", "UNAVAILABLE", after_commit=True)
    report = verify(fake)
    assert not report.failed and "echo" in report.skipped


@pytest.mark.parametrize("error", [UnavailableError, UnauthenticatedError])
def test_an_outage_or_a_revoked_token_ends_the_run_and_blames_no_check(fake, verify, error):
    @broken.wrap("AgentPostMessage")
    def then_stop_working(call, request, service):
        fake.database(error.code)
        return call(request)

    then_stop_working(fake)
    report = verify(fake, SHORT if error is UnavailableError else "--timeout=30")
    assert isinstance(report.error, error) and not report.failed


def test_a_servers_words_reach_the_terminal_without_the_token_or_controls(fake):
    token = fake.token("bot")
    for method in ("Subscribe", "GetMyParticipant", "History"):
        fake.fail(method, "PERMISSION_DENIED", count=100, details=f"{token} may not\x1b[2J\n")
    status, out, errors = run(fake.environment(), "verify", "ops")
    assert (status, errors) == (1, "laichat: not verified: 4 failed, 6 skipped\n")
    assert token not in out and out.replace("\n", "").isprintable()
    assert re.match(r"failed +ready .* Here, .*<token> may not.* What breaks: Nobody can subscribe\.\n", out)


@pytest.mark.posix
def test_ctrl_c_ends_a_run_quietly(fake):
    fake.server.delay_first_delivery(600)
    with Child("-m", "laichat_client", "verify", "ops", "--timeout=600", env=fake.environment()) as child:
        until(lambda: fake.calls("AgentPostMessage"))
        child.process.send_signal(signal.SIGINT)
        assert child.finish() == (130, "", "")


def test_the_help_warns_of_the_stored_message_and_a_race_has_limits(fake):
    assert "stores one message" in " ".join(output(fake, "verify", "--help").split())
    for size in ("1", "1001", "many"):
        assert "from 2 to 1000" in failure(fake.environment(), "verify", "ops", "--race", size)
    assert stored(fake) == []


def test_the_manual_shows_what_the_command_prints():
    page = (ROOT / "docs/service.rst").read_text()
    command, *shown = re.search(r"   \$ laichat (verify .*?)\n   \.\.\.\n", page, re.DOTALL)[1].splitlines()
    with closing(FakeService(max_content=4000)) as fake:
        fake.server.say(fake.add_topic("scratch"), "hello")
        printed = output(fake, *command.split(), "--timeout=30").splitlines()
    assert shown and [line.strip() for line in shown] == printed[: len(shown)]

    rows = re.findall(r"^``([a-z-]+)``\n((?:   .*\n)+)", page, re.MULTILINE)
    listed = [(name, " ".join(text.replace("``", "").split())) for name, text in rows]
    assert listed == [(one.name, one.statement) for one in (*CHECKED, *assumptions.UNCHECKED)]
    assert [line.split()[1] for line in printed] == [name for name, _ in listed]


@pytest.mark.parametrize(
    ("flags", "check"),
    [("-lazy-cursor", "cursor"), ("-conflict-code 3", "other-text"), ("-conflict-code 6", "other-text")],
)
def test_a_peer_that_breaks_an_assumption_fails(start_peer, verify, flags, check):
    peer = start_peer(*flags.split())
    assert verify(peer, SHORT).failed == {check}
    assert stored(peer) == ["laichat verify"]


def test_a_peer_whose_backlog_starts_late_fails(start_peer, verify):
    report = verify(start_peer("-slow-start", "3s"))
    assert report.failed == {"cursor"} and "drain()" in report.breaks["cursor"]


@pytest.mark.parametrize(
    ("flags", "check"),
    [("-key-first -content-max 4000", "content-limit"), ("-unregistered", "profile"), ("-nameless", "profile")],
)
def test_what_a_peer_does_not_show_is_unchecked(start_peer, verify, flags, check):
    report = verify(start_peer(*flags.split()))
    assert report.error is None and check in report.unchecked


@pytest.mark.parametrize(
    ("flags", "check", "finding"),
    [
        ("-content-max 4000", "content-limit", "4,000 characters"),
        ("-content-max-bytes 4000 -vague -trim", "content-limit", "4,000 bytes"),
        ("-sticky-acks", "ack", "on another connection"),
        ("-abort-lag 1s", "takeover", ""),
        ("-slow-start 1s", "cursor", ""),
        ("-stale-code 4", "stale-ack", "DEADLINE_EXCEEDED"),
        ("-stale-code 14", "stale-ack", "UNAVAILABLE"),
        ("-stale-code 16 -sticky-acks", "stale-ack", "UNAUTHENTICATED"),
    ],
)
def test_a_peer_that_the_sdk_copes_with_passes(start_peer, verify, flags, check, finding):
    peer = start_peer(*flags.split())
    report = verify(peer)
    assert report.error is None and check in report.ok and finding in report.findings[check]
    assert (stored(peer), peer.cursor()) == (["laichat verify"], 1)
