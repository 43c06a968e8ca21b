"""The tool servers with workers of their own, and the logins by which the gate tells those apart.

A worker that is set up wrongly reaches the gate under the plain login. So until it has used its
own, SQL under the plain login may be its.
"""

import structlog

from statewatch.config.settings import Settings
from statewatch.core.errors import BadInput
from statewatch.core.model import Unjudged
from statewatch.runs.live import LiveRun
from statewatch.runs.registry import Registry
from statewatch.runs.turns import Turns, Worker

log = structlog.get_logger()

SHARED = "(shared)"  # the queue of all calls that go to no pool


class Pools:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings, self._registry = settings, registry
        self.others = Worker()
        self.shared = Turns(SHARED, [self.others], registry.knows)
        self.by_server = {
            name: Turns(
                name,
                [Worker(f"{name}.{number + 1}") for number in range(server.pool_size)],
                registry.knows,
                sticky=server.sticky,
            )
            for name, server in settings.mcp.items()
            if server.pool_size
        }
        self.queues = [self.shared, *self.by_server.values()]
        # Those whose login the gate has yet to see, each with whether the log has said so.
        self._unseen = {w: False for turns in self.by_server.values() for w in turns.workers}

    def log_in(self, user: str) -> Worker | None:
        """The worker that connects to the gate under this name. Raises BadInput."""
        name, _, number = user.rpartition(".")
        if (turns := self.by_server.get(name)) is None or not number.isdecimal():
            return None
        worker = next((worker for worker in turns.workers if worker.login == user), None)
        if worker is None:
            first, last = turns.workers[0].login, turns.workers[-1].login
            raise BadInput(f"the workers of the tool server {name} log in as {first} to {last}")
        # The processes of one command are set up alike, and replicas each by itself.
        for seen in turns.workers if self._settings.mcp[name].command else [worker]:
            if seen in self._unseen:
                self._clear(seen)
        return worker

    def suspects(self) -> dict[Worker, set[LiveRun]]:
        """The runs whose SQL may come under the plain login, though they are at a pool."""
        return {
            worker: {live for live in [worker.current, *worker.stragglers.values()] if live}
            for worker in self._unseen
            if worker.author
        }

    def doubt(self, worker: Worker, live: LiveRun) -> None:
        """The run cannot pass, unless the worker logs in before it ends."""
        error = _unseen(worker)
        if error not in live.errors:
            live.errors.append(error)
        if not self._unseen[worker]:
            self._unseen[worker] = True
            log.warning("a write may be that of a worker without its login", login=worker.login)

    def _clear(self, worker: Worker) -> None:
        del self._unseen[worker]
        mistaken = _unseen(worker)
        for live in self._registry.all():
            if mistaken in live.errors:
                live.errors.remove(mistaken)


def _unseen(worker: Worker) -> Unjudged:
    return Unjudged(
        "a write that was not counted may have been its own, since its worker has never "
        f"connected to the gate as the user {worker.login}"
    )
