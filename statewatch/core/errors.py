"""Errors whose message is meant for the user: each names the cause and, where known, the fix."""


class StatewatchError(Exception):
    """Base of every error that is shown as one message instead of a traceback."""

    code = "error"  # the `error.code` of the run API
    status = 500  # the HTTP status of the run API


class BadInput(StatewatchError):
    """A file, flag or request that the user has to correct."""

    code = "bad_request"
    status = 400


class NotFound(StatewatchError):
    code = "not_found"
    status = 404


class Conflict(StatewatchError):
    """The thing exists already, has ended, or belongs to another sidecar."""

    code = "conflict"
    status = 409


class LimitExceeded(StatewatchError):
    """A configured limit was reached. The message names its key."""

    code = "limit_exceeded"
    status = 429


class Unavailable(StatewatchError):
    """The database or the ledger cannot be reached; trying again may help."""

    code = "unavailable"
    status = 503


class QueryFailed(Exception):
    """PostgreSQL refused one of statewatch's own queries.

    The message can quote row values, so it is never passed to the gated client.
    """

    def __init__(self, sqlstate: str, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate
        self.index = index  # which query of the batch failed
        self.routine: str | None = None  # the function of PostgreSQL that raised it
