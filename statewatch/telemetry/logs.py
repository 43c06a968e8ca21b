"""JSON lines on stderr. They name runs, rules and tables, and never hold what was in them."""

import logging
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
from structlog.typing import EventDict, ExcInfo, Processor

from statewatch.core import jsontext
from statewatch.core.model import Call, Decision, Finding, Run, Unjudged
from statewatch.policy import PolicySet
from statewatch.runs.ports import Listener

_URL_PASSWORD = re.compile(r"(://[^\s:/@]*):[^\s/]*@")
_LONGEST_NAME = 200


def configure_logging(level: str) -> None:
    """Send statewatch's log, its libraries' logs and Python's warnings to stderr as JSON."""
    threshold = logging.getLevelNamesMapping()[level.upper()]
    describe = partial(_describe_exception, with_message=threshold == logging.DEBUG)
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.ExceptionRenderer(describe),
        _render,
    ]
    structlog.configure(
        processors=[structlog.contextvars.merge_contextvars, *processors],
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.add_logger_name],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *processors],
        )
    )
    # Below `warning`, libraries quote URLs and payloads. sqlglot's warnings quote SQL literals.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.getLogger("sqlglot").setLevel(logging.ERROR)
    logging.captureWarnings(True)


class _Stderr:
    """A logger whose failure, such as a closed pipe, cannot fail a commit."""

    def msg(self, line: str) -> None:
        with suppress(OSError, ValueError):
            sys.stderr.write(line + "\n")

    debug = info = warning = error = critical = exception = msg


def _describe_exception(info: ExcInfo, *, with_message: bool) -> str:
    """A traceback. The exception's own message can quote a row, so only `debug` shows it."""
    kind, error, frames = info
    if with_message:
        return "".join(traceback.format_exception(kind, error, frames))
    lines = ["Traceback (most recent call last):\n", *traceback.format_tb(frames)]
    return "".join(lines) + getattr(kind, "__name__", "")


def _render(_logger: Any, _method: str, event: EventDict) -> str:
    fields = {"event": event.pop("event", None), **event}
    return jsontext.dumps(_plain(fields)).decode()


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return [_plain(item) for item in value]
    return _URL_PASSWORD.sub(r"\1:***@", str(value))


class LogListener(Listener):
    """One line for each thing that an operator may look for. Routine traffic is `debug`."""

    def __init__(self) -> None:
        self._log = structlog.get_logger().bind()
        self._debug = self._log.is_enabled_for(logging.DEBUG)

    def policies_loaded(self, policies: PolicySet) -> None:
        modes = {policy.name: policy.mode for policy in policies.policies}
        self._log.info("policies loaded", policies=modes, digest=policies.digest)

    def run_opened(self, run: Run) -> None:
        if run.origin in ("api", "implicit"):
            self._log.info("run opened", **_about(run), policies=list(run.policies))

    def call_finished(self, run: Run, call: Call) -> None:
        self._log.info(
            "call finished",
            **_about(run),
            call=call.id,
            tool=call.tool[:_LONGEST_NAME],
            outcome=call.outcome,
        )

    def decided(self, run: Run, decision: Decision) -> None:
        routine = decision.decision == "allowed"
        if routine and not self._debug:
            return
        (self._log.debug if routine else self._log.warning)(
            f"{decision.subject} decided",
            **_about(run),
            call=decision.call.id if decision.call else None,
            decision=decision.decision,
            kept=decision.kept,
            changes=len(decision.changes),
            findings=_findings(decision.findings),
            errors=_errors(decision.errors),
            approvals=[approval.id for approval in decision.approvals],
        )

    def run_ended(self, run: Run) -> None:
        if run.verdict in ("fail", "error"):
            write = self._log.warning
        elif run.origin in ("api", "implicit"):
            write = self._log.info
        elif self._debug:
            write = self._log.debug
        else:
            return
        write(
            "run ended",
            **_about(run),
            ending=run.ending,
            verdict=run.verdict,
            silent=run.silent,
            committed=run.committed,
            rehearse=run.rehearse,
            findings=_findings(run.findings),
            errors=_errors(run.errors),
            warnings=sorted({f"{each.server}: {each.kind}" for each in run.warnings}),
        )


def _about(run: Run) -> dict[str, str]:
    fields = {"run": run.id, "workflow": run.workflow[:_LONGEST_NAME]}
    if run.trace_id:
        fields["trace_id"] = run.trace_id
    return fields


def _findings(findings: Iterable[Finding]) -> list[dict[str, str | None]]:
    distinct = dict.fromkeys((f.kind, f.policy, f.rule, f.table) for f in findings)
    return [dict(zip(("kind", "policy", "rule", "table"), row, strict=True)) for row in distinct]


def _errors(errors: Iterable[Unjudged]) -> list[dict[str, str | None]]:
    distinct = dict.fromkeys((error.policy, error.rule, error.sqlstate) for error in errors)
    return [dict(zip(("policy", "rule", "sqlstate"), row, strict=True)) for row in distinct]
