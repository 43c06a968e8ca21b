"""Wiring the rooms together, and the life of the process."""

import asyncio
import gc
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from urllib.parse import quote

import structlog

from statewatch.api.server import HttpDoor
from statewatch.config.settings import Address, Settings
from statewatch.core.errors import BadInput, Unavailable
from statewatch.core.pacing import prepare_for_threads
from statewatch.core.redaction import Redaction
from statewatch.database import checks
from statewatch.gate.held import HeldBackend
from statewatch.gate.server import Gate
from statewatch.gate.services import Services
from statewatch.health import Health
from statewatch.ledger.store import LedgerStore
from statewatch.listening.server import tls_context
from statewatch.mcp.probes import virtual_tables
from statewatch.mcp.relay import Relay
from statewatch.policy import PolicySet, PolicyWatcher
from statewatch.policy.checking import vet
from statewatch.review.reviewer import Reviewer, review_warning
from statewatch.runs import guests, upkeep
from statewatch.runs.context import Context
from statewatch.runs.feeds import refuse_what_needs_the_gate
from statewatch.runs.ports import Listener
from statewatch.runs.service import Runs
from statewatch.telemetry.endpoint import MetricsEndpoint
from statewatch.telemetry.health import HealthMetrics
from statewatch.telemetry.logs import LogListener
from statewatch.telemetry.metrics import Metrics
from statewatch.telemetry.queues import QueueMetrics
from statewatch.telemetry.traces import trace_listener
from statewatch.wal.database import WatchedDatabase, database_of
from statewatch.wal.feed import WalFeed

log = structlog.get_logger()


class Sidecar:
    def __init__(self, settings: Settings) -> None:
        """Checks all that needs no connection, so that a mistake shows before anything starts."""
        self._settings = settings
        _check_exposure(settings)
        self._http_tls = tls_context(settings.http_tls_cert, settings.http_tls_key)
        self._redaction = redaction_of(settings)
        self._watcher = PolicyWatcher(settings.policies, settings.limits.policy_bytes)
        policies = self._watcher.poll() or PolicySet()
        self._stale = False
        self._store = LedgerStore(settings, self._redaction)
        self._database = database_of(settings, virtual_tables(settings))
        self._context = Context(
            settings, self._store, self._database, self._redaction, (), policies
        )
        self._runs = Runs(self._context)
        self._services = Services(self._runs, self._database, self._store.gate_secret)
        self._feed: WalFeed | None = None
        if isinstance(self._database, WatchedDatabase):
            self._feed = WalFeed(self._runs, self._database, self._store.inferences)
            self._context.feed = self._feed
            refuse_what_needs_the_gate(policies)
        if settings.has_gate:
            self._context.new_hold = lambda: HeldBackend(self._services)
            self._context.sharing = self._store.shared
        self._reviewer = Reviewer(
            settings.review, self._store, lambda: self._database.catalog.tables
        )
        self._store.on_lease_lost = self._runs.conclusions.forget_all
        self._services.watchman.on_doubt = self._reconnect
        gate = self._services if settings.has_gate else None
        self._health = Health(self._database, self._store, gate, self._feed)

    async def run(self, main: Callable[[Relay], Awaitable[int]] | None = None) -> int:
        """Serve until SIGTERM or SIGINT, or until `main` returns; then drain."""
        prepare_for_threads()
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with AsyncExitStack() as stack:
            relay = await self._start(stack)
            waits = [asyncio.ensure_future(main(relay))] if main else []
            stopping = asyncio.ensure_future(stop.wait())
            await asyncio.wait([*waits, stopping], return_when=asyncio.FIRST_COMPLETED)
            self._health.phase = "shutting down"
            log.info("draining", calls=self._runs.active_calls())
            for wait in [*waits, stopping]:
                wait.cancel()
            await asyncio.wait([*waits, stopping])
            await upkeep.drain(self._runs)
            return waits[0].result() if waits and not waits[0].cancelled() else 0

    async def _start(self, stack: AsyncExitStack) -> Relay:
        """Whatever is put on the stack later is closed earlier."""
        settings, runs = self._settings, self._runs
        names = ["pg_listen"] * settings.has_gate + ["http_listen", "metrics_listen"]
        sockets = {
            name: stack.enter_context(_bind(name, getattr(settings, name))) for name in names
        }
        bound = {name: Address(*sock.getsockname()[:2]) for name, sock in sockets.items()}

        stack.push_async_callback(self._database.close)
        if settings.database:
            await self._check_database()
        await self._vet(self._context.policies)
        await self._store.start()
        self._database.unhiding.secret = self._store.gate_secret
        stack.push_async_callback(self._store.close)
        await self._start_telemetry(stack, sockets["metrics_listen"])
        self._announce(self._context.policies)
        self._store.note_mode(settings.mode)
        stack.push_async_callback(self._reviewer.close)
        await self._reviewer.start()
        if warning := review_warning(settings):
            log.warning(warning)

        if self._feed:
            stack.push_async_callback(self._feed.close)
            await self._feed.start()
            self._every(stack, 2, self._database.poll)
        gate_url = None
        if settings.has_gate:
            watchman = self._services.watchman
            stack.push_async_callback(watchman.close)
            await watchman.start()
            self._every(stack, watchman.beat_seconds, watchman.beat)
            gate = Gate(self._services, sockets["pg_listen"])
            await gate.start()
            stack.push_async_callback(gate.close)
            self._every(stack, 0.25, gate.watch_waits)
            self._every(stack, 20, self._store.shared.tidy)
            answer_guests = partial(guests.answer, self._context, runs.registry.all)
            await answer_guests()
            self._every(stack, 0.5, answer_guests)
            self._every(stack, 2, self._database.poll)
            gate_url = await self._gate_url(bound["pg_listen"])
        relay = Relay(runs, settings, gate_url)
        door = HttpDoor(
            runs, self._reviewer, settings, relay, sockets["http_listen"], self._http_tls
        )
        await door.start()
        stack.push_async_callback(door.close)
        stack.push_async_callback(relay.close)
        await relay.start()
        self._every(stack, 0.5, lambda: upkeep.end_quiet_runs(runs))
        self._every(stack, 1, lambda: upkeep.end_orphans(runs))
        self._every(stack, 2, self._store.measure_backlog)
        self._every(stack, 1, self._reload_policies)
        self._health.phase = None
        # Keeps the collector from walking the modules, and a large commit's rows, again and again.
        gc.freeze()
        gc.set_threshold(20_000, 20, 5)
        log.info("ready", **{name: str(address) for name, address in bound.items()})
        return relay

    async def _check_database(self) -> None:
        gated = self._database.own if self._settings.has_gate else None
        problems = await checks.database_problems(gated) if gated else []
        ledger = self._settings.ledger.get_secret_value()
        problems = problems or await checks.ledger_problems(ledger, gated, is_apart=not gated)
        if problems:
            raise BadInput("\n".join(map(str, problems)))
        await self._database.load(always=True)
        if unwatched := self._database.unwatched:
            log.warning("tables have no capture; run statewatch init", tables=unwatched[:20])

    async def _start_telemetry(self, stack: AsyncExitStack, sock: socket.socket) -> None:
        feed = self._feed
        metrics = Metrics(
            self._settings,
            {
                **({"statewatch_wal_lag_seconds": lambda: feed.lag_seconds} if feed else {}),
                "statewatch_open_runs": lambda: len(self._runs.registry),
                "statewatch_held_transactions": lambda: self._runs.registry.held_count,
                "statewatch_pending_approvals": lambda: self._store.pending_approvals,
                "statewatch_unwatched_tables": lambda: len(self._database.unwatched),
                "statewatch_policies_stale": lambda: self._stale,
            },
        )
        metrics.add(HealthMetrics(self._settings.agent, self._health))
        metrics.add(QueueMetrics(self._settings.agent, self._runs.attribution.pools.queues))
        self._reviewer.on_review = metrics.reviewed
        listeners: list[Listener] = [metrics, LogListener(), self._runs.traces]
        if traces := trace_listener(self._settings, self._redaction):
            listeners.insert(0, traces)  # so that the others see the trace id
            stack.callback(traces.close)
        self._context.listeners = listeners
        endpoint = MetricsEndpoint(
            metrics, self._health.complaint, sock, self._settings.limits.login_seconds
        )
        await endpoint.start()
        stack.push_async_callback(endpoint.close)

    def _reconnect(self) -> None:
        self._database.cut()
        self._store.cut()

    async def _gate_url(self, address: Address) -> str:
        options = await self._database.own.options()
        login = quote(options["user"], safe="")
        if password := self._settings.pg_password:
            login += ":" + quote(password.get_secret_value(), safe="")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
        database = quote(options["dbname"], safe="")
        return f"postgresql://{login}@{Address(host, address.port)}/{database}"

    async def _reload_policies(self) -> None:
        try:
            policies = await asyncio.to_thread(self._watcher.poll)
            if policies is not None:
                await self._vet(policies)
        except BadInput as error:
            self._stale = True
            log.error("policies were not reloaded; the last good set stays", error=str(error))
            return
        if policies is not None:
            self._stale = False
            if policies.digest != self._context.policies.digest:
                self._announce(policies)

    async def _vet(self, policies: PolicySet) -> None:
        """Raises BadInput. An outage is no reason to keep a new policy out."""
        if self._feed:
            refuse_what_needs_the_gate(policies)
        with suppress(Unavailable):
            for mistake in await vet(policies, self._database.catalog, self._database.reader):
                log.warning("a policy does not fit the database", mistake=mistake)

    def _announce(self, policies: PolicySet) -> None:
        self._store.note_policies(policies)
        self._context.policies = policies
        for listener in self._context.listeners:
            listener.policies_loaded(policies)

    def _every(
        self, stack: AsyncExitStack, seconds: float, job: Callable[[], Awaitable[None]]
    ) -> None:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(seconds)
                try:
                    await job()
                except Exception:
                    log.exception("a background job failed, and will run again")

        stack.callback(asyncio.create_task(repeat()).cancel)


def redaction_of(settings: Settings) -> Redaction:
    redact = settings.redact
    key = redact.key.get_secret_value().encode() if redact.key else b""
    redaction = Redaction(
        key or secrets.token_bytes(32),  # enough to show that a secret changed, and then forgotten
        *(redact.columns, redact.arguments, redact.params),
        keep_columns=redact.keep_columns,
        masks=redact.dialogue == "masked",
    )
    if redaction and not key:
        raise BadInput(
            "`redact` names values but has no key. Set STATEWATCH_REDACT_KEY to a long random "
            "text, the same on every sidecar."
        )
    return redaction


def _check_exposure(settings: Settings) -> None:
    doors = [("http_listen", "http_token")] + [("pg_listen", "pg_password")] * settings.has_gate
    for door, secret in doors:
        if not getattr(settings, door).is_loopback and not getattr(settings, secret):
            raise BadInput(
                f"{_flag(door)} {getattr(settings, door)} is open to other machines. "
                f"Set STATEWATCH_{secret.upper()}, or listen on 127.0.0.1."
            )


def _bind(name: str, address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=512)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise BadInput(
            f"Cannot listen on {address}: {cause}. Choose another address with {_flag(name)}."
        ) from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
