"""statewatch judges what an AI agent did to PostgreSQL before it commits."""

from typing import TYPE_CHECKING, Any

from statewatch.core.errors import StatewatchError

if TYPE_CHECKING:
    from statewatch.client import Client, Refused

__all__ = ["Client", "Refused", "StatewatchError"]


def __getattr__(name: str) -> Any:
    # The command line imports this package too, and should not pay for an HTTP library.
    if name in ("Client", "Refused"):
        from statewatch import client

        return getattr(client, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
