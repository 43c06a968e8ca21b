"""A visit: a client's transaction as a savepoint of a held run, under the client's settings."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import orjson

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.database.application import Deferrable
from statewatch.gate import wire
from statewatch.gate.backend import Backend
from statewatch.gate.effects import SessionEffects
from statewatch.gate.judged import CommitSteps
from statewatch.gate.progress import Progress
from statewatch.gate.steps import BYTEA, TEXT, RawStep, Rows, Step, cells

# The application's own settings, such as app.tenant, are not in pg_settings.
_CUSTOM_NAME = re.compile(rb"[A-Za-z_]\w{0,62}\.[A-Za-z_][\w.]{0,62}")
_MOST_CUSTOM_NAMES = 200
# The names in $1, but for the settings of extensions that code may read and no session can change.
_SETTABLE = """
pg_catalog.string_to_table(pg_catalog.convert_from($1, 'UTF8'), ',') as name
where pg_catalog.lower(name) not in (
    select pg_catalog.lower(name) from pg_catalog.pg_settings where context <> 'user'
)
"""
_READ = f"""
select pg_catalog.convert_to(pg_catalog.json_object_agg(name, setting)::pg_catalog.text, 'UTF8'),
    pg_catalog.current_setting('default_transaction_read_only'),
    pg_catalog.current_setting('default_transaction_isolation')
from (
    select name, setting from pg_catalog.pg_settings
    where source in ('session', 'client') and context = 'user'
        and name !~ '^transaction_|^idle_in_transaction'
    union all
    select name, pg_catalog.current_setting(name, true) from {_SETTABLE}
) as settings where setting is not null
"""
_READ_NAMED = f"""
select pg_catalog.convert_to(pg_catalog.json_object_agg(
    name, coalesce(pg_catalog.current_setting(name, true), '')
)::pg_catalog.text, 'UTF8')
from {_SETTABLE}
"""
_COUNT_ADVISORY_LOCKS = Step(
    "select pg_catalog.count(*) from pg_catalog.pg_locks "
    "where pid = pg_catalog.pg_backend_pid() and locktype = 'advisory'"
)
_UNLOCK_SESSION = Step("select pg_catalog.pg_advisory_unlock_all()")
_TEMPORARY_TABLES = Step(
    "select relname::pg_catalog.text, pg_catalog.quote_ident(relname) from pg_catalog.pg_class "
    "where relnamespace = pg_catalog.pg_my_temp_schema() and relkind in ('r', 'p')"
)
_APPLY = """
select pg_catalog.set_config(key, value, false)
from pg_catalog.json_each_text(pg_catalog.convert_from($1, 'UTF8')::pg_catalog.json)
"""
_FEW_CONSTRAINTS = 20
OWN_SETTINGS = (Step("reset all"), Step("set role none"))  # undoes what a client has set
READ_ONLY = Step("set local transaction_read_only = on")


class Unsupported(QueryFailed):
    """The visit did something that a held run cannot carry out as a plain one would."""

    def __init__(self, text: str) -> None:
        super().__init__(sqlstates.FEATURE_NOT_SUPPORTED, text)


class VisitSteps:
    """The statements of one client's visits."""

    def __init__(self, own: Backend, startup_settings: Iterable[str]) -> None:
        self._own = own
        # The names of settings that are not listed in pg_settings, as far as they are known.
        self._custom = {name.encode() for name in startup_settings if "." in name}
        # The own backend's settings as JSON, and its `flushes` when they were read.
        self._settings = b"{}"
        self._read_at = -1
        self._read_only_by_default = False
        self.default_isolation = "read committed"
        # Of the current visit.
        self._release = Step("")
        self.rollback: Sequence[Step] = ()
        self.large_objects: Rows = []  # how much of them the run had written before it

    def note(self, setting: RawStep) -> None:
        if len(self._custom) < _MOST_CUSTOM_NAMES:
            self._custom.update(_CUSTOM_NAME.findall(_text_of(setting)))

    async def begin(self, read_only: bool | None, effects: SessionEffects) -> list[Step]:
        """The own backend must be idle. What the last visit set, even with SET LOCAL, is reset."""
        await self._read_own_settings(effects.names)
        # A client that knew the name could keep a savepoint of its own, and undo a kept visit.
        savepoint = f"statewatch_{secrets.token_hex(8)}"
        self._release = Step(f"release {savepoint}")
        self.rollback = [Step(f"rollback to {savepoint}"), _UNLOCK_SESSION, self._release]
        steps = [Step(f"savepoint {savepoint}"), *OWN_SETTINGS]
        steps.append(Step(_APPLY, (BYTEA,), [self._settings]))
        if read_only is None:
            read_only = self._read_only_by_default
        return [*steps, READ_ONLY] if read_only else steps

    async def end(
        self, held: Backend, progress: Progress, effects: SessionEffects, deferrable: Deferrable
    ) -> CommitSteps:
        """How the visit commits, undoing what a real commit would. Raises Unsupported."""
        steps = [_ending_turn(deferrable)]
        if progress.must_judge:  # it may have run a function
            left = await self.settings_of(held, effects | progress.effects)
            await self.carry(left, progress, effects)
            if effects.locks_session:
                await _refuse_session_locks(held)
            if effects.dropped or effects.emptied:
                steps += await _on_commit(held, effects)
        return CommitSteps([*steps, Step("reset all"), self._release], real=False)

    async def settings_of(self, backend: Backend, effects: SessionEffects) -> Mapping[str, str]:
        """The present values of the settings that functions may have changed."""
        if not (names := effects.changeable(name.decode() for name in self._custom)):
            return {}
        [[row]] = await backend.run([Step(_READ_NAMED, (BYTEA,), [",".join(names).encode()])])
        found: Mapping[str, str] = orjson.loads(cells(row)[0] or b"{}")
        return found

    async def carry(
        self,
        settings: Mapping[str, str],
        progress: Progress,
        effects: SessionEffects,
        *,
        at_commit: bool = True,
    ) -> None:
        """Add to the transaction's history what functions have set, so that it is repeated.

        PostgreSQL does not say whether a value is to outlast the transaction. The code does.
        """
        if not settings:
            return
        await self._read_own_settings(effects.names.union(filter(settings.get, settings)))
        before = orjson.loads(self._settings)
        own_words = b" ".join(_text_of(step) for step in progress.history if not step.carried)
        for name, value in settings.items():
            if value == before.get(name, "") or name.encode() in own_words.lower():
                continue
            code = progress.effects if progress.effects.sets(name) else effects | progress.effects
            lasts = code.lasts(name)
            if lasts is None and at_commit:
                raise Unsupported(
                    f"a function has set {name}, and a held run cannot tell whether that is to "
                    "outlast the transaction. Set it with SET or set_config in the tool's own SQL."
                )
            progress.history.append(_setting(name, value, local=not lasts))
            progress.has_settings |= bool(lasts)

    async def keep_settings(self, history: Sequence[RawStep]) -> None:
        """Repeat a committed visit's SET and LISTEN on the own backend, where they last."""
        with suppress(QueryFailed):
            await self._own.run([Step("begin read only"), *history, Step("commit")])
            return
        await self._own.run([Step("rollback")])

    async def _read_own_settings(self, custom_names: Iterable[str]) -> None:
        known = len(self._custom)
        self._custom.update(name.encode() for name in custom_names)
        if self._read_at == self._own.flushes and known == len(self._custom):
            return
        names = b",".join([*self._custom, b"role"])
        [[row]] = await self._own.run([Step(_READ, (BYTEA,), [names])])
        settings, read_only, isolation = (cell or b"" for cell in cells(row))
        self._settings, self._read_at = settings, self._own.flushes
        self._read_only_by_default, self.default_isolation = read_only == b"on", isolation.decode()


def _ending_turn(deferrable: Deferrable) -> Step:
    """It has to name the constraints of one kind, so it takes the kind that has fewer."""
    if len(deferrable.immediate) > max(deferrable.deferred, _FEW_CONSTRAINTS):
        return Step("select statewatch.end_turn()")
    oids = b"{%s}" % ",".join(map(str, deferrable.immediate)).encode()
    return Step("select statewatch.end_turn($1::pg_catalog.oid[])", (TEXT,), [oids])


def _text_of(setting: RawStep) -> bytes:
    return (setting.definition + setting.arguments).replace(b'"', b"")


def _setting(name: str, value: str, *, local: bool) -> RawStep:
    """In hexadecimal, which means the same under any client encoding."""
    name_sql, value_sql = (
        f"pg_catalog.convert_from(pg_catalog.decode('{text.encode().hex()}', 'hex'), 'UTF8')"
        for text in (name, value)
    )
    sql = f"select pg_catalog.set_config({name_sql}, {value_sql}, {local})"
    return RawStep(wire.definition(sql.encode()), carried=True)


async def _refuse_session_locks(held: Backend) -> None:
    counting = [_COUNT_ADVISORY_LOCKS, _UNLOCK_SESSION, _COUNT_ADVISORY_LOCKS]
    before, _, after = await held.run(counting)
    if before != after:
        raise Unsupported(
            "a function has taken an advisory lock for its session, which the connections of a "
            "held run share. Use pg_advisory_xact_lock, or take it in a statement of its own."
        )


async def _on_commit(held: Backend, effects: SessionEffects) -> list[Step]:
    """What ON COMMIT would do to temporary tables."""
    steps = []
    for row in (await held.run([_TEMPORARY_TABLES]))[0]:
        name, quoted = ((cell or b"").decode(errors="replace") for cell in cells(row))
        if name in effects.dropped:
            steps.append(Step(f"drop table if exists pg_temp.{quoted} cascade"))
        elif name in effects.emptied:
            steps.append(Step(f"delete from pg_temp.{quoted}"))
    return steps
