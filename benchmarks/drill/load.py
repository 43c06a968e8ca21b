"""Agents that work through the faults, and write down what they tried and were told."""

import itertools
import math
import random
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import httpx
import psycopg

from benchmarks.drill import bank
from benchmarks.drill.deployment import LEASE_SECONDS, Pod

AGENTS_PER_POD = 4
PATIENCE_SECONDS = 90
_PAUSE_SECONDS, _PAUSE_AFTER_FAILURE_SECONDS = 0.05, 0.15
_MOST_JOBS = 20_000  # of one agent
_MCP_HEADERS = {"accept": "application/json, text/event-stream"}

Told = Literal["saved", "refused", "unknown"]
Route = Literal["mcp", "sql"]
# The kinds of success: a write that is saved by a route, and a run of a workflow that passes.
ROUTES: Sequence[Route] = ("mcp", "sql")
SUCCESSES = (*ROUTES, bank.PER_TRANSACTION, bank.PER_RUN)


class Span(NamedTuple):
    """From one `time.monotonic` to another."""

    start: float
    end: float

    def overlaps(self, other: "Span") -> bool:
        return self.start <= other.end and other.start <= self.end


NEVER = Span(math.inf, math.inf)


@dataclass
class Write:
    payment: dict[str, Any]
    forbidden: bool
    told: Told = "unknown"
    span: Span = NEVER


@dataclass
class Job:
    id: str
    workflow: str | None  # None: its writes name no run
    route: Route
    writes: list[Write]
    ending: str | None  # None: the agent walks away
    dawdles: bool  # before its last write, for long enough that its run may be taken over
    opened: bool = False
    answer: dict[str, Any] | None = None  # to `finish`
    hung: bool = False
    opening: Span = NEVER
    finishing: Span = NEVER


@dataclass
class Load:
    jobs: list[Job] = field(default_factory=list)
    # By pod and kind of success: when the latest one began.
    latest_success: dict[tuple[str, str], float] = field(default_factory=dict)
    stopping: threading.Event = field(default_factory=threading.Event)

    def has_succeeded(self, pod: Pod, kind: str, since: float) -> bool:
        return self.latest_success.get((pod.attribution, kind), 0) > since


@contextmanager
def running_load(pods: Sequence[Pod], seed: int) -> Iterator[Load]:
    load = Load()
    agents = [
        _Agent(f"{pod.attribution}-{number}", pod, load, seed)
        for pod in pods
        for number in range(AGENTS_PER_POD)
    ]
    with ThreadPoolExecutor(len(agents)) as threads:
        working = [threads.submit(agent.work) for agent in agents]
        try:
            yield load
        finally:
            load.stopping.set()
        for work in working:
            work.result()


class _Agent:
    """It goes on with its job after a failure, as agents do."""

    def __init__(self, name: str, pod: Pod, load: Load, seed: int) -> None:
        self._name, self._pod, self._load = name, pod, load
        self._random = random.Random(f"{seed} {name}")
        self._http = httpx.Client(base_url=pod.url, timeout=PATIENCE_SECONDS, trust_env=False)
        self._request_ids = itertools.count(1)

    def work(self) -> None:
        with self._http:
            for number in range(_MOST_JOBS):
                job, began = self._plan(f"{self._name}-{number}"), time.monotonic()
                self._load.jobs.append(job)
                self._carry_out(job)
                if job.workflow and job.answer and job.answer["verdict"] == "pass":
                    self._load.latest_success[self._pod.attribution, job.workflow] = began
                failed = job.workflow and not job.opened
                if self._load.stopping.wait(_PAUSE_AFTER_FAILURE_SECONDS if failed else 0):
                    return

    def _plan(self, job_id: str) -> Job:
        dice = self._random
        [workflow] = dice.choices([bank.PER_TRANSACTION, bank.PER_RUN, None], [5, 4, 1])
        route = dice.choice(ROUTES)
        if workflow is None and self._pod.attribution == "serial":
            route = "mcp"  # bare SQL would belong to whichever run has the turn
        breaches = [{"amount": bank.LARGEST_AMOUNT + 1}]
        if workflow:
            breaches += [{"account": bank.FROZEN_ACCOUNT}]
        if workflow and dice.random() < 0.5:
            breaches += [{"stray": True}]
        writes = []
        for number in range(dice.randint(1, 4)):
            payment = {
                "receipt": f"{job_id}/{number}",
                "job": workflow and job_id,
                "account": dice.choice(bank.accounts_of(self._pod.attribution)),
                "amount": dice.randint(1, bank.LARGEST_AMOUNT),
                "voucher": dice.randint(1, bank.VOUCHERS),
                "closing": False,
                "stray": False,
            }
            forbidden = dice.random() < 0.2
            writes.append(
                Write(payment | dice.choice(breaches) if forbidden else payment, forbidden)
            )
        writes[-1].payment["closing"] = dice.random() < 0.9
        [ending] = dice.choices(["completed", "error", None], [92, 6, 2])
        return Job(job_id, workflow, route, writes, ending, dice.random() < 0.02)

    def _carry_out(self, job: Job) -> None:
        if job.workflow:
            request = {"id": job.id, "workflow": job.workflow, "params": {"job": job.id}}
            began = time.monotonic()
            job.opened = self._post(job, "/v1/runs", request) is not None
            job.opening = Span(began, time.monotonic())
            if not job.opened:
                job.writes.clear()
                return
        for write in job.writes:
            if job.dawdles and write is job.writes[-1]:
                self._load.stopping.wait(2 * LEASE_SECONDS)
            began = time.monotonic()
            write.told = (self._call if job.route == "mcp" else self._execute)(job, write)
            write.span = Span(began, time.monotonic())
            if write.told == "saved":
                self._load.latest_success[self._pod.attribution, job.route] = began
            unsure = write.told == "unknown"
            self._load.stopping.wait(_PAUSE_AFTER_FAILURE_SECONDS if unsure else _PAUSE_SECONDS)
        if job.workflow and job.ending:
            began = time.monotonic()
            job.answer = self._post(job, f"/v1/runs/{job.id}/finish", {"ending": job.ending})
            job.finishing = Span(began, time.monotonic())

    def _call(self, job: Job, write: Write) -> Told:
        params: dict[str, Any] = {"name": "pay", "arguments": {"payment": write.payment}}
        if job.workflow:
            params["_meta"] = {"statewatch/run": job.id, "statewatch/workflow": job.workflow}
        request = {"jsonrpc": "2.0", "id": next(self._request_ids), "method": "tools/call"}
        answer = self._post(job, "/mcp/bank", request | {"params": params})
        text = answer["result"]["content"][0]["text"] if answer and "result" in answer else ""
        return "saved" if text == "paid" else "refused" if "not saved" in text else "unknown"

    def _execute(self, job: Job, write: Write) -> Told:
        # With the workflow, a run whose opening a failover has lost still gets its policies.
        named = f"-c statewatch.run={job.id} -c statewatch.workflow={job.workflow}"
        options = named if job.workflow else ""
        try:
            with psycopg.connect(
                self._pod.gate_url, options=options, autocommit=write.payment["voucher"] % 2 == 0
            ) as connection:
                connection.execute(bank.PAY, write.payment)
        except psycopg.errors.CheckViolation:
            return "refused"
        except psycopg.Error:
            return "unknown"
        return "saved"

    def _post(self, job: Job, path: str, body: dict[str, Any]) -> dict[str, Any] | None:
        with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
            try:
                response = self._http.post(path, json=body, headers=_MCP_HEADERS)
            except httpx.TimeoutException:
                job.hung = True
            else:
                return response.json() if response.is_success else None
        return None
