"""Running an agent k times on each task, every attempt a rehearsal."""

import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

from statewatch.client import Client, Ending, Run
from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.errors import BadInput, StatewatchError
from statewatch.reliability.attempts import UNFINISHED, Attempt, JudgedRun
from statewatch.reliability.columns import FIELDS
from statewatch.reliability.command import run_command
from statewatch.reliability.summary import counted
from statewatch.reliability.tasks import Task

_SECONDS_FOR_CALLS = 10  # that the command left in flight

_TROUBLES = {
    "crashed": "the command failed",
    "timed out": "the command reached its time limit",
    "failed late": "the command ended its run and then failed. That fails here, but the ledger "
    "holds the ending that the command gave",
    "unused": "no call or commit named the run, so either the agent did nothing or it does not "
    "pass STATEWATCH_RUN on",
}


class TrialDisplay(Protocol):
    """Tells whoever waits for a trial how it goes."""

    def attempted(self, failed: int) -> None:
        """One more attempt is finished, and `failed` of them all have failed."""

    def warn(self, line: str) -> None: ...


@dataclass
class Trial:
    display: TrialDisplay
    client: Client
    command: Sequence[str]
    seconds: float  # for one attempt
    outside_tools: Sequence[str]
    token: str | None = None
    logs: Path | None = None  # a folder for the command's output
    results: Path | None = None  # JSON Lines, added to as attempts finish

    attempts: list[Attempt] = field(default_factory=list, init=False)
    interrupted: bool = field(default=False, init=False)
    _troubles: Counter[str] = field(default_factory=Counter, init=False)

    def run(self, tasks: Sequence[Task], k: int) -> None:
        """Whatever stops it, `attempts` holds the finished ones."""
        if not shutil.which(self.command[0]):
            raise BadInput(f"Cannot run {self.command[0]}: no such program, or not executable.")
        with ExitStack() as stack:
            results = stack.enter_context(_writing(self.results, "ab")) if self.results else None
            stack.enter_context(self._catching_signals())
            # Round by round, so that a trial cut short has tried every task about as often.
            for number, task in ((n, task) for n in range(1, k + 1) for task in tasks):
                if self.interrupted or not (attempt := self._attempt(task, number)):
                    return
                self.attempts.append(attempt)
                if results and attempt.run:
                    line = {name: getattr(attempt, name) for name in FIELDS}
                    line |= {"run": attempt.run.id, "attempt": number}
                    results.write(jsontext.dumps(line) + b"\n")
                self.display.attempted(failed=sum(not each.passed for each in self.attempts))

    def notes(self) -> list[str]:
        return [
            f"In {counted(count, 'attempt')} {_TROUBLES[trouble]}."
            for trouble, count in self._troubles.items()
        ]

    def _attempt(self, task: Task, number: int) -> Attempt | None:
        with ExitStack() as stack:
            block = self.client.run(**task.opening, rehearse=True, outside_tools=self.outside_tools)
            try:
                run = stack.enter_context(block)
            except BadInput as error:
                raise BadInput(f"{task.place}: {error}") from None
            if not run.result["policies"]:
                raise BadInput(
                    f"{task.place}: no policy applies to workflow {task.opening['workflow']!r}, so "
                    "nothing could be judged. Load one, or give the task an `expect`."
                )
            if self.logs:
                output = stack.enter_context(_writing(self.logs / f"{run.id}.log", "w+b"))
            else:
                output = stack.enter_context(tempfile.TemporaryFile())
            variables = self._variables(task, number, run)
            status = run_command(
                self.command, variables, output, self.seconds, lambda: self.interrupted
            )
            ending: Ending = "truncated" if status is None else "error" if status else "completed"
            _await_calls(run)
            judged = run.finish(ending)
            if status is None and self.interrupted:
                return None
            if status != 0 and judged["ending"] not in UNFINISHED:
                self._warn("failed late", task, output)
            elif status != 0:
                self._warn("crashed" if status else "timed out", task, output)
            elif not (judged["calls"] or judged["decisions"] or judged["changes"]):
                self._warn("unused", task, output)
        return _as_attempt(task, judged, finished=status == 0)

    def _variables(self, task: Task, number: int, run: Run) -> dict[str, str]:
        # The agent is not shown the answer that it is judged by.
        shown = {key: value for key, value in task.entry.items() if key != "expect"}
        ca_file = self.client.ca_file
        return {
            "STATEWATCH_RUN": run.id,
            "STATEWATCH_TASK": task.name,
            "STATEWATCH_ATTEMPT": str(number),
            "STATEWATCH_URL": self.client.url,
            "STATEWATCH_WORKFLOW": task.opening["workflow"],
            "STATEWATCH_PARAMS": jsontext.dumps(task.opening.get("params", {})).decode(),
            "STATEWATCH_TASK_JSON": jsontext.dumps(shown).decode(),
            **({"STATEWATCH_HTTP_TOKEN": self.token} if self.token else {}),
            **({"STATEWATCH_CA_FILE": str(Path(ca_file).absolute())} if ca_file else {}),
        }

    def _warn(self, trouble: str, task: Task, output: IO[bytes]) -> None:
        """Show the first of each kind at once, while there is time to stop and fix it."""
        self._troubles[trouble] += 1
        if self._troubles[trouble] == 1:
            output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
            tail = output.read().decode(errors="replace").splitlines()[-10:]
            for line in [f"Task {task.name}: {_TROUBLES[trouble]}.", *(f"  | {t}" for t in tail)]:
                self.display.warn(line)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Stop between two steps, never inside one: a run must not be left open."""

        def interrupt(*_: object) -> None:
            self.interrupted = True

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, interrupt) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _writing(path: Path, mode: str) -> IO[bytes]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open(mode, buffering=0)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None


def _await_calls(run: Run) -> None:
    """A tool server may still be working for a command that is gone. Keep that in the rehearsal."""
    deadline = time.monotonic() + _SECONDS_FOR_CALLS
    while time.monotonic() < deadline:
        latest = run.get()
        if latest["ending"] or all(call["outcome"] for call in latest["calls"]):
            return
        time.sleep(0.1)


def _as_attempt(task: Task, run: Document, *, finished: bool) -> Attempt:
    if run["committed"] and run["changes"]:
        raise StatewatchError(f"Run {run['id']} was committed, not rehearsed. The trial stops.")
    findings = run["findings"]
    judged = JudgedRun(
        id=run["id"],
        verdict=run["verdict"],
        ending=run["ending"] if finished or run["ending"] in UNFINISHED else "error",
        silent=run["silent"],
        last_call_failed=bool(run["calls"]) and run["calls"][-1]["is_error"],
        changed_rows=bool(run["changes"]),
        kinds=sorted({finding["kind"] for finding in findings}),
        rules=sorted({f"{finding['policy']}/{finding['rule']}" for finding in findings}),
    )
    # As `filters.PASSED` has it for a rehearsal, so that a later report agrees.
    passed = judged.verdict == "pass" and judged.ending not in UNFINISHED
    cost = None if run["cost_usd"] is None else float(run["cost_usd"])
    return Attempt(task.name, passed, run["model"], run["workflow"], cost, judged)
