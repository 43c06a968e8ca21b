"""The schema statewatch: its migrations, who may use what, and what is in a database now."""

import re
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from typing import NamedTuple

import psycopg

from statewatch.core.errors import BadInput
from statewatch.database.connections import SyncConnection
from statewatch.database.stages import Name, NewRole, Stage, statement

LEDGER_ROLE = "statewatch_ledger"

# What the gate calls in a client's session, whatever role the client has set. Those that matter
# demand a sidecar's secret. Add no name: a released sidecar would not start. Overload one instead.
PUBLIC_FUNCTIONS = (
    "take",
    "record",
    "take_locks",
    "look_again",
    "end_turn",
    "watched_schemas",
    "is_watched",
    "trigger_name",
    "applied_migrations",
)
_BOOKKEEPING = """\
create table statewatch.migrations (
    name text primary key,
    applied_at timestamptz not null default now()
);
create function statewatch.applied_migrations() returns text[]
language sql stable security definer
return array(select name from statewatch.migrations);"""
_OPEN_TO_ALL = """\
call statewatch.withhold({});
grant usage on schema statewatch to public;
do $$ begin
    execute (
        select format('grant execute on routine %s to public', string_agg(f::text, ', '))
        from pg_proc, cast(oid as regprocedure) as f
        where pronamespace = 'statewatch'::regnamespace and proname = any ({})
    );
end $$;"""
_LEDGER_RIGHTS = re.compile(rf"^(?:grant|revoke) [^;]*\s{LEDGER_ROLE};", re.MULTILINE)
_REVOCABLE = re.compile(r"statewatch\.(?:prune|erase)\b")  # an operator may keep these to the owner
_STATE = """
select pg_get_userbyid(nspowner), pg_has_role(nspowner, 'usage'),
    exists (select from aclexplode(nspacl) where grantee::regrole::text = 'statewatch_ledger'),
    exists (
        select from pg_proc where pronamespace = n.oid and proname = 'capture'
            and has_function_privilege('public', oid, 'execute')
    )
from pg_namespace n where nspname = 'statewatch'
"""


class SchemaState(NamedTuple):
    keeper: str  # who owns it, or is going to
    applied: Sequence[str] | None  # None if it does not exist
    lost_its_rights: bool = False  # it was restored without them
    admits_ledger: bool = False  # a restore has not lost the rights of the ledger's login

    @property
    def due(self) -> list[str]:
        return [name for name in migrations() if name not in (self.applied or ())]


def migrations() -> dict[str, str]:
    """The SQL of each migration by name, in the order in which they apply."""
    found = [
        (file.name, f"{room}/{file.name}", file.read_text(encoding="utf-8"))
        for room in ("database", "ledger")
        for file in (resources.files("statewatch") / room / "migrations").iterdir()
        if file.name.endswith(".sql")
    ]
    return {name: text for _, name, text in sorted(found)}


def read_state(connection: SyncConnection) -> SchemaState:
    found = connection.execute(_STATE).fetchone()
    if found is None:
        [(me,)] = connection.execute("select current_user")
        return SchemaState(me, None)
    keeper, mine, admits_ledger, is_open_to_all = found
    if not mine:
        raise BadInput(f"The schema statewatch belongs to {keeper}. Run this as that role.")
    try:
        applied = [name for (name,) in connection.execute("select name from statewatch.migrations")]
    except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn):
        raise BadInput(
            "A schema named statewatch exists, but statewatch did not make it. Rename or drop it."
        ) from None
    if not applied:
        raise BadInput(
            "The schema statewatch was restored without its rows. Run DROP SCHEMA statewatch "
            "CASCADE, which also drops the triggers, and then this again."
        )
    return SchemaState(keeper, applied, is_open_to_all and not admits_ledger, admits_ledger)


def creation(keeper: str) -> list[str]:
    created = statement("create schema statewatch authorization {};", Name(keeper))
    return [created, *_as_role(keeper, _BOOKKEEPING)]


def migration(name: str, keeper: str) -> list[str]:
    entered = statement("insert into statewatch.migrations values ({});", name)
    return _as_role(keeper, migrations()[name], entered)


def public_rights(*, has_new_objects: bool) -> str:
    """Takes away what default privileges handed out, and opens what the gate calls."""
    return statement(_OPEN_TO_ALL, has_new_objects, list(PUBLIC_FUNCTIONS))


def ledger_rights(state: SchemaState) -> list[str]:
    """The migrations' grants to the ledger's login once more, since a restore can lose them."""
    grants = [grant for text in migrations().values() for grant in _LEDGER_RIGHTS.findall(text)]
    return [grant for grant in grants if not (state.admits_ledger and _REVOCABLE.search(grant))]


def _as_role(keeper: str, *statements: str) -> list[str]:
    """Whoever runs the script, one role owns all that it makes, and can upgrade it later."""
    return [
        statement("set local role {};", Name(keeper)),
        *statements,
        "set local role to default;",
    ]


def stages_due(
    state: SchemaState, agent: list[NewRole], ledger: list[NewRole], gating: list[str]
) -> list[Stage]:
    """They create the roles, and the schema statewatch or what is new in it."""
    if newer := sorted(set(state.applied or ()) - set(migrations())):
        raise BadInput(
            f"A newer statewatch set up this database (migration {newer[0]}). Upgrade this one."
        )
    label = "the schema statewatch"
    rights = public_rights(has_new_objects=bool(state.due) or state.lost_its_rights)
    if state.applied is None:
        statements = creation(state.keeper)
        for name in state.due:
            statements += migration(name, state.keeper)
        return [Stage(label, [*statements, *gating, rights], agent + ledger)]
    # Sidecars are using these tables, so each migration lets go of its locks before the next.
    stages = [Stage(name, [*migration(name, state.keeper), rights]) for name in state.due]
    stages.append(Stage(label, [*gating, rights, *ledger_rights(state)], agent))
    forget = ["delete from statewatch.granted;"] if state.lost_its_rights else []
    first = stages[0]
    stages[0] = replace(
        first, statements=[*forget, *first.statements], roles=[*first.roles, *ledger]
    )
    return stages
