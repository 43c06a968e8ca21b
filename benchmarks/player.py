"""Playing recorded runs through a real `statewatch serve`. `replay.py` is its command."""

import http.client
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psycopg
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.corpus import Document, Domain
from benchmarks.tables import Tables, write_statement
from statewatch.core import jsontext
from statewatch.core.errors import BadInput
from statewatch.demo.stack import DemoDatabase, DemoSidecar, private_stack
from statewatch.ledger import reading, undos
from statewatch.repair import undoing
from statewatch.runs.opening import RUN_ID

KINDS = ("wrong", "missing", "extra")
FIGURES = ("pass", "fail", "silent", *KINDS)
_TAG = "select pg_logical_emit_message(true, 'statewatch', %s::text)"


@dataclass(frozen=True)
class Options:
    per_run: bool = False  # enforce `expect` on each run as a whole, and check the tables after
    policies: Sequence[Path] = ()  # judge by these instead of each task's `expect`
    workflow: str | None = None  # the domain's name when left out
    params: Mapping[str, Any] = field(default_factory=dict)  # besides each task's own
    capture: str = "gate"  # with `wal`, the owner writes, and tags each transaction
    undo: bool = False  # undo each run, and check that the tables are as they were
    dialogue: bool = False  # give each run its recorded messages
    # Makes a task's intents of its `expect`. Each run is finished with them.
    intents: Callable[[Sequence[Document]], list[Document]] | None = None


@dataclass(frozen=True)
class Replayed:
    recorded: Document  # the run as the corpus has it
    judged: Document  # the run as the API gave it
    mismatches: list[str]

    @property
    def caught(self) -> bool:
        """Whether it failed, or a policy objected to one of its calls or commits."""
        rulings = {decision["decision"] for decision in self.judged["decisions"]}
        return self.judged["verdict"] == "fail" or bool(
            rulings & {"blocked", "would_block", "held"}
        )

    @property
    def unjudged(self) -> bool:
        return any(each["errors"] for each in (self.judged, *self.judged["decisions"]))


@dataclass
class DomainReplay:
    domain: Domain
    database: DemoDatabase
    sidecar: DemoSidecar
    runs: list[Replayed] = field(default_factory=list)
    scraped: Counter[str] = field(default_factory=Counter)  # FIGURES, from /metrics

    def labelled(self) -> Counter[str]:
        """FIGURES, as the labels would have them."""
        figures: Counter[str] = Counter()
        for run in (replayed.recorded for replayed in self.runs):
            figures["pass" if run["label"]["state_ok"] else "fail"] += 1
            clean = run["ending"] == "completed" and not any(
                c["is_error"] for c in run["calls"][-1:]
            )
            if clean and not run["label"]["state_ok"]:
                figures.update(["silent", *run["label"]["kinds"]])
        return figures


class Player:
    """Plays the agent and its tools: calls through the run API, writes over one connection."""

    def __init__(self, replay: DomainReplay, options: Options) -> None:
        self._domain, self._options = replay.domain, options
        self._ids: set[str] = set()
        # httpx would cost more time than the sidecar does.
        self._http = http.client.HTTPConnection(replay.sidecar.url.removeprefix("http://"))
        url = replay.sidecar.gate_url or replay.database.owner_url
        self._writer = psycopg.connect(url, autocommit=True)
        self._admin = psycopg.connect(replay.database.superuser_url, autocommit=True)
        self._repairing = ExitStack()
        if options.undo:
            self._ledger = self._repairing.enter_context(
                reading.connect(replay.database.ledger_url)
            )
            self._owner = self._repairing.enter_context(undoing.connect(replay.database.owner_url))
        self.tables = Tables(self._admin, replay.domain)

    def close(self) -> None:
        self._repairing.close()
        for connection in (self._http, self._writer, self._admin):
            connection.close()

    def play(self, task: Document, run: Document) -> Replayed:
        run_id = self._post("/v1/runs", self._opening(task, run))["id"]
        failures = [error for call in run["calls"] if (error := self._play_call(run_id, call))]
        said = run.get("messages", []) if self._options.dialogue else []
        intents = self._options.intents(task["expect"]) if self._options.intents else None
        ending = {"ending": run["ending"], "messages": said, "intents": intents}
        judged = self._post(f"/v1/runs/{run_id}/finish", ending)
        mismatches = [] if self._options.policies else failures + self._compare(task, run, judged)
        if self._options.undo:
            mismatches += self._undo(judged["id"])
        self.tables.undo(write for call in run["calls"] for write in call["writes"])
        return Replayed(run, judged, mismatches)

    def _undo(self, run_id: str) -> list[str]:
        deadline = time.monotonic() + 30  # its ending reaches the ledger just after the answer
        while not undos.ending_of(self._ledger, run_id)[0] and time.monotonic() < deadline:
            time.sleep(0.005)
            reading.catch_up(self._ledger)
        report = undoing.Undoer(self._ledger, self._owner, run_id).apply("replay", "a test")
        mismatches = [f"its undo met a conflict: {each.message}" for each in report.conflicts]
        return mismatches + [f"its undo left {name} changed" for name in self.tables.differing()]

    def _opening(self, task: Document, run: Document) -> Document:
        options, run_id = self._options, str(run["id"])
        usable = RUN_ID.fullmatch(run_id) and run_id not in self._ids
        self._ids.add(run_id)
        body = {
            "id": run_id if usable else None,
            "workflow": options.workflow or self._domain.name,
            "params": {**(task.get("params") or {}), **options.params},
            "task": task["task"],
            "model": run.get("origin"),
        }
        if not options.policies:
            body |= {"expect": task["expect"], "ignore": task["ignore"]}
        if options.per_run:
            body |= {"mode": "enforce", "commit": "per_run"}
        return body

    def _play_call(self, run_id: str, call: Document) -> str | None:
        """Returns the error that its SQL met, if any."""
        path = f"/v1/runs/{run_id}"
        body = {"tool": call["tool"], "arguments": call.get("arguments")}
        started, error = self._post(f"{path}/calls", body), None
        if started["refusal"]:
            return f"{call['tool']} was refused: {started['refusal']}"
        statements = list(map(write_statement, call["writes"]))
        if statements and self._options.capture == "wal":
            statements.insert(0, (_TAG, [run_id]))
        try:
            with self._writer.transaction() if len(statements) > 1 else nullcontext():
                for statement in statements:
                    self._writer.execute(*statement)
        except psycopg.Error as failure:
            if self._writer.broken:
                raise
            error = f"{call['tool']} failed: {failure}"
        ending = {"is_error": call["is_error"] or bool(error), "error": error}
        self._post(f"{path}/calls/{started['id']}/finish", ending)
        return error

    def _compare(self, task: Document, run: Document, judged: Document) -> list[str]:
        label, mismatches = run["label"], []
        wanted = ("pass" if label["state_ok"] else "fail", sorted(label["kinds"]))
        got = (judged["verdict"], sorted({finding["kind"] for finding in judged["findings"]}))
        if got != wanted:
            notes = [each["message"] for each in judged["errors"] + judged["findings"]]
            mismatches.append(f"judged {got}, labelled {wanted}. {' '.join(notes[:3])}")
        if self._options.per_run:
            commits = label["state_ok"] and run["ending"] in ("completed", "handoff")
            if judged["committed"] != commits and judged["changes"]:
                mismatches.append(f"`committed` is {judged['committed']}")
            state = (task["expect"], task["ignore"]) if commits else ()
            if tables := self.tables.differing(*state):
                mismatches.append(f"left the wrong rows in {', '.join(tables)}")
        return mismatches

    def _post(self, path: str, body: Document) -> Document:
        self._http.request("POST", path, jsontext.dumps(body))
        response = self._http.getresponse()
        answer: Document = jsontext.loads(response.read())
        if response.status >= 400:
            raise BadInput(f"{self._domain.name}: POST {path}: {answer['error']['message']}")
        return answer


@contextmanager
def replay(
    domains: Sequence[Domain],
    options: Options = Options(),
    advance: Callable[[], None] = lambda: None,
) -> Iterator[list[DomainReplay]]:
    """Replay each domain on its own database and sidecar, which live until the block ends."""
    stopping, installing = threading.Event(), threading.Lock()

    def play(number: int, domain: Domain) -> DomainReplay:
        with installing:  # roles belong to the whole cluster
            database = stack.create_database(f"domain_{number}", domain.schema, options.capture)
        policies = [path.resolve() for path in options.policies]
        workflows = [options.workflow] if options.intents else []  # no policy need name it
        sidecar = stack.serve(database, policies=policies, workflows=workflows)
        result = DomainReplay(domain, database, sidecar)
        with closing(Player(result, options)) as player:
            for task in domain.tasks:
                if stopping.is_set():
                    break
                player.tables.start_task(task["setup"])
                for run in task["runs"]:
                    result.runs.append(player.play(task, run))
                    advance()
        result.scraped = _figures(sidecar.scrape())
        return result

    with private_stack(options.capture) as stack:
        with ThreadPoolExecutor(3) as pool:
            jobs = {pool.submit(play, *each): each[1] for each in enumerate(domains)}
            try:
                for job in as_completed(jobs):
                    job.result()
            except (psycopg.Error, OSError, http.client.HTTPException) as error:
                raise BadInput(f"{jobs[job].name}: {error}") from None
            finally:
                stopping.set()
                pool.shutdown(cancel_futures=True)
        yield [job.result() for job in jobs]


def _figures(scraped: str) -> Counter[str]:
    figures: Counter[str] = Counter()
    for family in text_string_to_metric_families(scraped):
        for name, labels, value, *_ in family.samples:
            if name == "statewatch_runs_total":
                figures[labels["verdict"]] += int(value)
            elif name == "statewatch_silent_failures_total":
                figures["silent"] += int(value)
            elif name == "statewatch_silent_effects_total":
                figures[labels["kind"]] += int(value)
    return +figures


def totals(results: Sequence[DomainReplay]) -> dict[str, Counter[str]]:
    """What /metrics showed, added up for each group of domains."""
    groups: dict[str, Counter[str]] = {}
    for result in results:
        groups.setdefault(result.domain.group, Counter()).update(result.scraped)
    return groups


def mismatches(results: Sequence[DomainReplay], options: Options) -> list[str]:
    found = []
    for result in results:
        found += [f"{run.recorded['id']}: {text}" for run in result.runs for text in run.mismatches]
        if not options.policies and result.scraped != (labelled := result.labelled()):
            shown = f"/metrics shows {dict(result.scraped)}, the labels {dict(labelled)}"
            found.append(f"{result.domain.name}: {shown}")
    return found
