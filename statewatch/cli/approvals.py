"""`statewatch approvals`"""

import sys
from typing import Annotated

import typer

from statewatch.cli import _ledger as options
from statewatch.cli._shared import JsonOption, LedgerOption, print_json

IdArgument = Annotated[str, typer.Argument(metavar="ID", help="The approval's id.")]
ReasonOption = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Why. It is recorded, and may reach the agent.")
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Answer commits and calls that await approval.", no_args_is_help=True)
    group.command("list")(list_approvals)
    group.command("approve")(approve)
    group.command("deny")(deny)
    app.add_typer(group, name="approvals")


def list_approvals(
    ledger: LedgerOption,
    everything: Annotated[bool, typer.Option("--all", help="Also answered and expired.")] = False,
    limit: options.LimitOption = 100,
    full: options.FullOption = False,
    as_json: JsonOption = False,
) -> None:
    """List the requests that are waiting, with the rows and arguments that were attempted."""
    from statewatch.cli import _ledger_text
    from statewatch.core.documents import change_document
    from statewatch.core.redaction import Redaction
    from statewatch.ledger import approvals, reading

    documents = []
    with reading.connect(ledger, seal=False) as connection:
        most = limit + 1 if limit else sys.maxsize
        requests = approvals.list_approvals(connection, None if everything else "pending", most)
        options.at_most(requests, limit)
        for request in requests:
            attempt = approvals.attempt_of(connection, request)
            if not as_json:
                attempted = _ledger_text.attempt_lines(attempt, full)
                options.print_lines([*_ledger_text.approval_lines(request), *attempted, ""])
                continue
            call = attempt.decision.call if attempt else None
            changes = attempt.decision.changes if attempt else ()
            documents.append(
                {
                    **request._asdict(),
                    "tool": call and call.tool,
                    "arguments": call and call.arguments,
                    "changes": [change_document(change, Redaction()) for change in changes],
                    "covered": [change_document(change, Redaction()) for change in attempt.asked]
                    if attempt and attempt.divided
                    else None,
                }
            )
    if as_json:
        print_json(documents)
    elif not requests:
        typer.echo("There are no approvals." if everything else "Nothing is waiting for approval.")


def approve(
    approval_id: IdArgument,
    ledger: LedgerOption,
    by: options.ByOption = None,
    reason: ReasonOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let the rows or the call that the rule selected through, once."""
    _decide(ledger, approval_id, True, by, reason, as_json)


def deny(
    approval_id: IdArgument,
    ledger: LedgerOption,
    by: options.ByOption = None,
    reason: ReasonOption = None,
    as_json: JsonOption = False,
) -> None:
    """Refuse what awaits approval. A retry is told so until the answer expires."""
    _decide(ledger, approval_id, False, by, reason, as_json)


def _decide(
    ledger: str, approval_id: str, yes: bool, by: str | None, reason: str | None, as_json: bool
) -> None:
    from statewatch.cli import _ledger_text
    from statewatch.ledger import approvals, reading

    who = options.person(by)
    with reading.connect(ledger, seal=False) as connection:
        request = approvals.decide(connection, approval_id, approve=yes, by=who, reason=reason)
    if as_json:
        print_json(request._asdict())
    else:
        options.print_lines(_ledger_text.approval_lines(request))
