"""What policy SQL can see of a run, besides the rows that it is about."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from statewatch.core import jsontext, sqlstates
from statewatch.core.documents import change_document, omissible, unparsed_json
from statewatch.core.errors import QueryFailed
from statewatch.core.model import CALL_MARK, Call, Run
from statewatch.core.records import Change, Column, Table
from statewatch.core.redaction import Redaction, is_redacted
from statewatch.policy.expressions import RESULTS
from statewatch.policy.literals import JSON_TYPES, as_text
from statewatch.policy.rules import Policy

# A call is judged as an insert into this table, so that rules treat calls and changes alike.
CALLS = Table(
    "run",
    "calls",
    (
        Column("seq", "integer", "int4"),
        Column("tool", "text", "text"),
        Column("arguments", "jsonb", "jsonb"),
        Column("is_error", "boolean", "bool"),
    ),
    key=("seq",),
)
_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")
_AS_IT_IS = Redaction()
_MOST_SENT = 48 << 20
_TOO_MUCH = f"`run.changes` takes more than {_MOST_SENT >> 20} MiB"


def call_as_change(call: Call) -> Change:
    row = (str(call.seq), call.tool, _jsonb(call.arguments), "t" if call.is_error else "f")
    return Change(CALLS, None, row)


def tool_of(call: Change) -> str:
    return call.row[1] or ""


def param_text(kind: str, value: Any) -> str | None:
    """A param's value as PostgreSQL reads it for its declared type."""
    kind = kind.lower()
    if kind in JSON_TYPES:
        return _jsonb(value)
    return as_text("_" + kind.rstrip("[]") if kind.endswith("]") else kind, value)


def _jsonb(value: Any) -> str:
    """JSON that PostgreSQL takes: one NUL in an argument must not make a run unjudgeable."""
    text = jsontext.dumps(value).decode()
    return _NUL.sub(r"\1\\ufffd", text) if "\\u0000" in text else text


def calls_json(calls: Iterable[Call]) -> str:
    return _jsonb([_call_row(call) for call in calls])


def _call_row(call: Call) -> dict[str, Any]:
    return {
        "seq": call.seq,
        "tool": call.tool,
        "arguments": call.arguments,
        "is_error": call.is_error,
    }


class ChangeLog:
    """A run's kept changes as `run.changes` is sent them, for the run's life.

    A long value that an update left alone is sent once, and the query puts it back.
    """

    def __init__(self) -> None:
        self._encoded: dict[str, str] = {}  # by decision id
        self._numbers: dict[tuple[str, str], int] = {}  # of their long values, by type and text
        self._values: list[str] = []  # each as JSON

    def sent(self, run: Run, pending: Sequence[Change], call: Call | None) -> tuple[str, str]:
        """The changes and their long values, as JSON arrays. Raises QueryFailed."""
        pieces, room = [], _MOST_SENT
        for decision in run.decisions:
            if decision.kept and decision.changes:
                if decision.id not in self._encoded:
                    self._encoded[decision.id] = self._entries(
                        decision.changes, decision.call, room
                    )
                pieces.append(self._encoded[decision.id])
                room -= len(pieces[-1])
        kept = len(self._values)
        try:
            pieces.append(self._entries(pending, call, room))
            return f"[{','.join(filter(None, pieces))}]", f"[{','.join(self._values)}]"
        finally:  # the commit may be refused
            del self._values[kept:]
            while len(self._numbers) > kept:
                self._numbers.popitem()

    def _entries(self, changes: Sequence[Change], call: Call | None, room: int) -> str:
        """Of a JSON array, without its brackets."""
        entries = []
        room -= sum(map(len, self._values))
        for change in changes:
            unchanged, known = omissible(change), len(self._values)
            document = change_document(change, _AS_IT_IS, parsed=False, omit=unchanged)
            document["call"], document["table_name"] = call and call.seq, document.pop("table")
            if unchanged:
                columns = change.table.columns
                document["omitted"] = {
                    columns[at].name: self._number(columns[at], text)
                    for at, text in unchanged.items()
                }
            entries.append(_jsonb(document))
            room -= len(entries[-1]) + sum(map(len, self._values[known:]))
            if room < 0:
                raise QueryFailed(sqlstates.PROGRAM_LIMIT_EXCEEDED, _TOO_MUCH)
        return ",".join(entries)

    def _number(self, column: Column, text: str) -> int:
        if (column.base, text) not in self._numbers:
            self._numbers[column.base, text] = len(self._values)
            self._values.append(_jsonb(unparsed_json(column.base, text)))
        return self._numbers[column.base, text]


class ReadsTheRun(Protocol):
    """A rule, an expression or a statement."""

    @property
    def params(self) -> Collection[str]: ...

    @property
    def run_tables(self) -> Collection[str]: ...


class Facts:
    """For one judgement. Each part is worked out only if some SQL mentions it."""

    def __init__(
        self,
        run: Run,
        intents: Mapping[Policy, Mapping[str, Any]],
        log: ChangeLog,
        call: Call | None,
        pending: Sequence[Change],
    ) -> None:
        self.run = run
        self._intents = intents  # by the policies that they brought
        self.call = call  # the one that is being judged, or whose commit is
        self._log = log
        self._pending = pending  # the changes of the commit that is being judged

    def lack(self, policy: Policy, sql: ReadsTheRun | None) -> str | None:
        """Why this SQL must not run: it would take what is not known for what did not happen."""
        if sql is None:
            return None
        if unset := self._unset(policy, sql.params):
            return f"the run has no value for the param {', '.join(unset)}"
        if "messages" in sql.run_tables and (lack := self._dialogue_lack()):
            return lack
        return self._result_lack() if RESULTS in sql.run_tables else None

    def _dialogue_lack(self) -> str | None:
        run = self.run
        if run.dialogue_cut:
            return "the dialogue is cut, by limits.dialogue_bytes or in its spans"
        if not run.messages:
            return "it reads run.messages, and no dialogue has come"
        hashed = all(each.is_hashed for each in run.messages)
        if hashed or any(each.lacks_values for each in run.messages):
            return "the ledger has the dialogue redacted"
        last = run.messages[-1]
        # A model is told what its call gave, so one more span is due.
        if (
            run.ending == "completed"
            and last.span
            and any(last.text.startswith(f"{CALL_MARK}{call.tool}]") for call in run.calls)
        ):
            return "the dialogue stops at a tool call; flush the spans before `finish`"
        return None

    def _result_lack(self) -> str | None:
        for call in self.run.calls:
            if call.ended_at and not call.is_error and not call.result_kept:
                return f"the result of {call.id} was not kept (record_results, limits.result_bytes)"
            if is_redacted(call.result):
                return "the ledger has the results redacted"
        return None

    def _unset(self, policy: Policy, params: Iterable[str]) -> list[str]:
        needed = (name for name in params if name not in ("now", "reply"))
        return sorted(name for name in needed if self._given(policy, name) is None)

    def _given(self, policy: Policy, name: str) -> Any:
        """The param of the intent that brought the policy, or else the run's."""
        value = self._intents.get(policy, {}).get("params", {}).get(name)
        return self.run.params.get(name) if value is None else value

    def param(self, policy: Policy, name: str) -> str | None:
        if name == "reply":
            return self.run.reply and self.run.reply.replace("\0", "\ufffd")
        value, kind = self._given(policy, name), policy.params[name]
        return self.run.started_at.isoformat() if value is None else param_text(kind, value)

    @cached_property
    def calls(self) -> str:
        return calls_json(self.run.calls)

    @cached_property
    def results(self) -> str:
        return _jsonb([_call_row(call) | {"result": call.result} for call in self.run.calls])

    @cached_property
    def messages(self) -> str:
        return _jsonb([{"seq": u.seq, "role": u.role, "text": u.text} for u in self.run.messages])

    @cached_property
    def changes(self) -> tuple[str, str]:
        """Raises QueryFailed."""
        return self._log.sent(self.run, self._pending, self.call)

    def writer(self, change: Change) -> Call | None:
        """The call that last wrote a record."""
        record = change.identity
        return self.call if record in self._pending_records else self._writers.get(record)

    @cached_property
    def _pending_records(self) -> set[Hashable]:
        return {change.identity for change in self._pending}

    @cached_property
    def _writers(self) -> dict[Hashable, Call | None]:
        kept = (decision for decision in self.run.decisions if decision.kept)
        return {change.identity: made.call for made in kept for change in made.changes}
