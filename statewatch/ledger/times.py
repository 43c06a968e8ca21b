"""Points in time as people type them in options."""

import re
from datetime import UTC, datetime, timedelta

from statewatch.core.errors import BadInput
from statewatch.core.model import now

_UNITS = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}


def parse_time(text: str) -> datetime:
    """An age such as `90m` or `7d`, or an ISO 8601 date or time, in UTC unless it says."""
    try:
        age = re.fullmatch(r"(\d+(?:\.\d+)?) *([A-Za-z]+)(?: ago)?", text.strip())
        if age and age[2] != "M":  # which some would read as months
            return now() - timedelta(seconds=float(age[1]) * _UNITS[age[2].lower()])
        moment = datetime.fromisoformat(text.strip().upper())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, KeyError, OverflowError):
        raise BadInput(
            f"Cannot read the time {text!r}. Write an age (30m, 12h, 7d) or a date such as "
            "2026-03-01 or 2026-03-01T09:30+01:00."
        ) from None
