"""The tool `statewatch_check`, with which an agent asks what its run still owes."""

from statewatch.core.model import Run

NAME = "statewatch_check"
TOOL = {
    "name": NAME,
    "description": (
        "Compares what this job has changed so far with what it is required to change, and lists "
        "what is missing, wrong or extra. Call it before you say that the job is done. "
        "It changes nothing."
    ),
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True},
}
NO_RUN = "statewatch: the check failed, because this request names no run."
_LISTED = 50


def describe(run: Run) -> str:
    if run.verdict == "pass":
        return "statewatch: the run passes. It owes nothing."
    if run.verdict == "unchecked":
        return "statewatch: no policy applies to this run, so nothing was checked."
    lines = [f"- {finding.kind} ({finding.rule}): {finding.message}" for finding in run.findings]
    lines += [f"- not checked: {error.message}" for error in run.errors]
    if len(lines) > _LISTED:
        lines[_LISTED:] = [f"- and {len(lines) - _LISTED} more"]
    state = "would fail if it ended now" if run.findings else "cannot be judged"
    return "\n".join([f"statewatch: the run {state}.", *lines])
