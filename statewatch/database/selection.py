"""Which tables `init` watches for a role, and on which it grants nothing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from statewatch.core.errors import BadInput

GlobFlag = Literal["table", "exclude", "no-grant", "keep-identity"]

_HALF = r'"(?:[^"]|"")+"|[^".]+'
_GLOB = re.compile(rf"(?:({_HALF})\.)?({_HALF})")
_PIECE = re.compile(r"\[(!?)([\w-]+)\]|.", re.DOTALL)
_SPECIAL = re.compile(r'[".*?\[]')
_WILDCARDS = {"*": ".*", "?": "."}
ANY_NAME = "^.*$"


class TableGlob(NamedTuple):
    """A row of statewatch.table_globs. Its patterns mean the same to Python and to PostgreSQL."""

    flag: GlobFlag
    schema_pattern: str
    table_pattern: str

    @classmethod
    def parse(cls, flag: GlobFlag, text: str) -> Self:
        """From `[schema.]table`. A half in double quotes is taken to the letter."""
        found = _GLOB.fullmatch(text) if text.isprintable() else None
        if not found:
            raise BadInput(
                f"Cannot read --{flag} {text!r}. Write [schema.]table, with * and ? as wildcards, "
                "and double quotes around a name that holds a dot."
            )
        try:
            return cls(flag, _pattern(found[1]) if found[1] else ANY_NAME, _pattern(found[2]))
        except re.error as error:
            raise BadInput(f"Cannot read --{flag} {text!r}: {error.msg}.") from None

    def covers_schema(self, schema: str) -> bool:
        return bool(re.fullmatch(self.schema_pattern, schema, re.DOTALL))

    def matches(self, schema: str, table: str) -> bool:
        named = re.fullmatch(self.table_pattern, table, re.DOTALL)
        return bool(named) and self.covers_schema(schema)


@dataclass(frozen=True)
class TableChoice:
    """A partition goes by the schema and name of its root."""

    schemas: tuple[str, ...] = ()
    globs: frozenset[TableGlob] = frozenset()

    def adding(self, schemas: Iterable[str] = (), globs: Iterable[TableGlob] = ()) -> "TableChoice":
        return TableChoice(tuple(dict.fromkeys([*self.schemas, *schemas])), self.globs | {*globs})

    def has_match(self, flag: GlobFlag, schema: str, table: str) -> bool:
        return any(glob.flag == flag and glob.matches(schema, table) for glob in self.globs)

    def is_narrowed(self, schema: str) -> bool:
        """Whether --table has chosen among its tables."""
        return any(glob.flag == "table" and glob.covers_schema(schema) for glob in self.globs)

    def is_chosen(self, schema: str, table: str) -> bool:
        return not self.is_narrowed(schema) or self.has_match("table", schema, table)

    def leaves_out(self, schema: str, table: str) -> bool:
        """Unwatched on purpose. In the database, `statewatch.is_watched` says the opposite."""
        return not self.is_chosen(schema, table) or self.has_match("exclude", schema, table)


def glob_for(*names: str) -> str:
    """The glob that matches just this schema, or schema and table."""
    quoted = [
        '"' + name.replace('"', '""') + '"' if _SPECIAL.search(name) else name for name in names
    ]
    return ".".join(quoted)


def exactly(name: str) -> str:
    """The pattern that matches just this name."""
    return f"^{re.escape(name)}$"


def _pattern(half: str) -> str:
    if half.startswith('"'):
        return exactly(half[1:-1].replace('""', '"'))
    pieces = []
    for piece in _PIECE.finditer(half):
        negated, characters = piece.groups()
        if characters:
            pieces.append(f"[{'^' if negated else ''}{characters}]")
        else:
            pieces.append(_WILDCARDS.get(piece[0]) or re.escape(piece[0]))
    return re.compile(f"^{''.join(pieces)}$").pattern
