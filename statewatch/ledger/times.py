"""Points in time as people type them in options."""

import re
from datetime import UTC, datetime, time, timedelta

from statewatch.core.errors import BadInput
from statewatch.core.model import now

_UNITS = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_DAYS_BACK = {"today": 0, "yesterday": 1}


def parse_time(text: str) -> datetime:
    """An age such as `90m`, `today`, or a date or time, in UTC unless it says."""
    try:
        return _moment(re.sub(r"(?i) *UTC$", "", text.strip()))
    except (ValueError, KeyError, OverflowError):
        raise BadInput(
            f"Cannot read the time {text!r}. Write an age (30m, 12h, 7d), today, or a date such "
            "as 2026-03-01 or 2026-03-01T09:30+01:00."
        ) from None


def _moment(text: str) -> datetime:
    present = now()
    midnight = present.replace(hour=0, minute=0, second=0, microsecond=0)
    if text.lower() == "now":
        return present
    if text.lower() in _DAYS_BACK:
        return midnight - timedelta(days=_DAYS_BACK[text.lower()])
    age = re.fullmatch(r"(\d+(?:\.\d+)?) *([A-Za-z]+)(?: ago)?", text)
    if age and age[2] != "M":  # which some would read as months
        return present - timedelta(seconds=float(age[1]) * _UNITS[age[2].lower()])
    # The labels of the console's chart, `09:00` and `Mar 01`, mean the latest such moment.
    if re.fullmatch(r"\d\d:\d\d(:\d\d)?", text):
        moment = datetime.combine(midnight, time.fromisoformat(text), UTC)
        return moment if moment <= present else moment - timedelta(days=1)
    if re.fullmatch(r"[A-Za-z]{3} \d\d?", text):
        moment = datetime.strptime(f"{present.year} {text}", "%Y %b %d").replace(tzinfo=UTC)
        return moment if moment <= present else moment.replace(year=present.year - 1)
    moment = datetime.fromisoformat(text.upper())
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
