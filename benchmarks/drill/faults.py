"""The faults, and the seeded order in which they strike."""

import random
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import psycopg
from psycopg import sql

from benchmarks.drill import outsider, space
from benchmarks.drill.deployment import LEASE_SECONDS, Deployment, Pod
from benchmarks.drill.load import PATIENCE_SECONDS, ROUTES, SUCCESSES, Load, Span
from benchmarks.drill.proxy import Moment, Proxy
from benchmarks.drill.standby import Standby, promote

_OVERLAP = 0.4  # the chance that a pod's next fault does not wait for it to recover
_postgresql = threading.Lock()  # held while it is down, or must be up
_failover = threading.Lock()  # held during one


class Stalled(Exception):
    """Work did not resume by itself."""


@dataclass
class Record:
    """What the faults did."""

    struck: list[tuple[str, float]] = field(default_factory=list)  # with the seconds to recover
    blocked: list[outsider.Blocked] = field(default_factory=list)
    # For each lossy failover: from when the standby was last up to date until the primary was down.
    losses: list[Span] = field(default_factory=list)


def schedule(count: int, seed: int) -> list[str]:
    """Every kind comes once before any comes twice."""
    dice = random.Random(seed)
    rest = [name for name, (share, _) in _KINDS.items() for _ in range(share - 1)]
    order = dice.sample(list(_KINDS), len(_KINDS)) + dice.sample(rest, len(rest))
    deck = list(order)
    while len(order) < count:
        order += dice.sample(deck, len(deck))
    return order[:count]


def strike(
    deployment: Deployment,
    load: Load,
    order: Sequence[str],
    seed: int,
    record: Record,
    on_fault: Callable[[], None],
) -> None:
    """Whichever pod is ready gets the next fault. Raises Stalled."""
    pods, waiting = deployment.pods, deque(order)
    strikers = [_Striker(deployment, pod, load, seed, record) for pod in pods]
    for striker in strikers:
        striker.all = strikers
    with ThreadPoolExecutor(len(pods)) as threads:
        try:
            shares = [threads.submit(striker.strike, waiting, on_fault) for striker in strikers]
            for share in as_completed(shares):
                share.result()
        except BaseException:
            load.stopping.set()
            raise
    since = time.monotonic()
    for striker in strikers:
        striker.await_success(since, SUCCESSES)


class _Striker:
    def __init__(
        self, deployment: Deployment, pod: Pod, load: Load, seed: int, record: Record
    ) -> None:
        self.pod = pod
        self.all: Sequence[_Striker] = ()
        self.at_work = threading.Lock()  # held while it causes a fault
        self._deployment, self._load, self._record = deployment, load, record
        self._random = random.Random(f"{seed} {pod.attribution}")
        self._fault = ""

    def strike(self, waiting: deque[str], on_fault: Callable[[], None]) -> None:
        self.await_success(0, ROUTES)
        while not self._load.stopping.wait(self._random.uniform(0, 0.05)):
            with _failover:  # which must not be kept waiting by one fault after another
                try:
                    self._fault = waiting.popleft()
                except IndexError:
                    return
                self.at_work.acquire()
            began = time.monotonic()
            try:
                _KINDS[self._fault][1](self)
            finally:
                self.at_work.release()
            if self._random.random() > _OVERLAP:
                self.await_success(time.monotonic(), [self._random.choice(ROUTES)])
            self._record.struck.append((self._fault, time.monotonic() - began))
            on_fault()

    def await_success(self, since: float, kinds: Sequence[str]) -> None:
        for kind in kinds:
            self._await(partial(self._load.has_succeeded, self.pod, kind, since), kind)

    def kill_at_commit(self) -> None:
        self.at_next(self.pod.database_proxy, self.pod.sidecar.kill)

    def restart(self) -> None:
        with _postgresql:
            self._deployment.cluster.stop(signal.SIGINT)
            self._bring_back()

    def crash(self) -> None:
        with _postgresql:
            crash = partial(self._deployment.cluster.stop, signal.SIGQUIT)
            self.at_next(self.pod.database_proxy, crash)
            self._bring_back()

    def cut_ledger_write(self) -> None:
        moments: Sequence[Moment] = ("before", "late", "after")
        self.at_next(self.pod.ledger_proxy, self._random.choice(moments))

    def lock_out(self) -> None:
        login = self.pod.ledger_login
        with _postgresql, self._deployment.connect() as admin:
            admin.execute(sql.SQL("alter role {} nologin").format(sql.Identifier(login)))
            admin.execute(
                "select pg_terminate_backend(pid) from pg_stat_activity where usename = %s", [login]
            )
        time.sleep(self._outage_seconds() + self._random.choice([0, 0, 0, LEASE_SECONDS]))
        with _postgresql, self._deployment.connect() as admin:
            admin.execute(sql.SQL("alter role {} login").format(sql.Identifier(login)))

    def freeze(self, *, at_commit: bool = False, briefly: bool = False) -> None:
        sidecar = self.pod.sidecar
        try:
            if at_commit:
                self.at_next(self.pod.database_proxy, sidecar.freeze)
            else:
                self._await_a_lock()
                sidecar.freeze()
            if briefly:
                time.sleep(self._random.uniform(0.05, 0.5))
            else:
                self._write_from_outside()
                time.sleep(self._random.choice([0, 0, 1]))  # for the other to take its runs
        finally:
            sidecar.thaw()

    def silence(self, *, new_ones_too: bool = False) -> None:
        proxies = (self.pod.database_proxy, self.pod.ledger_proxy)
        self._await_a_lock()
        for proxy in proxies:
            proxy.silence(new_ones_too=new_ones_too)
        self._write_from_outside()
        if new_ones_too:  # logins that were begun meanwhile would each wait out their time
            for proxy in proxies:
                proxy.let_new_ones_through()
                proxy.hang_up()

    def fill_ledger(self) -> None:
        with _postgresql, self._deployment.connect() as admin:
            space.fill(admin)
            time.sleep(self._random.choice([0.1, 0.3, 0.8]))
            space.free(admin)

    def fail_over(self, *, lossy: bool) -> None:
        """For a moment the address leads to the standby as such, and then it is promoted."""
        cluster = self._deployment.cluster
        with self._alone(), Standby(cluster) as standby:
            complete_at = time.monotonic()
            standby.catch_up()
            if lossy:
                standby.fall_behind()
                for striker in self.all:
                    striker.await_success(time.monotonic(), ROUTES[1:])
            # At a fast shutdown, PostgreSQL first sends its standbys all that it has.
            cluster.stop(signal.SIGQUIT if lossy else signal.SIGINT)
            if lossy:
                self._record.losses.append(Span(complete_at, time.monotonic()))
            standby.take_the_primarys_place()
            time.sleep(0.4)
            promote(cluster)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """With no other fault under way, whose repair the standby might lack."""
        self.at_work.release()
        with _failover:
            self.at_work.acquire()
            for other in self.all:
                if other is not self:
                    with other.at_work:
                        pass
            for striker in self.all:
                striker.await_success(time.monotonic(), ROUTES[1:])
            yield

    def _await_a_lock(self) -> None:
        deadline = time.monotonic() + 1
        with suppress(psycopg.OperationalError), self._deployment.connect() as admin:
            while time.monotonic() < deadline and not outsider.locked_accounts(admin, self.pod):
                time.sleep(0.02)

    def _write_from_outside(self) -> None:
        blocked = outsider.write_locked_rows(self._deployment, self.pod, self._fault)
        self._record.blocked.extend(blocked)

    def at_next(self, proxy: Proxy, action: Moment | Callable[[], object]) -> None:
        self._await(proxy.at_next(action).is_set, "write")

    def _await(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self._load.stopping.wait(0.02) or time.monotonic() > deadline:
                raise Stalled(f"the {self.pod.attribution} pod stopped working: no `{what}` came")

    def _bring_back(self) -> None:
        time.sleep(self._outage_seconds())
        self._deployment.cluster.start()

    def _outage_seconds(self) -> float:
        return self._random.choices([0, 0.3, LEASE_SECONDS + 0.5], [3, 3, 1])[0]


def _cut(moment: Moment, striker: _Striker) -> None:
    striker.at_next(striker.pod.database_proxy, moment)


# Each with its share of 250 faults. Those that take long have the small shares.
_KINDS: dict[str, tuple[int, Callable[[_Striker], None]]] = {
    "sidecar killed": (2, lambda striker: striker.pod.sidecar.kill()),
    "sidecar killed at a COMMIT": (3, _Striker.kill_at_commit),
    "sidecar frozen briefly": (28, partial(_Striker.freeze, briefly=True)),
    "sidecar frozen for its lease": (5, _Striker.freeze),
    "sidecar frozen at a COMMIT": (5, partial(_Striker.freeze, at_commit=True)),
    "tool server killed": (3, lambda striker: striker.pod.tool_server.kill()),
    "PostgreSQL restarted": (2, _Striker.restart),
    "PostgreSQL crashed at a COMMIT": (2, _Striker.crash),
    "failover that loses nothing": (1, partial(_Striker.fail_over, lossy=False)),
    "failover that loses commits": (1, partial(_Striker.fail_over, lossy=True)),
    "open connections go silent": (6, _Striker.silence),
    "all connections go silent": (3, partial(_Striker.silence, new_ones_too=True)),
    "silence in place of a COMMIT": (6, partial(_cut, "silent")),
    "cut before COMMIT arrives": (50, partial(_cut, "before")),
    "cut while COMMIT is on its way": (26, partial(_cut, "late")),
    "cut before COMMIT's reply": (44, partial(_cut, "after")),
    "cut around a ledger write": (44, _Striker.cut_ledger_write),
    "ledger login taken away": (7, _Striker.lock_out),
    "ledger full": (12, _Striker.fill_ledger),
}
KINDS = len(_KINDS)
