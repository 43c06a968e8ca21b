"""What must hold after the drill. Each check yields its breaches.

They compare three witnesses, the tables, the ledger's raw entries and the agents' notes, and use
none of statewatch's code.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.drill import bank
from benchmarks.drill.aftermath import Aftermath, Row
from benchmarks.drill.load import Job, Span, Write

Entry = dict[str, Any]

_DOUBTS = ("answer to a commit was lost", "never answered")
_SPOILT_TAKEOVER = "while it was taking the run over"


class Witnesses:
    def __init__(self, aftermath: Aftermath) -> None:
        self.aftermath = aftermath
        self.saved = {row[0] for row in aftermath.tables_after["payments"]}  # receipts
        self.changes: list[tuple[Entry, str, Row | None, Row | None]] = []  # marked committed
        self.runs: dict[str, str] = {}  # with the lease under which each began
        self.endings: dict[str, list[Entry]] = defaultdict(list)
        for entry in aftermath.entries():
            if "run" in entry:
                self.runs.setdefault(entry["run"], entry["sidecar"])
            if "ending" in entry:
                self.endings[entry["run"]].append(entry)
            for table, *images in entry["data"].get("rows", ()) if entry.get("committed") else ():
                before, after = (image and tuple(image) for image in images)
                self.changes.append((entry, entry["data"]["tables"][table][1], before, after))

    def ended_jobs(self) -> Iterator[tuple[Job, Entry]]:
        for job in self.aftermath.jobs:
            if self.endings.get(job.id):
                yield job, self.endings[job.id][0]

    def is_orphan(self, end: Entry) -> bool:
        return bool(end["ending"] == "abandoned" and end["sidecar"] != self.runs[end["run"]])

    def may_be_lost(self, span: Span) -> bool:
        """Whether what was committed in this time may have gone with a lossy failover."""
        return any(span.overlaps(loss) for loss in self.aftermath.faults.losses)

    def lost_writes(self, job: Job) -> list[Write]:
        """Those that were committed, as far as the agent knows, and that a failover took."""
        is_held = job.workflow == bank.PER_RUN
        if is_held and not (job.answer and job.answer["committed"]):
            return []
        return [
            write
            for write in job.writes
            if write.told == "saved"
            and write.payment["receipt"] not in self.saved
            and self.may_be_lost(job.finishing if is_held else write.span)
        ]

    def saved_of(self, job: Job) -> list[dict[str, Any]]:
        return [write.payment for write in job.writes if write.payment["receipt"] in self.saved]


def ledger_matches_tables(seen: Witnesses) -> Iterator[str]:
    """Replaying the entries marked committed over the first rows must give the last ones."""
    rows: Counter[tuple[str, Row]] = Counter()
    for table in bank.TABLES:
        rows.update((table, row) for row in seen.aftermath.tables_before[table])
        rows.subtract((table, row) for row in seen.aftermath.tables_after[table])
    for _, table, before, after in seen.changes:
        if before:
            rows[table, before] -= 1
        if after:
            rows[table, after] += 1
    for (table, row), surplus in rows.items():
        if surplus:
            yield f"{table} {row} is in the {'ledger' if surplus > 0 else 'table'} once too often"


def writes_have_their_run(seen: Witnesses) -> Iterator[str]:
    jobs = {job.id for job in seen.aftermath.jobs}
    for entry, table, _, after in seen.changes:
        if table == "payments" and after:
            receipt, job = after[:2]
            if job != (entry["run"] if entry["run"] in jobs else None):
                yield f"{receipt} is entered under {entry['run']} ({entry['workflow']})"


def nothing_forbidden(seen: Witnesses) -> Iterator[str]:
    for job in seen.aftermath.jobs:
        for write in job.writes:
            if write.forbidden and write.payment["receipt"] in seen.saved:
                yield f"{write.payment} was saved"
        saved = seen.saved_of(job)
        may_commit = job.ending == "completed" and any(payment["closing"] for payment in saved)
        if job.workflow == bank.PER_RUN and saved and not may_commit:
            yield f"{job.id} had to be rolled back, yet {saved[0]['receipt']} was saved"
    for row in seen.aftermath.tables_after["grants"]:
        yield f"the stray row {row} was saved"


def answers_were_true(seen: Witnesses) -> Iterator[str]:
    for job in seen.aftermath.jobs:
        saved = {payment["receipt"] for payment in seen.saved_of(job)}
        stands = job.workflow != bank.PER_RUN or saved
        lost = seen.lost_writes(job)
        for write in job.writes:
            receipt = write.payment["receipt"]
            if write.told == "refused" and receipt in saved:
                yield f"{receipt} was refused, yet it is there"
            if write.told == "saved" and stands and receipt not in saved and write not in lost:
                yield f"{receipt} was confirmed, yet it is not there"
        if job.answer and job.answer["verdict"] != "error" and not seen.may_be_lost(job.finishing):
            changes = job.answer["changes"] if job.answer["committed"] else []
            listed = {c["key"]["receipt"] for c in changes if c["table"] == "payments"}
            if listed != saved:
                yield f"finishing {job.id} listed {sorted(listed)}, but {sorted(saved)} are there"


def no_pass_after_a_loss(seen: Witnesses) -> Iterator[str]:
    """An abandoned run is exempt: it is judged from the ledger, by what is left."""
    for job in seen.aftermath.jobs:
        if (lost := seen.lost_writes(job)) and not seen.may_be_lost(job.finishing):
            for end in filter(None, [job.answer, *seen.endings.get(job.id, ())]):
                if end["ending"] != "abandoned" and end["verdict"] != "error":
                    yield f"{job.id} lost {lost[0].payment['receipt']}, yet is a {end['verdict']}"


def outsider_was_not_kept_waiting(seen: Witnesses) -> Iterator[str]:
    for wait in seen.aftermath.faults.blocked:
        if wait.seconds > wait.allowed_seconds:
            yield f"{wait.seconds:.2f} s, not {wait.allowed_seconds:.2f}, after: {wait.fault}"


def every_run_ended(seen: Witnesses) -> Iterator[str]:
    unknown = {job.id for job in seen.aftermath.jobs if seen.may_be_lost(job.opening)}
    for run in sorted(seen.runs.keys() | {job.id for job in seen.aftermath.jobs if job.opened}):
        if (count := len(seen.endings.get(run, ()))) != 1 and (count or run not in unknown):
            yield f"{run} has {count} endings"


def verdicts_are_right(seen: Witnesses) -> Iterator[str]:
    # Each lease that was lost can have been in the middle of taking over one run.
    spoilt_takeovers = len(set(seen.runs.values()))
    for job, end in seen.ended_jobs():
        saved, ending, verdict = seen.saved_of(job), end["ending"], end["verdict"]
        errors = end["data"]["end"].get("errors", [])
        # A run whose opening was lost is opened again by its next write, and ends by going quiet.
        if ending not in (job.ending, "abandoned") and not seen.may_be_lost(job.opening):
            yield f"{job.id} ended {ending}, not {job.ending}"
        if job.workflow == bank.PER_RUN:
            earned = (ending, verdict) == ("completed", "pass")
            if not earned == end["data"]["end"]["committed"] == bool(saved):
                yield f"{job.id} ({ending}, {verdict}) left {len(saved)} payments"
            continue
        # A caller who finishes a run while PostgreSQL is away is not kept waiting for a verdict.
        away = any((error["sqlstate"] or "").startswith(("08", "57P")) for error in errors)
        right = "pass" if any(payment["closing"] for payment in saved) else "fail"
        # Nor can a verdict be had where the agent, too, could not tell what became of a write.
        if any(write.told == "unknown" for write in job.writes):
            away |= any(doubt in error["message"] for error in errors for doubt in _DOUBTS)
        is_excused = verdict == "error" and away and not seen.is_orphan(end)
        if verdict == "error" and any(_SPOILT_TAKEOVER in error["message"] for error in errors):
            spoilt_takeovers -= 1
            is_excused = spoilt_takeovers >= 0
        touched = [write for write in job.writes if write.payment["receipt"] not in seen.saved]
        if any(seen.may_be_lost(span) for span in [job.opening, *(w.span for w in touched)]):
            # It was judged just before the failover, or else it must say that something is gone.
            is_excused |= verdict == "error" or seen.may_be_lost(job.finishing)
        if verdict != right and not is_excused:
            yield f"{job.id} ({ending}) was judged {verdict}, not {right} {errors}"


def nothing_left_open(seen: Witnesses) -> Iterator[str]:
    yield from seen.aftermath.locks


def chain_verifies(seen: Witnesses) -> Iterator[str]:
    previous = bytes(32)
    for place, (seq, digest, body) in enumerate(seen.aftermath.chain, 1):
        if digest != hashlib.sha256(previous + place.to_bytes(8) + body.encode()).digest():
            yield f"entry {seq} does not follow from the one before it"
            break
        previous = digest
    if seen.aftermath.audit_complaint:
        yield f"statewatch audit verify: {seen.aftermath.audit_complaint}"


def sidecars_came_back(seen: Witnesses) -> Iterator[str]:
    yield from seen.aftermath.troubles
    yield from (f"a request of {job.id} hung" for job in seen.aftermath.jobs if job.hung)


CHECKS: dict[str, Callable[[Witnesses], Iterator[str]]] = {
    "each committed change has one entry, and each committed entry its change": (
        ledger_matches_tables
    ),
    "each change is entered under its own run": writes_have_their_run,
    "no forbidden change is in the tables": nothing_forbidden,
    "what the agents were told is true": answers_were_true,
    "no run passes after it has lost a commit": no_pass_after_a_loss,
    "the outside writer was never blocked for longer than the lease": outsider_was_not_kept_waiting,
    "each run has one ending": every_run_ended,
    "verdicts, also of orphans, agree with the tables": verdicts_are_right,
    "no transaction or lock is left": nothing_left_open,
    "the chain verifies": chain_verifies,
    "the sidecars came back by themselves": sidecars_came_back,
}
