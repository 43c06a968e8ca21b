"""What a caller sends beside its `traceparent`, for the spans alone.

No decision depends on it and the ledger does not keep it, so it does not travel through `runs/`.
A door sets `caller` in the task that serves a request, and the trace listener reads it there.
"""

import re
from contextvars import ContextVar
from typing import NamedTuple

_TRACESTATE = re.compile(r"[\t -~]{1,8192}")  # what may stand in a header; the SDK reads the rest


class Caller(NamedTuple):
    traceparent: str | None = None
    tracestate: object = None  # as it was sent
    jsonrpc_id: str | None = None

    def tracestate_in(self, traceparent: str | None) -> str | None:
        """Its `tracestate`, which has no meaning outside its own trace."""
        if not (traceparent and self.traceparent) or traceparent[3:35] != self.traceparent[3:35]:
            return None
        state = self.tracestate
        return state.strip() if isinstance(state, str) and _TRACESTATE.fullmatch(state) else None


_NOBODY = Caller()
caller: ContextVar[Caller] = ContextVar("caller", default=_NOBODY)


def is_sampled(traceparent: str | None) -> bool:
    """Whether the trace is being recorded, so that a link to it leads somewhere."""
    return traceparent is not None and bool(int(traceparent[-2:], 16) & 1)
