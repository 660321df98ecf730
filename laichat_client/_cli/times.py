"""Times as people type them. ``datetime.fromisoformat`` takes few of these forms, and on Python 3.10 not even Z."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from datetime import date, datetime, time, timedelta, timezone, tzinfo

EXAMPLES = "2026-03-01, '2026-03-01 09:30', 2026-03-01T09:30:00Z, 09:30, yesterday or 2h"

_DAY = r"(?P<word>today|yesterday)|(?P<year>\d{4})(?:[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)|(?P<month_day>\d{4}))"
_CLOCK = r"(?P<hour>\d\d|\d(?=:)):?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
_ZONE = r"(?P<utc>z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>[0-5]\d))?)?"
# A time without a day needs its colon, or the year 2026 would pass for 20:26.
_MOMENT = rf"(?:{_DAY}|(?=\d\d?:))(?:(?:^|[t ]){_CLOCK})? ?{_ZONE}"
_AGO = r"(\d+) ?(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)(?: ago)?"
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_time(typed: str) -> datetime:
    """Return the time with its zone, which is the local one unless the text names an offset."""
    text = " ".join(typed.lower().split())
    try:
        if text == "now":
            return datetime.now(timezone.utc)
        if ago := re.fullmatch(_AGO, text):
            return datetime.now(timezone.utc) - timedelta(seconds=int(ago[1]) * _UNIT_SECONDS[ago[2][0]])
        if fields := re.fullmatch(_MOMENT, text):
            zone = _zone(fields)
            moment = datetime.combine(_day(fields, zone), _clock(fields), zone)
            return moment if zone else _in_local_zone(moment)
    except (ValueError, OverflowError):
        raise ArgumentTypeError("there is no such date or time") from None
    raise ArgumentTypeError(f"needs a time such as {EXAMPLES}")


def _day(fields: re.Match[str], zone: tzinfo | None) -> date:
    if not fields["year"]:
        return datetime.now(zone).date() - timedelta(days=1 if fields["word"] == "yesterday" else 0)
    month = fields["month"] or fields["month_day"][:2]
    day = fields["day"] or fields["month_day"][2:]
    return date(int(fields["year"]), int(month), int(day))


def _clock(fields: re.Match[str]) -> time:
    hour, minute, second = (int(fields[name] or 0) for name in ("hour", "minute", "second"))
    microsecond = int((fields["fraction"] or "").ljust(6, "0")[:6])
    return time(hour, minute, second, microsecond)


def _zone(fields: re.Match[str]) -> tzinfo | None:
    if not fields["sign"]:
        return timezone.utc if fields["utc"] else None
    offset = timedelta(hours=int(fields["zone_hours"]), minutes=int(fields["zone_minutes"] or 0))
    return timezone(-offset if fields["sign"] == "-" else offset)


def _in_local_zone(moment: datetime) -> datetime:
    try:
        return moment.astimezone()
    except OSError:
        # Windows knows no offset for 1970-01-01 or earlier, which people type to mean "from the start".
        return moment.replace(tzinfo=datetime.now().astimezone().tzinfo)
