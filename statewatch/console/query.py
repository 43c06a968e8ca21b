"""What a page's address asks for, and links that vary it."""

import re
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from starlette.requests import Request

from statewatch.core.errors import BadInput
from statewatch.ledger.reading import Filter, Place
from statewatch.ledger.times import parse_time

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
REHEARSALS = {"only": True, "none": False}  # the values of `rehearsals`, as `Filter.rehearse`


class Part(NamedTuple):
    """A stretch of a long list."""

    shown: Sequence[Any]
    first: int  # from 1
    total: int | None  # None for a list in the database, which is not counted
    earlier: str | None  # links
    later: str | None


class PageQuery:
    def __init__(self, request: Request) -> None:
        self.path: str = request.scope["path"]
        self.id: str = request.path_params.get("id", "")
        self._given = {name: text.strip() for name, text in request.query_params.items()}

    def get(self, name: str) -> str | None:
        return self._given.get(name) or None

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        if (text := self.get(name)) and text not in choices:
            raise BadInput(f"`{name}` must be one of: {', '.join(choices)}.")
        return text

    def flag(self, name: str) -> bool:
        return self.get(name) not in (None, "0", "false")

    def time(self, name: str) -> datetime | None:
        text = self.get(name)
        try:
            return parse_time(text) if text else None
        except BadInput as error:
            raise BadInput(f"{name.capitalize()}: {error}") from None

    def rehearse(self) -> bool | None:
        return REHEARSALS.get(self.choice("rehearsals", REHEARSALS) or "")

    def filter(self, **more: Any) -> Filter:
        """What every list can be filtered by, and `more`."""
        since, until = self.time("since"), self.time("until")
        if since and until and since > until:
            raise BadInput("Since is later than Until, so nothing can match.")
        agent, workflow = self.get("agent"), self.get("workflow")
        return Filter(since, until, agent, workflow, rehearse=self.rehearse(), **more)

    def link(self, **changed: object) -> str:
        """This page, with some of its parameters changed or, by None, left out."""
        kept = {name: text for name, text in {**self._given, **changed}.items() if text}
        return quote(self.path, errors="replace") + ("?" + urlencode(kept) if kept else "")

    def before(self) -> Place | None:
        if not (text := self.get("before")):
            return None
        if not (match := re.fullmatch(r"([0-9]{1,17})-([0-9]{1,18})", text)):
            raise BadInput("`before` is no place in the list. Go back to the first page.")
        return _EPOCH + int(match[1]) * _MICROSECOND, int(match[2])

    def link_before(self, at: datetime, seq: int) -> str:
        return self.link(before=f"{(at - _EPOCH) // _MICROSECOND}-{seq}")

    def part(self, items: Sequence[Any], name: str, size: int) -> Part:
        """`name` is the parameter that holds how many items to skip, and the list's anchor."""
        skip = self._skip(name) if self._skip(name) < len(items) else 0
        return self._part(items[skip : skip + size + 1], name, size, skip, len(items))

    def fetched_part(
        self, fetch: Callable[[int, int], Sequence[Any]], name: str, size: int
    ) -> Part:
        """The same of a list in the database, read by `fetch(limit, skip)`."""
        skip = self._skip(name)
        items = fetch(size + 1, skip)
        if skip and not items:  # the list has shrunk
            skip, items = 0, fetch(size + 1, 0)
        return self._part(items, name, size, skip, None)

    def _skip(self, name: str) -> int:
        text = self.get(name) or "0"
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise BadInput(f"`{name}` must be a number.")
        return int(text)

    def _part(
        self, items: Sequence[Any], name: str, size: int, skip: int, total: int | None
    ) -> Part:
        """`items` has one more than `size` if the list goes on."""
        earlier = f"{self.link(**{name: max(skip - size, 0)})}#{name}" if skip else None
        later = f"{self.link(**{name: skip + size})}#{name}" if len(items) > size else None
        return Part(items[:size], skip + 1, total, earlier, later)
