"""The errors that a program can catch when it uses the client."""

from statewatch.core.errors import (
    BadInput,
    Conflict,
    LimitExceeded,
    NotFound,
    StatewatchError,
    Unavailable,
)

__all__ = ["BadInput", "Conflict", "LimitExceeded", "NotFound", "StatewatchError", "Unavailable"]
