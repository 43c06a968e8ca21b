"""What the application's functions do to a session, as far as their source shows.

A held run's clients share one session and one transaction. To keep apart what each of them sets
or locks, the gate has to know what to look for.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed, Unavailable
from statewatch.database.application import ApplicationDatabase

_SOURCES = r"""
select source from (
    select coalesce(pg_get_function_sqlbody(oid), prosrc) from pg_proc
    where oid >= 16384 and prolang not in (12, 13)  -- internal and C
        and pronamespace <> 'statewatch'::regnamespace
    union all
    select concat(pg_get_expr(polqual, polrelid), ' ', pg_get_expr(polwithcheck, polrelid))
    from pg_policy
) as code (source)
where source ~* 'set|advisory|commit|\mfor\M'
"""
_USER_SETTINGS = (
    "select lower(name) from pg_settings where context = 'user' and name !~ '^transact'"
)

_ANY = "*"  # a setting whose name is computed
_OFTEN_COMPUTED = frozenset({"role", "search_path"})
_MOST_MENTIONED = 100
_NAME = r"[a-z_][\w$]*(?:\.[a-z_][\w$]*)*"
# One quote or two, since a statement may stand in a string that is executed.
_SET = re.compile(
    rf"(?:^|[;'$]|\b(?:begin|then|else|loop))\s*set\s+(?:(local)\s+|session\s+)?\"?({_NAME}|%)"
)
_SET_CONFIG = re.compile(r"\bset_config\s*\(")
_LITERAL_NAME = re.compile(rf"\s*'+({_NAME})'+(?:::text)?\s*(?:$|[,)])")
_CURRENT_SETTING = re.compile(rf"\bcurrent_setting\s*\(\s*'+({_NAME})'")
_ON_COMMIT = re.compile(
    r"\btemp(?:orary)?\s+table\s+(?:if\s+not\s+exists\s+)?(?:pg_temp\.)?(\"[^\"]+\"|[\w$]+)"
    r"[^;]*?\bon\s+commit\s+(drop|delete)",
    re.IGNORECASE,
)
_WORD = re.compile(_NAME)
_COMMENT = re.compile(r"--[^\n]*")


@dataclass(frozen=True)
class SessionEffects:
    # Settings: those that are read, set for the session, and set until the transaction ends.
    read: frozenset[str] = frozenset()
    lasting: frozenset[str] = frozenset()
    brief: frozenset[str] = frozenset()
    # Temporary tables, by what ON COMMIT does to them.
    dropped: frozenset[str] = frozenset()
    emptied: frozenset[str] = frozenset()
    locks_rows: bool = False
    # Advisory locks, by how long they last.
    locks_transaction: bool = False
    locks_session: bool = False

    def __or__(self, other: "SessionEffects") -> "SessionEffects":
        names = [field.name for field in fields(self)]
        return SessionEffects(
            **{name: getattr(self, name) | getattr(other, name) for name in names}
        )

    @property
    def names(self) -> frozenset[str]:
        names = self.read | self.lasting | self.brief
        return (names - {_ANY}) | _OFTEN_COMPUTED if _ANY in names else names

    def changeable(self, custom_names: Iterable[str]) -> set[str]:
        """The settings that code may change, given the names that the client has used."""
        names = set(self.lasting | self.brief)
        if _ANY in names:
            names.update(self.names, custom_names)
        return names - {_ANY}

    def sets(self, name: str) -> bool:
        return name in self.lasting or name in self.brief

    def lasts(self, name: str) -> bool | None:
        """Whether a change of this setting outlasts its transaction. None if the code does both."""
        if not self.sets(name):
            name = _ANY
        if name in self.lasting and name in self.brief:
            return None
        return name in self.lasting


def effects_of(source: str) -> SessionEffects:
    code = _COMMENT.sub(" ", source)
    lowered = code.lower()
    lasting: set[str] = set()
    brief: set[str] = set()
    for local, name in _SET.findall(lowered):
        (brief if local else lasting).add(_ANY if name == "%" else name)
    for call in _SET_CONFIG.finditer(lowered):
        arguments = _within_parentheses(lowered, call.end())
        named = _LITERAL_NAME.match(arguments)
        name, is_local = named[1] if named else _ANY, arguments.rpartition(",")[2].strip()
        if is_local != "true":
            lasting.add(name)
        if is_local != "false":
            brief.add(name)
    tables = [(_identifier(name), action.lower()) for name, action in _ON_COMMIT.findall(code)]
    return SessionEffects(
        read=frozenset(name for name in _CURRENT_SETTING.findall(lowered) if "." in name),
        lasting=frozenset(lasting),
        brief=frozenset(brief),
        dropped=frozenset(name for name, action in tables if action == "drop"),
        emptied=frozenset(name for name, action in tables if action == "delete"),
        locks_rows=bool(re.search(r"\bfor\s+(?:no\s+key\s+|key\s+)?(?:update|share)\b", lowered)),
        locks_transaction="advisory_xact_lock" in lowered,
        locks_session="advisory_lock" in lowered,
    )


def effects_of_query(text: str, arguments: str) -> SessionEffects:
    """A name that it computes is taken to be one of those that stand in it or in its arguments."""
    effects = effects_of(text)
    words = _WORD.findall(f"{text} {arguments}".lower())
    mentioned = {word for word in words if "." in word or word in _OFTEN_COMPUTED}

    def spelled_out(names: frozenset[str]) -> frozenset[str]:
        return names.union(sorted(mentioned)[:_MOST_MENTIONED]) if _ANY in names else names

    return replace(effects, lasting=spelled_out(effects.lasting), brief=spelled_out(effects.brief))


class Routines:
    """The effects of all functions together, read when a held run needs them."""

    def __init__(self, database: ApplicationDatabase) -> None:
        self._database = database
        self._effects = SessionEffects()
        self._version: str | None = None  # of the catalog that they were read from

    async def effects(self) -> SessionEffects:
        """Raises QueryFailed."""
        if self._version != self._database.version:
            version = self._database.version
            try:
                self._effects, self._version = await self._read(), version
            except Unavailable as error:
                raise QueryFailed(sqlstates.CANNOT_CONNECT_NOW, str(error)) from None
        return self._effects

    async def _read(self) -> SessionEffects:
        async with self._database.own.use() as connection:
            sources = await (await connection.execute(_SOURCES)).fetchall()
            settings = await (await connection.execute(_USER_SETTINGS)).fetchall()
        effects = SessionEffects()
        for (source,) in sources:
            effects |= effects_of(source)
        built_in = {_ANY, "role", *(name for (name,) in settings)}

        def settable(names: frozenset[str]) -> frozenset[str]:
            return frozenset(name for name in names if "." in name or name in built_in)

        return replace(effects, lasting=settable(effects.lasting), brief=settable(effects.brief))


def _within_parentheses(text: str, start: int) -> str:
    depth = 1
    for position in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[position], 0)
        if depth == 0:
            return text[start:position]
    return text[start:]


def _identifier(name: str) -> str:
    return name[1:-1] if name.startswith('"') else name.lower()
