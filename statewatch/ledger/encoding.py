"""Turning what happens into entries, redacted."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import chain, islice
from typing import TYPE_CHECKING

from statewatch.core import jsontext
from statewatch.core.documents import Document, call_document, finding_document, unjudged_document
from statewatch.core.model import UNATTRIBUTED, Call, Decision, Run, now
from statewatch.core.redaction import Redaction
from statewatch.core.weights import weight_of
from statewatch.dialogue.masking import stored_reply
from statewatch.ledger.dialogue import dialogue_data
from statewatch.ledger.format import (
    VERSION,
    WITH_REFERENCES,
    ascii_json,
    label,
    metadata_term,
    search_term,
)
from statewatch.ledger.rows import encode_changes, unchanged_values

if TYPE_CHECKING:
    from statewatch.policy import PolicySet

# How far back it looks for an entry that has a long value. Beyond that, it is stored again.
_RECENT_DECISIONS, _RECENT_CHANGES = 256, 1000
_LONG_ARGUMENTS = 64 << 10  # bytes


class Encoder:
    def __init__(self, agent: str, redaction: Redaction) -> None:
        self.sidecar = ""  # the id of the current lease
        self.ascii_only = False  # for a database whose encoding lacks some characters
        self._agent = agent
        self._redaction = redaction
        self._loaded: deque[PolicySet] = deque(maxlen=8)  # newest first

    def opening(self, run: Run) -> bytes:
        head = self._head("open", run.started_at, run)
        if run.rehearse:
            head["rehearse"] = True
        return self._line(head, {"run": self._run(run, first=True)})

    def params(self, run: Run) -> bytes:
        head, data = self._head("params", now(), run), Document()
        data["params"] = self._redaction.params(run.params)
        data["metadata"] = self._redaction.params(run.metadata)
        if run.intent_lists:
            data["intents"] = self._intent_lists(run, since=len(run.intent_lists) - 1)
            data["policies"], data["policy_digest"] = run.policies, run.policy_digest
        self._introduce(run, head, data)
        return self._line(head, data)

    def messages(self, run: Run, unchanged: int) -> bytes:
        return self._of_run(run, "messages", now(), dialogue_data(run, unchanged, self._redaction))

    def call(self, run: Run, call: Call) -> bytes:
        document = call_document(call, self._redaction) | {"sqlstates": call.sqlstates}
        return self._of_run(run, "call", call.ended_at or now(), {"call": document})

    def calls(self, calls: Sequence[Call]) -> bytes:
        """Those in flight, for a guest of their run."""
        documents = [
            call_document(call, self._redaction) | {"traceparent": call.traceparent}
            for call in calls
        ]
        return self._storable(jsontext.dumps(documents))

    def decision(self, run: Run, decision: Decision) -> bytes:
        earlier = _entered_before(run, decision)
        return self._decision(run, decision, "decision", decision.committed, earlier)

    def end(self, run: Run) -> bytes:
        head, data = self._head("end", run.ended_at or now(), run), Document()
        self._add_end(run, head, data)
        return self._line(head, data)

    def evidence(self, run: Run, decisions: Sequence[Decision], *, ended: bool) -> bytes:
        if ended and run.origin == "transaction" and len(decisions) == 1:
            return self._decision(run, decisions[0], "decision", True, iter(()), ended=True)
        # A held run's decisions were noted as they were made; these entries say that they stand.
        kind = "commit" if run.per_run else "decision"
        own = {decision.id for decision in decisions}
        recent = run.decisions[-_RECENT_DECISIONS:]
        written: list[Decision] = []
        lines = io.BytesIO()  # joining a list would hold a large run twice more
        stored: set[str] = set()
        for decision in decisions:
            if decision.subject == "commit":
                saved = (e for e in reversed(recent) if _has_evidence(e) and e.id not in own)
                earlier = chain(reversed(written), saved)
                lines.write(b"\n" if lines.tell() else b"")
                lines.write(self._decision(run, decision, kind, True, earlier, stored=stored))
                written.append(decision)
        if ended:
            lines.write((b"\n" if lines.tell() else b"") + self.end(run))
        return lines.getvalue()

    def attempt(self, run: Run, decision: Decision) -> bytes:
        """What an approver is asked about, in the form of a decision's `data`."""
        data = self._decided(decision, committed=False) | {"run": self._run(run)}
        rows = encode_changes(decision.changes, self._redaction)
        return self._storable(jsontext.dumps(data)[:-1] + rows + b"}")

    def policies(self, policies: "PolicySet") -> bytes:
        self._loaded.appendleft(policies)
        data = {
            "policies": [
                {"name": each.name, "mode": each.mode, "digest": each.digest, "text": each.text}
                for each in policies.policies
            ],
            "digests": {
                workflow: policies.for_workflow(workflow).digest
                for workflow in [*sorted(policies.workflows), UNATTRIBUTED]
            },
        }
        return self._line(self._head("policies", now()) | {"ref": policies.digest}, data)

    def event(self, kind: str, data: Document) -> bytes:
        """An entry that belongs to no run."""
        return self._line(self._head(kind, now()), data)

    def _head(self, kind: str, at: datetime, run: Run | None = None) -> Document:
        head = {"format": VERSION, "at": at, "kind": kind, "sidecar": self.sidecar}
        head["agent"] = label(run.agent if run else self._agent)
        if run:
            head["run"], head["workflow"] = label(run.id), label(run.workflow)
        if run and kind in ("open", "params", "end"):
            self._add_search_terms(run, head)
        return head

    def _add_search_terms(self, run: Run, head: Document) -> None:
        """As lists of texts: a key of the user's could pass for the end of the head."""
        if run.metadata:
            pairs = self._redaction.params(run.metadata).items()
            head["metadata"] = [metadata_term(key, value) for key, value in pairs]
        if workflows := {each["workflow"] for each in run.stated_intents if "workflow" in each}:
            head["intents"] = sorted(map(search_term, workflows))

    def _line(self, head: Document, data: Document, rows: bytes = b"") -> bytes:
        head["data"] = data
        line = jsontext.dumps(head)
        if rows:
            line = b"".join([line[:-2], rows, b"}}"])
        return self._storable(line)

    def _storable(self, text: bytes) -> bytes:
        return ascii_json(text) if self.ascii_only else text

    def _of_run(self, run: Run, kind: str, at: datetime, data: Document) -> bytes:
        head = self._head(kind, at, run)
        self._introduce(run, head, data)
        return self._line(head, data)

    def _introduce(self, run: Run, head: Document, data: Document) -> None:
        """A lone call or write has no `open` entry, so each of its entries describes its run."""
        if not run.is_whole_job:
            head["opens"], data["run"] = True, self._run(run, first=True)

    def _decision(
        self,
        run: Run,
        decision: Decision,
        kind: str,
        committed: bool,
        earlier: Iterator[Decision],
        *,
        ended: bool = False,
        stored: set[str] | None = None,
    ) -> bytes:
        """What is long is not repeated from `earlier` decisions, or from the values in `stored`.

        `earlier` gives the newest first, and most commits need no more than that one.
        """
        head, data = self._head(kind, decision.at, run), self._decided(decision, committed)
        head["decision"], head["committed"] = decision.decision, committed
        if rules := _rules(decision):
            head["rules"] = sorted(rules)
        if ended:
            self._add_end(run, head, data, decision)
        else:
            self._introduce(run, head, data)
        newest = list(islice(earlier, 1))
        if newest and _repeats_long_arguments(decision, newest[0]):
            head["format"], data["decision"]["call"]["arguments"] = WITH_REFERENCES, None
        if not decision.changes:
            return self._line(head, data)
        named = set(unchanged_values(decision.changes, self._redaction))
        if not named:
            return self._line(head, data, encode_changes(decision.changes, self._redaction))
        head["format"] = WITH_REFERENCES
        stored = set() if stored is None else stored
        if not named <= stored:
            recent = (change for each in chain(newest, earlier) for change in each.changes)
            stored.update(unchanged_values(islice(recent, _RECENT_CHANGES), self._redaction))
        rows = encode_changes(decision.changes, self._redaction, stored)
        stored |= named
        return self._line(head, data, rows)

    def _decided(self, decision: Decision, committed: bool) -> Document:
        document: Document = {
            "id": decision.id,
            "subject": decision.subject,
            "at": decision.at,
            "decision": decision.decision,
            "kept": decision.kept or committed,
            "committed": committed,
            "policy_digest": decision.policy_digest,
            "statements": decision.statements,
        }
        self._add_findings(document, decision)
        if decision.by_guest:
            document["by_guest"] = True
        if decision.told:
            document["told"] = decision.told
        if decision.inexact_rules:
            document["inexact_rules"] = decision.inexact_rules
        if decision.needs:
            document["needs"] = decision.needs
        if decision.approvals:
            document["approvals"] = decision.approvals
        if call := decision.call:
            document["call"] = {
                "id": call.id,
                "seq": call.seq,
                "tool": call.tool,
                "arguments": self._redaction.arguments(call.tool, call.arguments),
                "started_at": call.started_at,
            }
        return {"decision": document}

    def _add_findings(self, document: Document, judged: Run | Decision) -> None:
        if judged.findings:
            document["findings"] = [finding_document(finding) for finding in judged.findings]
        if judged.errors:
            document["errors"] = [unjudged_document(e, self._redaction) for e in judged.errors]

    def _add_end(self, run: Run, head: Document, data: Document, *last: Decision) -> None:
        head["ending"], head["verdict"], head["silent"] = run.ending, run.verdict, run.silent
        head["origin"], head["started_at"] = run.origin, run.started_at
        head["rehearse"], head["records"] = run.rehearse, len(run.changes)
        head["calls"] = len(run.calls)
        head["last_call_failed"] = bool(run.calls and run.calls[-1].is_error)
        rules = _rules(run).union(*map(_rules, run.decisions), *map(_rules, last))
        if rules:
            head["rules"] = sorted(rules)
        if run.findings:
            head["kinds"] = sorted({finding.kind for finding in run.findings})
            head["broken"] = sorted({label(f"{f.policy}/{f.rule}") for f in run.findings})
        for name, text in (("task", run.task), ("model", run.model)):
            if text is not None:
                head[name] = label(_escaped(text) if self.ascii_only else text)
        if run.cost_usd is not None and _fits_numeric(run.cost_usd):
            head["cost_usd"] = str(run.cost_usd)
        end: Document = {"at": run.ended_at or now(), "committed": run.committed}
        if run.reply is not None:
            end["reply"] = stored_reply(run, self._redaction)
        self._add_findings(end, run)
        if run.warnings:
            end["warnings"] = run.warnings
        data["run"], data["end"] = self._run(run, first=not run.is_whole_job), end

    def _run(self, run: Run, *, first: bool = False) -> Document:
        document: Document = {
            "id": run.id,
            "agent": run.agent,
            "workflow": run.workflow,
            "origin": run.origin,
            "started_at": run.started_at,
            "policies": run.policies,
            "policy_digest": run.policy_digest,
        }
        if first and (run.policies or run.is_whole_job):  # an intent may yet bring some
            document["policy_set"] = self._policy_set(run)
        if run.params:
            document["params"] = self._redaction.params(run.params)
        if run.metadata:
            document["metadata"] = self._redaction.params(run.metadata)
        if first and run.intent_lists:
            document["intents"] = self._intent_lists(run, since=0)
        if run.request is not None:
            document["request"] = self._redaction.request(run.request)
        if run.settle_seconds:
            document["settle_seconds"] = run.settle_seconds
        for name in ("task", "model", "traceparent", "rehearse", "per_run"):
            if (value := getattr(run, name)) is not None and value is not False:
                document[name] = value
        return document

    def _intent_lists(self, run: Run, *, since: int) -> list[Document]:
        return [
            {
                "number": number,
                "intents": self._redaction.intents(stated.intents),
                "at_opening": stated.at_opening,
                "calls": stated.calls,
                "kept": stated.kept,
            }
            for number, stated in enumerate(run.intent_lists[since:], since)
        ]

    def _policy_set(self, run: Run) -> str | None:
        """The digest of a load that holds the run's policies. It may predate a reload."""
        for policies in self._loaded.copy():  # a large commit is encoded in a thread
            if policies.for_workflow(run.workflow).digest == run.policy_digest:
                return policies.digest
        return self._loaded[0].digest if self._loaded else None


def _has_evidence(decision: Decision) -> bool:
    """Its entry was saved with its commit, and so cannot have been dropped."""
    return decision.subject == "commit" and decision.committed


def _entered_before(run: Run, decision: Decision) -> Iterator[Decision]:
    """Decisions whose entries the outbox would drop no sooner than it would this one's."""
    return (
        each
        for each in reversed(run.decisions[-_RECENT_DECISIONS:])
        if each.id != decision.id and (each.kept or not decision.kept)
    )


def _repeats_long_arguments(decision: Decision, previous: Decision) -> bool:
    """A refusal is read on its own, so it always has them."""
    call = decision.call
    if not (call and decision.decision == "allowed" and previous.call is call):
        return False
    return weight_of(call.arguments) >= _LONG_ARGUMENTS


def _rules(judged: Run | Decision) -> set[str]:
    approvals, needs = (
        (judged.approvals, judged.needs) if isinstance(judged, Decision) else ((), ())
    )
    if not (judged.findings or judged.errors or approvals or needs):
        return set()
    names = {finding.rule for finding in judged.findings}
    names.update(error.rule for error in judged.errors if error.rule)
    names.update(approval.rule for approval in approvals)
    names.update(need.rule for need in needs)
    return set(map(label, names))


def _escaped(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()


def _fits_numeric(number: Decimal) -> bool:
    return number.is_finite() and abs(number.adjusted()) < 1000 and len(str(number)) < 1000
