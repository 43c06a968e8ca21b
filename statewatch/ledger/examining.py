"""What `statewatch doctor` finds out about a ledger that it can reach. It changes nothing."""

import psycopg

from statewatch.database.checks import limit_problems
from statewatch.database.connections import Connection
from statewatch.database.lines import brief_connection
from statewatch.database.powers import SetupProblem
from statewatch.ledger.sealer import UNSEALED_SECONDS

_CONNECTIONS = 2  # that a sidecar has to the ledger
# Some pages long, and random, since a full ledger may still have a corner for a short entry.
_TRIAL = """
    set transaction isolation level read committed, read write;
    set local statement_timeout = '5s'; set local idle_in_transaction_session_timeout = '5s';
    insert into statewatch.inbox (evidence)
    select convert_to(string_agg(gen_random_uuid()::text, ''), 'UTF8')
    from generate_series(1, 2000);
    select statewatch.seal(true, true)
"""
_STRANDED_RUNS = """
    select count(*) from statewatch.open_runs as run
    join statewatch.sidecars on sidecars.id = run.sidecar
    where not ended and expires_at < now()
"""


async def examine(url: str, lease_seconds: float) -> list[SetupProblem]:
    """Raises Unavailable."""
    async with brief_connection(url, "the ledger") as connection:
        problems = await limit_problems(connection, _CONNECTIONS)
        [(waited,)] = await (await connection.execute(UNSEALED_SECONDS)).fetchall()
        [(stranded,)] = await (await connection.execute(_STRANDED_RUNS)).fetchall()
        if failure := await _try_sealing(connection):
            problems.append(failure)
    if waited > lease_seconds:
        cause = f"An entry has been waiting for {waited:,.0f} s to be sealed."
        problems.append(
            SetupProblem(cause, "A running sidecar seals it, if nothing is in its way.")
        )
    if stranded:
        cause = f"The lease on {stranded:,} open runs has run out: their sidecar is dead or frozen."
        problems.append(SetupProblem(cause, "Any sidecar that is started ends them."))
    return problems


async def _try_sealing(connection: Connection) -> SetupProblem | None:
    """Writes an entry and seals it, in a transaction that is rolled back."""
    try:
        async with connection.transaction(force_rollback=True):
            await connection.execute(_TRIAL)
    except psycopg.Error as error:
        cause = error.diag.message_primary or "the connection was lost"
        fix = error.diag.message_hint or "Until that is put right, nothing reaches the chain."
        if isinstance(error, psycopg.errors.DiskFull):
            fix = "Add space, or run: statewatch audit prune --older-than AGE"
        elif isinstance(error, psycopg.errors.QueryCanceled):
            fix = "Look for a session that has locked statewatch.chain."
        return SetupProblem(f"Entries cannot be written or sealed: {cause}.", fix)
    return None
