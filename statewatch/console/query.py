"""What a page's address asks for, and links that vary it."""

import re
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from starlette.requests import Request

from statewatch.core.errors import BadInput
from statewatch.ledger.reading import Filter, Place
from statewatch.ledger.times import parse_time

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class Part(NamedTuple):
    """A stretch of a long list."""

    shown: Sequence[Any]
    first: int  # from 1
    total: int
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

    def filter(self, **more: Any) -> Filter:
        since, until = (parse_time(t) if t else None for t in map(self.get, ("since", "until")))
        return Filter(since, until, self.get("agent"), self.get("workflow"), **more)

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
        """`name` is the parameter that holds how many items to skip."""
        text = self.get(name) or "0"
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise BadInput(f"`{name}` must be a number.")
        skip = int(text) if int(text) < len(items) else 0
        earlier = f"{self.link(**{name: max(skip - size, 0)})}#{name}" if skip else None
        later = f"{self.link(**{name: skip + size})}#{name}" if skip + size < len(items) else None
        return Part(items[skip : skip + size], skip + 1, len(items), earlier, later)
