"""The processes or replicas of one tool server, and which of them gets a request."""

import asyncio
import itertools
import os
from functools import partial

from statewatch.config.settings import Settings
from statewatch.core.model import Call
from statewatch.mcp.environment import child_command, child_environment, passwords_in
from statewatch.mcp.local import Clients, LocalServer
from statewatch.mcp.messages import ClientMessage, Reply
from statewatch.mcp.peers import ToolServer
from statewatch.mcp.process import Program
from statewatch.mcp.remote import RemoteServer
from statewatch.runs.service import Runs
from statewatch.runs.turns import Seat, Worker

_DOWN_SECONDS = 5  # for which a replica that could not be reached is passed over


class Workers:
    def __init__(self, name: str, runs: Runs, settings: Settings, gate_url: str | None) -> None:
        server, limit = settings.mcp[name], settings.limits.mcp_message_bytes
        self._runs, self._turns = runs, runs.attribution.pools.by_server.get(name)
        self._servers: dict[Worker, ToolServer] = {}
        self._by_prefix: dict[str, Worker] = {}  # replicas, by how their sessions' ids begin
        self._new_sessions = itertools.count()
        clients = Clients()
        for at, worker in enumerate(self._turns.workers if self._turns else [Worker()]):
            if server.url:
                self._servers[worker] = RemoteServer(name, server.url, limit)
            elif server.replicas and self._turns:
                replica = RemoteServer(name, server.replicas[at], limit, f"{at + 1}.")
                replica.on_unreachable = partial(self._turns.avoid, worker, _DOWN_SECONDS)
                self._servers[worker], self._by_prefix[f"{at + 1}"] = replica, worker
            else:
                program = _program(name, runs, settings, gate_url, worker.login)
                in_pool = worker if self._turns else None
                self._servers[worker] = LocalServer(program, settings.limits, clients, in_pool)
        # The one that is started ahead of need. The others start with their first request.
        self.first = next(iter(self._servers.values()))

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers.values()))

    def seat(self, request: ClientMessage) -> Seat | None:
        """Where a request has to wait for its turn, unless that is in the shared queue."""
        return Seat(self._turns, self._owner_of_session(request)) if self._turns else None

    def at(self, seat: Seat | None, call: Call) -> ToolServer:
        """The server of a call that has been admitted."""
        live = self._runs.calls.owner(call)
        if seat and live and seat.worker is None:
            seat.worker = seat.turns.share(live.run.id)
        return self._servers[seat.worker] if seat and seat.worker else self.first

    def any_for(self, request: ClientMessage, of_task: ToolServer | None = None) -> ToolServer:
        """The server of a request that is about no run, but perhaps about a task of one."""
        if self._turns is None:
            return self.first
        if worker := self._owner_of_session(request):
            return self._servers[worker]
        if of_task:
            return of_task
        best = min(worker.fitness(None) for worker in self._servers)
        fit = [worker for worker in self._servers if worker.fitness(None) is best]
        if self._by_prefix and request.method == "initialize":
            return self._servers[fit[next(self._new_sessions) % len(fit)]]
        return self._servers[min(fit, key=lambda worker: bool(worker.calls))]

    async def tell(self, request: ClientMessage) -> Reply:
        """Processes share their clients, so each hears it. An answer is taken by the asker."""
        if self._by_prefix or self._turns is None:
            return await self.any_for(request).tell(request)
        replies = await asyncio.gather(*(one.tell(request) for one in self._servers.values()))
        return replies[0]

    def _owner_of_session(self, request: ClientMessage) -> Worker | None:
        return self._by_prefix.get((request.session or "").partition(".")[0])


def _program(
    name: str, runs: Runs, settings: Settings, gate_url: str | None, login: str | None
) -> Program:
    def loggable(line: str) -> str | None:
        for password in passwords_in(gate_url or "") | passwords_in(line):
            line = line.replace(password, "***")
        return runs.redaction.free_text(line)

    server = settings.mcp[name]
    command = child_command(name, server, gate_url, login)
    environment = child_environment(os.environ, settings, server, gate_url, login)
    return Program(name, command, environment, settings.limits.mcp_message_bytes, loggable)
