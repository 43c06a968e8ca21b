"""Warnings: reasons to think that a run changed something which nobody saw."""

from statewatch.core.model import Call, RunWarning
from statewatch.runs.live import LiveRun
from statewatch.runs.registry import Registry

_MOST_WARNINGS = 50  # of one run; the agent chooses the names of the tools


def warn(live: LiveRun, warning: RunWarning) -> None:
    warnings = live.run.warnings
    if not live.run.ended_at and warning not in warnings and len(warnings) < _MOST_WARNINGS:
        warnings.append(warning)


class GateUse:
    """Which tool servers have been seen to send their SQL through the gate."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._seen: set[str] = set()
        # Those with a call that may have written, and during which no SQL arrived at all.
        self._suspected: set[str] = set()
        # The running calls of servers that have not been seen, each with its server.
        self.watched: dict[Call, str] = {}
        # Those among them during which SQL arrived that may have been somebody else's.
        self._unclear: set[Call] = set()

    def watch(self, call: Call, server: str) -> None:
        if server not in self._seen:
            self.watched[call] = server

    def saw_sql(self, live: LiveRun | None) -> None:
        """A statement has arrived at the gate, for this run or for none."""
        if live is None:
            self._unclear.update(self.watched)
            return
        servers = {self.watched.get(call) for call in live.in_flight}
        if len(servers) == 1 and (server := servers.pop()):
            self._clear(server)
        else:
            self._unclear.update(
                call
                for call in live.in_flight
                if call in self.watched and self.watched[call] not in self._suspected
            )

    def conclude(self, live: LiveRun | None, call: Call, *, may_have_written: bool) -> None:
        """Stop watching the call. `live` is None if it is done already."""
        server, unclear = self.watched.pop(call, None), call in self._unclear
        self._unclear.discard(call)
        if live and server and live.guest_commits:  # its SQL goes to another sidecar's gate
            self._clear(server)
        elif live and server and may_have_written and not unclear:
            self._suspected.add(server)
            warn(live, _gate_unused(server))

    def _clear(self, server: str) -> None:
        """Its earlier calls merely had no SQL to send."""
        self._seen.add(server)
        self.watched = {call: name for call, name in self.watched.items() if name != server}
        mistaken = _gate_unused(server)
        for live in self._registry.all():
            if live.is_open and mistaken in live.run.warnings:
                live.run.warnings.remove(mistaken)


def _gate_unused(server: str) -> RunWarning:
    message = (
        f"No SQL of the tool server {server} has reached the gate, so what it writes is not "
        "judged. Point it at the gate, or set `uses_database: false` if it has no database."
    )
    return RunWarning("gate_unused", message, server)
