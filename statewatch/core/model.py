"""Runs, calls, decisions and findings: plain values with no I/O."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Final, Literal

from statewatch.core.netting import NetChanges
from statewatch.core.records import Change
from statewatch.core.redaction import is_redacted, is_withheld, quotes_hash

Kind = Literal["wrong", "missing", "extra"]
Ruling = Literal["allowed", "blocked", "would_block", "held", "error"]
Verdict = Literal["pass", "fail", "error", "unchecked"]
Ending = Literal["completed", "handoff", "truncated", "error", "idle", "abandoned"]
Outcome = Literal[
    "ok", "blocked", "held", "transient", "precondition", "not_found", "invalid_arguments", "other"
]
# How a run came to be: opened through the API, named by a request, a call that named no run, or
# a write outside any call.
Origin = Literal["api", "implicit", "call", "transaction"]

ReviewVerdict = Literal["ok", "suspect", "error"]
ResolvedAs = Literal["fixed", "false-alarm", "accepted"]
UndoState = Literal["begun", "done", "failed"]
Subject = Literal["commit", "call", "probe"]
Speaker = Literal["system", "user", "assistant", "tool"]
WarningKind = Literal["gate_unused", "unprobed_tool", "unread_failure"]

UNATTRIBUTED = "unattributed"
LONGEST_SETTLE_SECONDS = 3600
REVIEWER = "reviewer"  # among the names of rules, each of which has a slash
CALL_MARK = "[call "  # how an utterance that is a tool call begins
# The released name of this decision and outcome. Everywhere else, "held" is said of a run that
# is kept in one transaction.
AWAITING_APPROVAL: Final = "held"
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def valid_traceparent(text: object) -> str | None:
    return text if isinstance(text, str) and _TRACEPARENT.fullmatch(text) else None


def now() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True, slots=True)
class Finding:
    """One way in which a run differs from a policy. Its values are JSON, already redacted."""

    kind: Kind
    policy: str
    rule: str
    message: str  # a sentence that a person or a model can act on
    table: str | None = None
    key: Mapping[str, Any] | None = None
    column: str | None = None
    expected: Any = None
    actual: Any = None
    tool: str | None = None
    irreversible: bool = False  # about something outside the database


@dataclass(frozen=True, slots=True)
class Unjudged:
    """Why something could not be judged. Without a policy, it stands for all of them."""

    message: str  # safe to show to the agent
    policy: str | None = None
    rule: str | None = None
    sqlstate: str | None = None
    detail: str | None = None  # PostgreSQL's words, for the operator alone


@dataclass(frozen=True, slots=True)
class RunWarning:
    """Why a run may have changed something that was not seen. It has no bearing on the verdict."""

    kind: WarningKind
    message: str
    server: str
    tool: str | None = None


@dataclass(frozen=True, slots=True)
class ApprovalNeed:
    """Something that an `approve` rule selected."""

    policy: str
    rule: str
    # A digest that is equal for a retry of the same thing: same rule, same arguments or changes,
    # leaving out ignored and generated columns.
    fingerprint: str
    summary: str  # one redacted sentence for the approver
    # Where the selected changes stand among the commit's, from 0. An older entry does not say.
    rows: Sequence[int] | None = None


@dataclass(frozen=True, slots=True)
class Approval:
    id: str
    policy: str
    rule: str
    state: Literal["pending", "approved", "denied", "used", "expired"]
    reason: str | None = None  # the approver's words


@dataclass(frozen=True, slots=True)
class Mask:
    """How an utterance is stored and shown under `redact.dialogue: masked`."""

    text: str  # with a hash for each redacted value
    digest: str  # of the real text, by which a late span's history is recognised


@dataclass(frozen=True, slots=True)
class Utterance:
    """One turn of the dialogue.

    A tool call is the assistant's, as `[call NAME] {arguments}`; its result is the tool's.
    """

    seq: int  # from 1
    role: Speaker
    text: str
    # When its model call began, or it was posted, in nanoseconds since 1970.
    at: int = field(default=0, compare=False)
    span: str = field(default="", compare=False)  # the id of the span that told of it, if one did
    late: bool = field(default=False, compare=False)  # it came after the verdict
    mask: Mask | None = field(default=None, compare=False)  # made once its run has ended

    @property
    def is_hashed(self) -> bool:
        """It is from the ledger, which has one hash for all of it."""
        return is_redacted(self.text) and (self.mask is None or self.mask.digest == self.text)

    @property
    def lacks_values(self) -> bool:
        """It is from the ledger, which has it with some of its text masked."""
        return self.mask is not None and self.mask.text == self.text and quotes_hash(self.text)

    @property
    def is_call(self) -> bool:
        return self.role == "assistant" and self.text.startswith(CALL_MARK)


@dataclass(slots=True, eq=False)
class Call:
    id: str
    seq: int  # from 1; 0 for a request that takes a turn, but is none of its run's `calls`
    tool: str
    arguments: Any
    started_at: datetime = field(default_factory=now)
    ended_at: datetime | None = None
    is_error: bool = False
    outcome: Outcome | None = None  # None while in flight
    error: str | None = None
    decision: Ruling = "allowed"  # on the call itself, before it was forwarded
    findings: Sequence[Finding] = ()
    # Set once the call or one of its commits is refused: what the agent must be told instead of
    # the tool server's answer. It says what was not saved, why, and whether a retry can help.
    refusal: str | None = None
    refused_as: Outcome | None = None  # the outcome that goes with `refusal`
    sqlstates: list[str] = field(default_factory=list)  # errors that its SQL met at the gate
    warning: RunWarning | None = None  # what its run gets when it finishes, in whatever way
    traceparent: str | None = None  # what the tool server is given
    tracestate: str | None = None  # and with it, if spans are exported
    jsonrpc_error: int | None = None  # the code, if the tool server answered with an error
    result: Any = None  # what the tool answered, as JSON
    result_kept: bool = False  # not without `record_results`, nor past `limits.result_bytes`

    @property
    def trace_id(self) -> str | None:
        return self.traceparent[3:35] if self.traceparent else None

    @property
    def is_listed(self) -> bool:
        return self.seq > 0

    @property
    def retryable(self) -> bool:
        return self.outcome == "transient"


@dataclass(frozen=True, slots=True, eq=False)
class Decision:
    """What was done with one commit, one call, or what a probe saw."""

    id: str  # unique among all sidecars
    subject: Subject
    decision: Ruling
    call: Call | None = None
    at: datetime = field(default_factory=now)
    policy_digest: str = ""
    findings: Sequence[Finding] = ()
    errors: Sequence[Unjudged] = ()
    changes: Sequence[Change] = ()  # the attempted rows
    statements: Sequence[str] = ()  # fingerprints, without literals
    needs: Sequence[ApprovalNeed] = ()  # what `approve` rules selected, in any mode
    approvals: Sequence[Approval] = ()
    told: str | None = None  # if it was refused, what the agent was told
    kept: bool = False  # it went through; its changes count among the run's
    committed: bool = False  # its changes are durable (a held run's are not until it commits)
    by_guest: bool = False  # it was made by a sidecar that does not own its run
    seconds: float = 0.0  # what the gate added to a commit
    # Each `policy/rule` that read the tables only after this commit, and perhaps after others.
    inexact_rules: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Suspicion:
    """One finding of a review, in the model's words."""

    kind: Kind
    message: str
    table: str | None = None
    quote: str | None = None
    # "table" if no such table is watched, "quote" if the dialogue does not hold it.
    unverified: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Review:
    """A model's opinion of a run. It has no say in the run's verdict."""

    verdict: ReviewVerdict
    model: str
    prompt_version: int
    p_wrong: float | None = None
    findings: Sequence[Suspicion] = ()
    error: str | None = None  # why there is no opinion
    at: datetime = field(default_factory=now)
    shortened: bool = False  # the model was not shown the whole run
    dialogue_hidden: bool = False  # some or all of the messages were shown as one hash each
    messages: int = 0  # how many the dialogue had then
    run_had_ended: bool = True
    input_tokens: int = 0
    output_tokens: int = 0

    def may_replace(self, earlier: "Review | None") -> bool:
        """A failed request must not take a run out of the queue."""
        return not (earlier and (self.verdict, earlier.verdict) == ("error", "suspect"))


@dataclass(frozen=True, slots=True)
class Erasure:
    """Who had a run's personal data removed from the ledger, and what is known of its rows."""

    by: str
    reason: str
    at: datetime
    changes: Sequence[Mapping[str, Any]]  # those that it kept, as `table`, `op` and `records`


@dataclass(frozen=True, slots=True)
class RunResolution:
    """What a person made of a run's alarms. It has no say in the run's verdict."""

    outcome: ResolvedAs
    by: str
    reason: str
    raised_by: Sequence[str] = ()  # `Run.raised_by` at the time
    mistaken: Sequence[str] = ()  # those of them whose alarm was false
    at: datetime = field(default_factory=now)


@dataclass(frozen=True, slots=True)
class RunUndo:
    """A person's putting back of what a run changed. It has no say in the run's verdict."""

    state: UndoState
    by: str
    reason: str
    login: str  # the database role that wrote the rows
    database: str
    records: int
    tables: Sequence[str] = ()  # in which rows were put back
    partial: bool = False  # some of the run's changes were ignored, or could not be put back
    ignored: Sequence[str] = ()  # globs of tables and columns
    triggers: bool = True  # whether the application's triggers fired
    at: datetime = field(default_factory=now)

    def covers(self, change: Change) -> bool:
        """Whether a committed change is known to have been put back, but for ignored columns."""
        if self.state != "done" or change.table.virtual:
            return False
        if not self.partial:
            return True
        places = [change.table.positions[name] for name in change.changed_columns()]
        texts = [row[at] for row in (change.before, change.after) if row for at in places]
        return change.table.name in self.tables and not any(map(is_withheld, texts))

    @property
    def outcome(self) -> str:
        """In words that `by` and a name can follow."""
        done = "undone in part" if self.partial else "undone"
        others = {"begun": "begun, with no outcome recorded,", "failed": "tried and rolled back"}
        return others.get(self.state, done)


@dataclass(slots=True, eq=False)
class IntentList:
    """What the customer wants, as it was stated at one time."""

    intents: Sequence[Mapping[str, Any]]  # each `workflow` and `params`, or `expect` and `ignore`
    at_opening: bool = False
    # How many calls and kept decisions the run had, which were judged without it.
    calls: int = 0
    kept: int = 0


@dataclass(slots=True, weakref_slot=True, eq=False)
class Run:
    id: str
    agent: str
    workflow: str
    origin: Origin = "api"
    params: dict[str, Any] = field(default_factory=dict)
    task: str | None = None
    model: str | None = None
    rehearse: bool = False
    per_run: bool = False  # held in one transaction, as a rehearsal is too
    # The `expect`, `ignore`, `mode` and `commit` that came with the run.
    request: Mapping[str, Any] | None = None
    policies: Sequence[str] = ()  # names
    policy_digest: str = ""  # of the policies that apply, as one set
    traceparent: str | None = None
    started_at: datetime = field(default_factory=now)
    # How long writes still count after `finish`: the most that its request or a policy asks for.
    settle_seconds: float = 0.0

    metadata: dict[str, str] = field(default_factory=dict)
    intent_lists: list[IntentList] = field(default_factory=list)  # each replaces the one before
    calls: list[Call] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    changes: NetChanges = field(default_factory=NetChanges)
    messages: list[Utterance] = field(default_factory=list)
    dialogue_cut: bool = False  # `messages` went past its limit, or its spans were incomplete

    ended_at: datetime | None = None
    ending: Ending | None = None
    reply: str | None = None
    cost_usd: Decimal | None = None
    verdict: Verdict | None = None
    findings: Sequence[Finding] = ()
    errors: Sequence[Unjudged] = ()
    warnings: list[RunWarning] = field(default_factory=list)
    committed: bool = True  # whether `changes` are in the database
    review: Review | None = None  # the latest
    undo: RunUndo | None = None  # the latest attempt
    resolutions: list[RunResolution] = field(default_factory=list)  # each corrects the one before
    erased: Erasure | None = None  # then it has no rows, values or texts, whatever it did

    @property
    def intents(self) -> Sequence[Mapping[str, Any]] | None:
        """None if nobody has said; empty if nothing should change."""
        return self.intent_lists[-1].intents if self.intent_lists else None

    @property
    def stated_intents(self) -> list[Mapping[str, Any]]:
        """Also those that were replaced."""
        return [intent for stated in self.intent_lists for intent in stated.intents]

    @property
    def inexact_rules(self) -> list[str]:
        return sorted({rule for decision in self.decisions for rule in decision.inexact_rules})

    @property
    def is_undoable(self) -> bool:
        """Whether it has ended, and the ledger has rows that it committed to the database."""
        committed = (change for each in self.decisions if each.committed for change in each.changes)
        return self.ending is not None and any(not change.table.virtual for change in committed)

    @property
    def is_whole_job(self) -> bool:
        """A lone call or write is only part of a job, so nothing can be missing from it."""
        return self.origin in ("api", "implicit")

    @property
    def dialogue_hidden(self) -> bool:
        return any(each.is_hashed for each in self.messages)

    @property
    def has_settled_review(self) -> bool:
        """Whether a model has given its opinion, and nothing has been added to the run since."""
        if self.review is None or self.review.verdict == "error":
            return False
        if self.review.dialogue_hidden and not self.dialogue_hidden:  # it was masked since
            return False
        return self.review.run_had_ended and self.review.messages == len(self.messages)

    @property
    def resolution(self) -> RunResolution | None:
        return self.resolutions[-1] if self.resolutions else None

    @property
    def resolved_as(self) -> ResolvedAs | None:
        return self.resolution.outcome if self.resolution and not self.is_reopened else None

    @property
    def raised_by(self) -> list[str]:
        """Each `policy/rule` that objected, and REVIEWER if the run is suspect.

        A rule counts also if it only blocked a commit, or would have, in a run that then passed.
        """
        findings = [*self.findings, *(f for each in self.decisions for f in each.findings)]
        is_suspect = self.review is not None and self.review.verdict == "suspect"
        return sorted({f"{f.policy}/{f.rule}" for f in findings}) + [REVIEWER] * is_suspect

    @property
    def is_reopened(self) -> bool:
        """Whether it turned suspect after it was resolved."""
        closed = self.resolution.raised_by if self.resolution else [REVIEWER]
        return REVIEWER not in closed and REVIEWER in self.raised_by

    @property
    def is_resolvable(self) -> bool:
        alarming = self.verdict in ("fail", "error") or self.resolutions or self.raised_by
        return self.ending is not None and bool(alarming)

    @property
    def ended_cleanly(self) -> bool:
        """Whether everything that ordinary monitoring sees looked fine."""
        last_call_failed = bool(self.calls) and self.calls[-1].is_error
        return self.ending in ("completed", "idle") and not last_call_failed

    @property
    def silent(self) -> bool:
        return self.verdict == "fail" and self.ended_cleanly

    @property
    def trace_id(self) -> str | None:
        return self.traceparent[3:35] if self.traceparent else None
