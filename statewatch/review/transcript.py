"""What the model is shown of a run.

Its task, its `expect`, its intents and the policies' findings are left out, so that the review
is a second opinion and not an echo.
"""

from collections.abc import Collection
from typing import Any

from statewatch.core import jsontext
from statewatch.core.documents import change_document
from statewatch.core.model import Call, Ending, Run
from statewatch.core.records import Change
from statewatch.core.redaction import Redaction
from statewatch.review.shortening import Excerpt, RunPart

_ENDINGS: dict[Ending | None, str] = {
    None: "It is still open.",
    "completed": "The agent ended it as completed.",
    "handoff": "The agent handed it off to a person.",
    "truncated": "It was cut short.",
    "error": "It ended in an error.",
    "idle": "It ended when nothing more was said.",
    "abandoned": "It was abandoned.",
}


def parts(run: Run, tables: Collection[str]) -> list[RunPart]:
    changes = [_change(change) for change in run.changes]
    # A dialogue that has the tools' replies need not be told twice.
    in_full = not any(message.role == "tool" for message in run.messages)
    calls = [_call(call, in_full) for call in run.calls]
    return [
        RunPart("The run", _facts(run, tables)),
        RunPart("Dialogue", _dialogue(run)),
        RunPart("Tool calls", calls or [Excerpt("None was recorded.", "")]),
        RunPart("Net changes", changes or [Excerpt("No record was changed.", "")]),
    ]


def _facts(run: Run, tables: Collection[str]) -> list[Excerpt]:
    summary = f"It began at {run.started_at:%Y-%m-%d %H:%M %Z}. {_ENDINGS[run.ending]}"
    if run.ending and run.changes and not run.committed:
        summary += " Its changes were rolled back afterwards; judge them as if they stood."
    if run.warnings or any(error.policy is None for error in run.errors):
        summary += " It may have made changes that were not recorded."
    facts = [Excerpt(summary, "")]
    if run.params:
        facts.append(Excerpt("Its parameters:", _json(run.params)))
    if tables:
        facts.append(Excerpt("Changes are recorded in these tables:", ", ".join(sorted(tables))))
    return facts


def _dialogue(run: Run) -> list[Excerpt]:
    excerpts = [Excerpt(f"{message.role}:", message.text) for message in run.messages]
    if run.dialogue_cut:
        excerpts.append(Excerpt("[a part of the dialogue was not recorded, and is left out]", ""))
    if run.reply and not any(run.reply in message.text for message in run.messages[-1:]):
        excerpts.append(Excerpt("assistant, at the end:", run.reply))
    return excerpts


def _call(call: Call, in_full: bool) -> Excerpt:
    lines = [call.tool]
    if in_full:
        lines.append(f"arguments: {_json(call.arguments)}")
        if call.result_kept:
            lines.append(f"result: {_json(call.result)}")
        if call.error:
            lines.append(f"error: {call.error}")
    state = "failed" if call.is_error else "succeeded" if call.ended_at else "has no known outcome"
    return Excerpt(f"Call {call.seq} {state}:", "\n".join(lines))


def _change(change: Change) -> Excerpt:
    document = change_document(change, Redaction())
    before, after = document["before"], document["after"]
    lines = [f"{document['table']} {_json(document['key'])}"]
    if change.op == "update":
        changed = change.changed_columns()
        lines += [f"{name}: {_json(before[name])} -> {_json(after[name])}" for name in changed]
        shown = {*changed, *document["key"]}
        if rest := {name: value for name, value in after.items() if name not in shown}:
            lines.append(f"(unchanged: {_json(rest)})")
    else:
        row = after or before
        lines += [f"{name}: {_json(row[name])}" for name in row if name not in document["key"]]
    return Excerpt(f"{change.op}:", "\n".join(lines))


def _json(value: Any) -> str:
    return jsontext.dumps(value).decode()
