"""Replacing the values that the config names, and secrets, with keyed hashes."""

import hmac
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from statewatch.core import jsontext
from statewatch.core.credentials import looks_secret
from statewatch.core.records import UNKNOWN, Column, Row, Table

PREFIX = "redacted:"
_HASH = re.compile(PREFIX + "[0-9a-f]{32}")


def is_redacted(value: object) -> bool:
    return isinstance(value, str) and _HASH.fullmatch(value) is not None


def is_withheld(text: str | None) -> bool:
    """Whether a cell of a recorded row only stands for its value."""
    return text == UNKNOWN or is_redacted(text)


def has_hash(value: Any) -> bool:
    """Whether anything in a JSON value is redacted."""
    if isinstance(value, dict | list):
        return any(map(has_hash, value.values() if isinstance(value, dict) else value))
    return is_redacted(value)


def quotes_hash(text: str) -> bool:
    return _HASH.search(text) is not None


def hidden_values(value: Any, redacted: Any) -> Iterator[Any]:
    """The parts of a JSON value for which its redacted copy has a hash."""
    if is_redacted(redacted):
        yield value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from hidden_values(item, redacted[name])
    elif isinstance(value, list):
        for item, copy in zip(value, redacted, strict=True):
            yield from hidden_values(item, copy)


def leaves(value: Any) -> Iterator[Any]:
    """The texts and numbers in a JSON value."""
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    elif value not in (None, "") and not isinstance(value, bool):
        yield value


class Redaction:
    """Globs of `table.column`, of argument names (at any depth, or `tool.name`) and of params.

    With `keep_columns`, all other columns that look like secrets are hidden too. That alone does
    not make it true, and so hides no free text. `masks` keeps what it can of a reply readable.
    """

    def __init__(
        self,
        key: bytes = b"",
        columns: Sequence[str] = (),
        arguments: Sequence[str] = (),
        params: Sequence[str] = (),
        *,
        keep_columns: Sequence[str] | None = None,
        masks: bool = False,
    ) -> None:
        self.masks = masks
        self._keep_columns = keep_columns
        self._key = key
        self._columns, self._arguments, self._params = columns, arguments, params
        self._hidden: WeakKeyDictionary[Table, frozenset[int]] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._columns or self._arguments or self._params)

    def digest(self, value: Any) -> str | None:
        """Equal values give equal hashes, so an auditor can still follow one through the ledger."""
        if value is None:
            return None
        if is_redacted(value):
            return str(value)
        text = value if isinstance(value, str) else jsontext.dumps(value, sort_keys=True).decode()
        mac = hmac.digest(self._key, text.encode(errors="backslashreplace"), "sha256")
        return PREFIX + mac[:16].hex()

    def hidden(self, table: Table) -> frozenset[int]:
        """The positions of the table's redacted columns."""
        if not self._columns and self._keep_columns is None:
            return frozenset()
        if table not in self._hidden:
            names = {table.name, table.relation, f"{table.schema}.{table.relation}"}
            self._hidden[table] = frozenset(
                position
                for position, column in enumerate(table.columns)
                if self._hides(column, [f"{name}.{column.name}" for name in names])
            )
        return self._hidden[table]

    def _hides(self, column: Column, names: Sequence[str]) -> bool:
        if any(_matches(name, self._columns) for name in names):
            return True
        if self._keep_columns is None or not looks_secret(column):
            return False
        return not any(_matches(name, self._keep_columns) for name in names)

    def names(self, name: str) -> bool:
        """Whether a column, argument or param of this name is redacted, of any table or tool."""
        globs = (*self._columns, *self._arguments, *self._params)
        return _matches(name, [glob.rpartition(".")[2] for glob in globs])

    def row(self, table: Table, row: Row) -> Row:
        hidden = self.hidden(table)
        if not hidden:
            return row
        return tuple(self.digest(text) if at in hidden else text for at, text in enumerate(row))

    def arguments(self, tool: str, value: Any) -> Any:
        if not self._arguments:
            return value
        if isinstance(value, list):
            return [self.arguments(tool, item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            name: self.digest(item)
            if _matches(name, self._arguments) or _matches(f"{tool}.{name}", self._arguments)
            else self.arguments(tool, item)
            for name, item in value.items()
        }

    def params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self.digest(value) if _matches(name, self._params) else value
            for name, value in params.items()
        }

    def intents(self, intents: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        return [
            {**each, "params": self.params(each["params"])}
            if "params" in each
            else self.request(each)
            for each in intents
        ]

    def request(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        """An `expect` spells out column values, so it is redacted as rows are."""
        if not request.get("expect") or not (self or self._keep_columns is not None):
            return request
        rules = [dict(rule) for rule in request["expect"]]
        for rule in rules:
            for part in ("key", "values"):
                if isinstance(rule.get(part), Mapping):
                    rule[part] = {
                        name: self.digest(value)
                        if self._may_be_hidden(str(rule.get("table", "*")), name, value)
                        else value
                        for name, value in rule[part].items()
                    }
        return {**request, "expect": rules}

    def _may_be_hidden(self, table: str, column: str, value: Any) -> bool:
        if self and any(character in table for character in "*?["):
            return True
        is_text = isinstance(value, str)
        return bool(self.hidden(_one_column(table, column, "text" if is_text else "")))

    def free_text(self, text: str | None) -> str | None:
        """A reply or an error message, which may quote any value: hashed whole if any is hidden."""
        return self.digest(text) if self else text


@lru_cache(maxsize=4096)
def _one_column(table: str, column: str, base: str) -> Table:
    schema, _, relation = table.rpartition(".")
    return Table(schema or "public", relation, (Column(column, base, base),), ())


def _matches(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
