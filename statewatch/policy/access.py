"""For `policy check`: whether rules can see every row of the tables that they read."""

import re
from typing import NamedTuple

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.policy.reader import Query, Reader

_INSTALLED = Query("select to_regproc('statewatch.rules_access')::text")
# By its bare name as well, since that is all that PostgreSQL's errors give.
_ACCESS = """
select unhidden::text, obstacle from pg_class, statewatch.look_again(oid::regclass)
where oid = to_regclass($1) or (to_regclass($1) is null and relname = $2 and relpersistence <> 't')
"""
_CALLERS = Query("select name, is_view::text, obstacle from statewatch.look_again(false)")
_HIDDEN = re.compile(r'row-level security policy for table "(.*)"')
_DENIED = re.compile(r"permission denied for (?:table|(?:materialized )?view) (.*)")


class BlindCaller(NamedTuple):
    """A function, or a view that calls one, through which a rule cannot see every row."""

    name: str
    is_view: bool
    obstacle: str

    def is_used_in(self, sql: str) -> bool:
        name = re.escape(self.name.replace('"', '""'))
        after = r"(?![\w$])" if self.is_view else r'"?\s*\('
        return bool(re.search(rf"(?<![\w$]){name}{after}", sql, re.IGNORECASE))


class _Access(NamedTuple):
    unhidden: bool  # a sidecar reads all of it, even if the role that is checking cannot
    obstacle: str | None


class TableAccess:
    """Asks the database once for each table. Its methods raise QueryFailed."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._installed: bool | None = None
        self._known: dict[str, _Access] = {}
        self._callers: list[BlindCaller] | None = None

    async def obstacle(self, table: str) -> str | None:
        """What hides rows of a table or view from rules, and what to do about it."""
        return (await self._access(table)).obstacle

    async def caller_obstacles(self, sql: str) -> list[str]:
        """The same for the functions that a piece of SQL calls."""
        if self._callers is None:
            rows = (await self._reader.read([_CALLERS]))[0] if await self._is_installed() else []
            self._callers = [
                BlindCaller(name or "", is_view == "true", obstacle or "")
                for name, is_view, obstacle in rows
            ]
        return [caller.obstacle for caller in self._callers if caller.is_used_in(sql)]

    async def remaining(self, error: QueryFailed) -> str | None:
        """What is left of a trial's error for a sidecar, which has a way to hidden rows."""
        text = str(error)
        hidden = _HIDDEN.search(text)
        match = hidden or _DENIED.search(text)
        if error.sqlstate != sqlstates.INSUFFICIENT_PRIVILEGE or not match:
            return text
        access = await self._access(match[1])
        if access.unhidden or (hidden and not self._installed):  # then `init` will see to it
            return None
        return access.obstacle or text

    async def _is_installed(self) -> bool:
        if self._installed is None:
            [[(function,)]] = await self._reader.read([_INSTALLED])
            self._installed = function is not None
        return self._installed

    async def _access(self, table: str) -> _Access:
        if not await self._is_installed():
            return _Access(unhidden=False, obstacle=None)
        if table not in self._known:
            name = ".".join('"' + part.replace('"', '""') + '"' for part in table.split(".", 1))
            try:
                (rows,) = await self._reader.read([Query(_ACCESS, [name, table])])
            except QueryFailed as error:
                if error.sqlstate != sqlstates.INSUFFICIENT_PRIVILEGE:
                    raise
                rows = []  # its schema is closed to this role, which the rule's own trial shows
            self._known[table] = _Access(
                unhidden=bool(rows) and all(row[0] == "true" for row in rows),
                obstacle=next((row[1] for row in rows if row[1]), None),
            )
        return self._known[table]
