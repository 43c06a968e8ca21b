"""What `init` does so that rules see the rows that row security hides; see 020_rules.sql."""

from statewatch.database.connections import SyncConnection
from statewatch.database.stages import Stage, TableLock, statement

_SECURED = """
select oid::bigint, oid::regclass::text from pg_class
where relrowsecurity and pg_has_role(relowner, 'usage') order by 1
"""
_OPENED = """
select polrelid::bigint, polrelid::regclass::text from pg_policy where polname = 'statewatch_rules'
"""
_OTHER_GATED_ROLES = "select from statewatch.gated_roles where role <> %s"
_HAS_READER = """
select from pg_proc
where proname = 'read_as_reader' and pronamespace = to_regnamespace('statewatch')
"""


def preparing_stages(connection: SyncConnection, role: str) -> list[Stage]:
    """They follow the role's own grants, which the reader's are copied from."""
    stages = [Stage("what rules need", [statement("call statewatch.prepare_rules({});", role)])]
    for oid, name in connection.execute(_SECURED):
        opening = statement("call statewatch.open_to_reader({});", name)
        stages.append(Stage(f"the policies of {name}", [opening], lock=_if_needed(oid)))
    return stages


def undoing_stages(connection: SyncConnection, role: str) -> list[Stage]:
    """The reader's policies go with the last gated role."""
    opened = connection.execute(_OPENED).fetchall()
    if not opened or connection.execute(_OTHER_GATED_ROLES, [role]).rowcount:
        return []
    return [
        Stage(
            f"the policies of {name}",
            [f"drop policy if exists statewatch_rules on {name};"],
            lock=_if_needed(oid),
        )
        for oid, name in opened
    ]


def reader_cautions(connection: SyncConnection) -> list[str]:
    if connection.execute(_HAS_READER).rowcount or not connection.execute(_SECURED).rowcount:
        return []
    return [
        "Some tables have row security. So that rules see all of their rows, a role without a "
        "login, statewatch_rules_..., may get SELECT and a policy on them. A dump then names that "
        "role, and only a superuser restores it without --no-owner: "
        'see "Row security" in docs/reference/policies.md.'
    ]


def _if_needed(oid: int) -> TableLock:
    """The statement takes the lock itself, so a table that has its policy is left in peace."""
    return TableLock(None, [oid], stops_reads=True)
