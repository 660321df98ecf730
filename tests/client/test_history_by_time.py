"""``history(since=, until=)``, and the same on the command line."""

import json
import random
from argparse import ArgumentTypeError
from datetime import date, datetime, timedelta, timezone

import pytest

from laichat_client import Message, RpcError
from laichat_client._arguments import MAX_SEQUENCE
from laichat_client._calls import periods
from laichat_client._cli.times import parse_time
from laichat_client._proto import chat_pb2 as pb

from ..support.command import failure, output, run

UTC = timezone.utc
START = datetime(2026, 3, 1, tzinfo=UTC)
HOUR = 3600
DAY = 24 * HOUR


def ago(seconds):
    return datetime.now(UTC) - timedelta(seconds=seconds)


def say(service, age, count=1, gap=0):
    """Post messages that were written ``age`` seconds ago, and return their sequences."""
    if hasattr(service, "peer"):
        return service.peer.say(service.topic_id, count, size=1, gap=gap, age=age)
    said = []
    for _ in range(count):
        service.server.skip_sequences(gap)
        said.append(service.server.say(service.topic_id, "x", age=age).sequence)
    return said


def sequences(messages):
    return [message.sequence for message in messages]


def test_since_is_inclusive_and_oldest_first_and_until_is_exclusive(service, client):
    said = [say(service, hours * HOUR, gap=7)[0] for hours in (5, 4, 3, 2, 1)]
    times = [message.created_at for message in client.history("ops", after=0)]
    elsewhere = timezone(timedelta(hours=-9, minutes=-30))
    for bounds, expected in [
        ({"since": times[1]}, said[1:]),
        ({"since": times[1] + timedelta(microseconds=1)}, said[2:]),
        ({"until": times[3]}, said[2::-1]),
        ({"since": times[1].astimezone(elsewhere), "until": times[3].astimezone(elsewhere)}, said[1:3]),
        ({"since": times[1], "until": times[1]}, []),
        ({"since": ago(-DAY)}, []),
        ({"until": ago(DAY)}, []),
        ({"since": datetime.min.replace(tzinfo=UTC), "until": datetime.max.replace(tzinfo=UTC)}, said),
        ({"since": times[1], "limit": 2}, said[1:3]),
        ({"until": times[3], "limit": 2}, said[2:0:-1]),
        ({"since": times[1], "limit": 0}, []),
        ({"since": times[1], "after": said[2]}, said[3:]),
        ({"since": times[1], "before": said[3]}, said[1:3]),
        ({"until": times[3], "after": said[0]}, said[1:3]),
        ({"until": times[3], "before": said[2]}, said[1::-1]),
    ]:
        assert sequences(client.history("ops", **bounds)) == expected, bounds


def test_an_empty_topic_has_nothing_at_any_time(client):
    assert list(client.history("ops", since=START)) == list(client.history("ops", until=START)) == []


def test_a_day_out_of_100_000_messages_takes_under_50_calls(service, client):
    # Forty days of 2,500 messages each. Other topics were busy too, and once took 10**15 sequences in an hour.
    days = []
    for day in range(40):
        hours = []
        for hour in range(20):
            if (day, hour) == (35, 0):
                hours += say(service, (40 - day) * DAY, gap=10**15)
            hours += say(service, (40 - day) * DAY - (hour + 2) * HOUR, count=125, gap=1000)
        days.append(hours)
    for day in (0, 17, 39):
        calls = service.calls("History")
        found = client.history("ops", since=ago((40 - day) * DAY), until=ago((39 - day) * DAY))
        assert sequences(found) == days[day]
        assert service.calls("History") - calls < 50
    calls = service.calls("History")
    assert sequences(client.history("ops", until=ago(22 * DAY), limit=1)) == days[17][-1:]
    assert service.calls("History") - calls < 30


def message_at(sequence, time):
    message = pb.Message(sequence=sequence)
    message.created_at.FromDatetime(time)
    return Message(message)


def walk_over(messages):
    def walk(*, before=MAX_SEQUENCE, after=None, limit=None):
        found = [message for message in messages if (after or 0) < message.sequence < before]
        return iter((found[::-1] if after is None else found)[:limit])

    return walk


def test_the_result_is_exact_while_times_run_against_sequences_by_five_minutes_at_most():
    for seed in range(1500):
        chance = random.Random(seed)
        messages = []
        sequence = 0
        latest = 0
        for _ in range(chance.randrange(30)):
            sequence += chance.choice([1, 1, 2, 10, 10**12])
            latest += chance.choice([0, 0, 1, 5, 20])
            messages.append(message_at(sequence, START + timedelta(minutes=latest - chance.choice([0, 0, 2, 5]))))
        since, until = sorted(START + timedelta(minutes=chance.randint(-10, latest + 10)) for _ in range(2))
        since, until = chance.choice([(since, until), (since, None), (None, until)])
        after = chance.choice([None, None, chance.choice([0, *sequences(messages)])])
        before = chance.choice([MAX_SEQUENCE, MAX_SEQUENCE, chance.choice([0, *sequences(messages)])])
        expected = [
            message
            for message in messages
            if (after or 0) < message.sequence < before
            and (since is None or since <= message.created_at)
            and (until is None or message.created_at < until)
        ]
        if since is None and after is None:
            expected.reverse()
        period = periods.Period(since, until)
        found = periods.messages_in(period, walk_over(messages), before=before, after=after, limit=100)
        assert sequences(found) == sequences(expected), seed


def test_a_message_without_a_time_is_an_error_and_no_guess():
    walk = walk_over([message_at(1, START), Message(pb.Message(sequence=2))])
    found = periods.messages_in(periods.Period(START, None), walk, before=3, after=None, limit=9)
    pytest.raises(RpcError, list, found).match("no time")


def test_a_bad_bound_is_named_before_any_call(service, client):
    for bounds, error, cause in [
        ({"since": datetime(2026, 3, 1)}, ValueError, "since has no time zone"),
        ({"until": datetime(2026, 3, 1)}, ValueError, "until has no time zone"),
        ({"since": date(2026, 3, 1)}, TypeError, "since must be a datetime with a time zone, not date"),
        ({"since": "2026-03-01"}, TypeError, "not str"),
        ({"since": 7}, TypeError, "use after="),
        ({"until": 7}, TypeError, "use before="),
        ({"since": None}, ValueError, "since=None would flip the order"),
        ({"since": START, "until": START - timedelta(1)}, ValueError, "later than until"),
        ({"after": START}, TypeError, "use since="),
        ({"after": date(2026, 3, 1)}, TypeError, "use since="),
        ({"before": START}, TypeError, "use until="),
    ]:
        pytest.raises(error, client.history, "ops", **bounds).match(cause)
    assert service.calls("GetTopic") == service.calls("History") == 0


def test_a_time_as_a_subscriptions_position_is_an_error_that_names_since(service, client):
    pytest.raises(TypeError, client.subscribe, "ops", after=START).match("since=")
    pytest.raises(TypeError, client.subscribe, "ops", after=lambda topic: START).match("since=")
    assert service.calls("Subscribe") == 0


# The command


def shown(service, *flags):
    return [json.loads(line)["sequence"] for line in output(service, "history", "ops", "--json", *flags).splitlines()]


def test_the_command_shows_a_period_oldest_first(service):
    old, middle, new = (say(service, hours * HOUR, count=25) for hours in (5, 3, 1))
    assert shown(service, "--since", "4h") == middle + new
    assert shown(service, "--since", "4h", "--until", ago(2 * HOUR).isoformat(), "--limit", 30) == middle
    assert shown(service, "--until", "2 hours ago") == middle[-20:]
    assert shown(service, "--until", "2h", "--all") == old + middle


def test_the_command_takes_a_time_as_it_shows_one_in_the_local_zone(service):
    for hours in (3, 2, 1):
        say(service, hours * HOUR)
    env = service.environment(TZ="XXX-9")
    lines = run(env, "history", "ops")[1].splitlines()
    assert run(env, "history", "ops", "--since", lines[1][:19])[1].splitlines() == lines[1:]


def test_the_command_names_the_flag_for_a_time(service):
    assert "use --since" in failure(service.environment(), "history", "ops", "--after", "2026-03-01")
    errors = failure(service.environment(), "history", "ops", "--until", "s3cret")
    assert "--until: needs a time such as" in errors and "s3cret" not in errors


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2026-03-01T09:30:00Z", "2026-03-01T09:30:00+00:00"),
        (" 2026-03-01t09:30z ", "2026-03-01T09:30:00+00:00"),
        ("2026-03-01  9:30 UTC", "2026-03-01T09:30:00+00:00"),
        ("2026-03-01 UTC", "2026-03-01T00:00:00+00:00"),
        ("2026-03-01 09:30:15 +0300", "2026-03-01T09:30:15+03:00"),
        ("2026-03-01 09:30:15.5+03", "2026-03-01T09:30:15.500000+03:00"),
        ("2026-03-01T09:30:15,123456789-05:30", "2026-03-01T09:30:15.123456-05:30"),
        ("2026/3/1 09:30 GMT+3", "2026-03-01T09:30:00+03:00"),
        ("20260301T093015Z", "2026-03-01T09:30:15+00:00"),
    ],
)
def test_a_typed_offset_counts(typed, meant):
    assert parse_time(typed).isoformat() == meant


def test_without_an_offset_a_typed_time_is_local():
    assert parse_time("2026-03-01") == datetime(2026, 3, 1).astimezone()
    assert parse_time("2026-7-1 9:30") == datetime(2026, 7, 1, 9, 30).astimezone()
    assert abs(parse_time("1970-01-01").timestamp()) < DAY


def test_a_typed_time_may_count_from_now():
    before = datetime.now(UTC)
    found = {typed: parse_time(typed) for typed in ("now", "90m", "7 Days ago", "today", "Yesterday 18:00", "9:30")}
    after = datetime.now(UTC)
    for typed, seconds in [("now", 0), ("90m", 90 * 60), ("7 Days ago", 7 * DAY)]:
        assert before <= found[typed] + timedelta(seconds=seconds) <= after
    today = {before.astimezone().date(), after.astimezone().date()}
    for typed, days, clock in [("today", 0, "00:00"), ("Yesterday 18:00", 1, "18:00"), ("9:30", 0, "09:30")]:
        assert found[typed].date() + timedelta(days) in today and f"{found[typed]:%H:%M}" == clock


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "z",
        "2026",
        "7",
        "2026-03",
        "2026-02-30",
        "01/03/2026",
        "25:00",
        "9:30 EST",
        "9:30+25",
        "2 months",
        "9" * 30 + "d",
    ],
)
def test_a_time_that_is_unclear_or_impossible_is_refused(typed):
    pytest.raises(ArgumentTypeError, parse_time, typed)
