"""What is left of an entry once its run is erased. All that is not listed here goes.

Where a reader needs a key, its value is replaced, so that an erased run is read as any other.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.records import Change
from statewatch.ledger.format import COLUMNS, ERASED_FORMAT, ascii_json
from statewatch.ledger.rows import decode_changes

# For each key that stays: what becomes of its value, or what stays of the object or objects there.
_Kept = Mapping[str, "Callable[[Any], Any] | _Kept"]


def _whole(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, lambda value: value)


def _blank(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, lambda value: None if value is None else "(erased)")


_HEAD = _whole(
    *(*COLUMNS, "sidecar", "committed", "opens", "intents"),
    *("review", "resolution", "raised_by", "mistaken", "login"),
)
_FINDING = _whole("kind", "policy", "rule", "table", "column", "tool", "irreversible")
_JUDGED = {
    "findings": _FINDING | _blank("message"),
    "errors": _whole("policy", "rule", "sqlstate") | _blank("message"),
}
_CALL = {
    **_whole("id", "seq", "tool", "started_at", "ended_at"),
    **_whole("is_error", "outcome", "retryable", "decision", "sqlstates"),
    **_blank("error", "refusal"),
    **_JUDGED,
    "arguments": lambda _: {},
}
_DATA: _Kept = {
    **_whole("policies", "policy_digest"),
    "run": _whole(
        *("id", "agent", "workflow", "origin", "started_at", "task", "model"),
        *("policies", "policy_digest", "policy_set", "rehearse", "per_run", "settle_seconds"),
    ),
    "call": _CALL,
    "decision": {
        **_whole("id", "subject", "at", "decision", "kept", "committed", "policy_digest"),
        **_whole("by_guest", "inexact_rules"),
        **_blank("told"),
        **_JUDGED,
        "statements": lambda _: [],
        "call": _CALL,
        "needs": _whole("policy", "rule") | _blank("fingerprint", "summary"),
        "approvals": _whole("id", "policy", "rule", "state") | _blank("reason"),
    },
    "end": {
        **_whole("at", "committed"),
        **_JUDGED,
        "warnings": _whole("kind", "server", "tool") | _blank("message"),
    },
    # It has to match its row of `statewatch.approvals`, as `statewatch.erase` leaves that.
    "approval": {
        **_whole("id", "agent", "policy", "rule", "run", "workflow", "state", "used_by"),
        **_whole("requested_at", "seconds", "expires_at", "decided_at", "decided_by"),
        **_blank("fingerprint", "summary", "reason"),
    },
    "review": {
        **_whole("verdict", "model", "prompt_version", "p_wrong", "at", "messages"),
        **_whole("shortened", "dialogue_hidden", "run_had_ended", "input_tokens", "output_tokens"),
        **_blank("error"),
        "findings": _whole("kind") | _blank("message"),
    },
    "undo": {
        **_whole("by", "login", "database", "records", "tables", "partial", "ignored", "triggers"),
        **_blank("reason"),
    },
    "resolution": _whole("outcome", "by", "at", "raised_by", "mistaken") | _blank("reason"),
}


def remains_of(body: str, erasure: Document) -> str:
    """Keys keep their order, on which some conditions in SQL rest."""
    entry = jsontext.loads(body)
    data = _pared(entry["data"], _DATA) | {"erasure": erasure}
    if "rows" in entry["data"]:
        data["counts"] = counts(decode_changes(entry["data"]))
    text = jsontext.dumps({"format": ERASED_FORMAT, **_pared(entry, _HEAD), "data": data})
    return (ascii_json(text) if body.isascii() else text).decode()


def counts(changes: Iterable[Change]) -> list[Document]:
    counted = Counter((change.table.name, change.op) for change in changes)
    return [{"table": table, "op": op, "records": n} for (table, op), n in sorted(counted.items())]


def _pared(value: Any, kept: _Kept) -> Any:
    if isinstance(value, list):
        return [_pared(item, kept) for item in value]
    if not isinstance(value, dict):
        return None
    rules = ((name, kept[name]) for name in value if name in kept)
    return {n: rule(value[n]) if callable(rule) else _pared(value[n], rule) for n, rule in rules}
