"""What PostgreSQL's errors mean for an undo."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import psycopg
from psycopg import errors

from statewatch.core import jsontext, sqlstates
from statewatch.core.errors import BadInput, Unavailable
from statewatch.repair import script
from statewatch.repair.plan import UndoConflict


class UndoStopped(Exception):
    """The transaction met conflicts, and was rolled back."""

    def __init__(self, *conflicts: UndoConflict) -> None:
        self.conflicts = conflicts


@contextmanager
def explained(*, stops: bool = False) -> Iterator[None]:
    """With `stops`, what the application's constraints and triggers object is a conflict."""
    try:
        yield
    except psycopg.Error as error:
        code, cause = error.sqlstate or sqlstates.CONNECTION_FAILURE, cause_of(error)
        if code == script.CONFLICTS:
            lines = (error.diag.message_detail or "").split("\n")
            raise UndoStopped(*(UndoConflict(**jsontext.loads(line)) for line in lines)) from None
        if code == script.UNFIT:
            raise BadInput(cause) from None
        if code in (sqlstates.INSUFFICIENT_PRIVILEGE, sqlstates.READ_ONLY_TRANSACTION):
            raise BadInput(
                f"Nothing was changed: {cause}. Give --database the primary, and a role that may "
                "read and write these tables, may create temporary ones, and that row security "
                "does not bind. --no-triggers needs their owner."
            ) from None
        if stops and not isinstance(error, psycopg.OperationalError):
            # PostgreSQL's detail is left out: it may quote a redacted value.
            is_needed = isinstance(error, errors.ForeignKeyViolation) and "update or del" in cause
            message = (
                f"{'A row depends on it now' if is_needed else 'PostgreSQL refuses'}: {cause}."
            )
            kind: Literal["dependent", "refused"] = "dependent" if is_needed else "refused"
            schema, table = error.diag.schema_name, error.diag.table_name
            name = table and (table if schema == "public" else f"{schema}.{table}")
            raise UndoStopped(UndoConflict(kind, message, name)) from None
        raise Unavailable(f"Nothing was changed: {cause}. Try again.") from None


def cause_of(error: psycopg.Error) -> str:
    return error.diag.message_primary or "the connection was lost"
