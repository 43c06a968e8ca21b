"""A visit: a client's transaction as a savepoint of a held run, under the client's settings."""

import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress

from statewatch.core.errors import QueryFailed
from statewatch.gate.backend import Backend
from statewatch.gate.judged import CommitSteps
from statewatch.gate.steps import BYTEA, RawStep, Step, cells

# The application's own settings, such as app.tenant, are not in pg_settings.
_CUSTOM_NAME = re.compile(rb"[A-Za-z_]\w{0,62}\.[A-Za-z_][\w.]{0,62}")
_MOST_CUSTOM_NAMES = 200
_READ = """
select pg_catalog.convert_to(pg_catalog.json_object_agg(name, setting)::pg_catalog.text, 'UTF8'),
    pg_catalog.current_setting('default_transaction_read_only')
from (
    select name, setting from pg_catalog.pg_settings
    where source in ('session', 'client') and context = 'user'
        and name !~ '^transaction_|^idle_in_transaction'
    union all
    select name, pg_catalog.current_setting(name, true)
    from pg_catalog.string_to_table(pg_catalog.convert_from($1, 'UTF8'), ',') as name
) as settings where setting is not null
"""
_APPLY = """
select pg_catalog.set_config(key, value, false)
from pg_catalog.json_each_text(pg_catalog.convert_from($1, 'UTF8')::pg_catalog.json)
"""
_END_VISIT = Step("select statewatch.end_turn()")
OWN_SETTINGS = (Step("reset all"), Step("set role none"))  # undoes what a client has set
READ_ONLY = Step("set local transaction_read_only = on")


class VisitSteps:
    """The statements of one client's visits."""

    def __init__(self, own: Backend, startup_settings: Iterable[str]) -> None:
        self._own = own
        self._custom = {name.encode() for name in startup_settings if "." in name}
        self._settings: Sequence[bytes | None] | None = None
        self._read_at = -1  # the own backend's `flushes` when they were read
        self.commit = CommitSteps((), real=False)
        self.rollback: Sequence[Step] = ()

    def note(self, setting: RawStep) -> None:
        if len(self._custom) < _MOST_CUSTOM_NAMES:
            text = (setting.definition + setting.arguments).replace(b'"', b"")
            self._custom.update(_CUSTOM_NAME.findall(text))

    async def begin(self, read_only: bool | None) -> list[Step]:
        """The own backend must be idle. What the last visit set, even with SET LOCAL, is reset."""
        if self._settings is None or self._read_at != self._own.flushes:
            names = b",".join([*self._custom, b"role"])
            [[row]] = await self._own.run([Step(_READ, (BYTEA,), [names])])
            self._settings = cells(row)
            self._read_at = self._own.flushes
        settings, by_default = self._settings
        # A client that knew the name could keep a savepoint of its own, and undo a kept visit.
        savepoint = f"statewatch_{secrets.token_hex(8)}"
        release = Step(f"release {savepoint}")
        self.commit = CommitSteps([_END_VISIT, Step("reset all"), release], real=False)
        self.rollback = [Step(f"rollback to {savepoint}"), release]
        steps = [Step(f"savepoint {savepoint}"), *OWN_SETTINGS]
        steps.append(Step(_APPLY, (BYTEA,), [settings]))
        if read_only is None:
            read_only = by_default == b"on"
        return [*steps, READ_ONLY] if read_only else steps

    async def keep_settings(self, history: Sequence[RawStep]) -> None:
        """Repeat a committed visit's SET and LISTEN on the own backend, where they last."""
        with suppress(QueryFailed):
            await self._own.run([Step("begin read only"), *history, Step("commit")])
            return
        await self._own.run([Step("rollback")])
