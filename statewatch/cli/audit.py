"""`statewatch audit`"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from statewatch.cli import _erasing
from statewatch.cli import _ledger as options
from statewatch.cli._shared import JsonOption, LedgerOption, print_json
from statewatch.core.errors import BadInput

if TYPE_CHECKING:
    from statewatch.ledger.walk import Report


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


class RulingChoice(StrEnum):
    ALLOWED = "allowed"
    BLOCKED = "blocked"
    WOULD_BLOCK = "would_block"
    HELD = "held"
    ERROR = "error"


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Verify, export, prune and erase from the ledger.", no_args_is_help=True
    )
    for command in (verify, export, prune, _erasing.erase, index, keygen):
        group.command()(command)
    app.add_typer(group, name="audit")


def verify(
    file: Annotated[
        Path | None, typer.Argument(help="A JSON Lines export to verify instead of the ledger.")
    ] = None,
    ledger: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The ledger to verify (default: STATEWATCH_LEDGER), or to compare FILE with.",
        ),
    ] = None,
    checkpoint: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT|FILE", help="An earlier checkpoint, or a log that holds some."),
    ] = None,
    public_key: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="The key with which checkpoints must be signed."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that nothing was altered. If anything was, name the first entry and exit 1."""
    from statewatch.ledger import checkpoints, offline, reading, verifying, walk

    trust = walk.Trust(
        {found for given in checkpoint or () for found in checkpoints.read_checkpoints(given)},
        [checkpoints.load_public_key(path) for path in public_key or ()],
    )
    url = ledger or (None if file else os.environ.get("STATEWATCH_LEDGER"))
    with (
        reading.connect(url, seal=False) if url else nullcontext() as connection,
        options.progress("Verifying") as progress,
    ):
        if file:
            report = offline.verify_export(file, trust, ledger=connection, progress=progress)
        elif connection:
            report = verifying.verify_ledger(connection, trust, progress=progress)
        else:
            raise BadInput("Say what to verify: --ledger URL, or the file of an export.")
    _print_report(report, as_json)
    raise typer.Exit(0 if report.ok else 1)


def export(
    ledger: LedgerOption,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: stdout.")
    ] = None,
    form: Annotated[
        Format | None, typer.Option("--format", help="Default: jsonl, or csv for a FILE.csv.")
    ] = None,
    since: options.SinceOption = None,
    until: options.UntilOption = None,
    agent: options.AgentOption = None,
    workflow: options.WorkflowOption = None,
    decision: Annotated[RulingChoice | None, typer.Option(help="Only these decisions.")] = None,
    rule: options.RuleOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Write entries as JSON Lines, which verify offline, or as CSV for a spreadsheet."""
    from statewatch.ledger import exporting, reading

    if as_json and form is Format.CSV:
        raise BadInput("Give either --json or --format csv.")
    named_csv = output is not None and output.suffix.lower() == ".csv" and not as_json
    which = reading.Filter(
        *(options.moment(since), options.moment(until), agent, workflow, rule),
        decision=decision.value if decision else None,
    )
    with (
        reading.connect(ledger) as connection,
        _replacing(output) if output else nullcontext(sys.stdout.buffer) as file,
        options.progress("Exporting", hidden=file.isatty()) as progress,
    ):
        as_csv = form is Format.CSV if form else named_csv
        count = exporting.export(connection, file, which, as_csv=as_csv, progress=progress)
    if output:
        typer.echo(f"Wrote {count:,} entries to {output}.", err=True)


def prune(
    ledger: LedgerOption,
    before: Annotated[
        str,
        typer.Option(
            "--before", "--older-than", metavar="TIME", help="An age such as 90d, or a date."
        ),
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the entries.")] = False,
    check: Annotated[
        bool, typer.Option("--verify/--no-verify", help="Prune only a ledger that verifies.")
    ] = True,
    as_json: JsonOption = False,
) -> None:
    """Remove old entries for good. The cut is recorded, and what remains still verifies."""
    from statewatch.ledger import pruning, reading, verifying
    from statewatch.ledger.times import parse_time

    cutoff = parse_time(before)
    with reading.connect(ledger) as connection:
        if check and not dry_run:
            with options.progress("Verifying") as progress:
                report = verifying.verify_ledger(connection, progress=progress)
            if not report.ok:
                _print_report(report, as_json)
                typer.echo("Nothing was pruned. --no-verify prunes all the same.", err=True)
                raise typer.Exit(1)
        pruned = pruning.prune(connection, cutoff, dry_run=dry_run)
        if not dry_run and not pruning.seal_prunes(connection):
            typer.echo(
                "The ledger is full until it is vacuumed. Wait for autovacuum, or run as its "
                "owner: VACUUM statewatch.entries",
                err=True,
            )
    if as_json:
        stopped = {"cause": pruned.cause, "run": pruned.run, "message": pruned.why}
        counts = {"pruned": pruned.entries, "unresolved": pruned.unresolved}
        print_json({**counts, "before": cutoff, "dry_run": dry_run, "stopped": stopped})
    else:
        did = "Would prune" if dry_run else "Pruned"
        typer.echo(f"{did} {pruned.entries:,} entries from before {cutoff:%Y-%m-%d %H:%M:%S} UTC.")
        typer.echo(pruned.why)
        if pruned.unresolved:
            typer.echo(f"Runs among them that nobody has resolved: {pruned.unresolved:,}.")


def index(
    ledger: LedgerOption,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Discard it, and begin anew.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Bring the index up to date, by which records and runs are found."""
    from statewatch.ledger import index as search_index
    from statewatch.ledger import reading

    with reading.connect(ledger) as connection, options.progress("Indexing") as progress:
        connection.execute("set statement_timeout = 0")
        if rebuild:
            search_index.forget(connection)
        left = search_index.catch_up(connection, progress)
    if as_json:
        print_json({"rebuilt": rebuild, "left": left})
    elif left:
        typer.echo(f"{left:,} entries are not indexed: the ledger is read-only or full.")
    else:
        typer.echo("The index is up to date.")
    raise typer.Exit(1 if left else 0)


def keygen(path: Annotated[Path, typer.Argument(help="Where to write the private key.")]) -> None:
    """Make an Ed25519 key pair for signing checkpoints."""
    from statewatch.ledger.checkpoints import write_key_pair

    public_path = write_key_pair(path)
    typer.echo(f"{path}: the private key, for the sidecars' `signing_key`")
    typer.echo(f"{public_path}: the public key, for `audit verify --public-key`")


def _print_report(report: "Report", as_json: bool) -> None:
    if as_json:
        print_json({"ok": report.ok, **asdict(report)})
    elif not report.ok:
        typer.echo(f"FAILED. {report.problem}")
    elif not report.entries and report.unsealed:
        typer.echo(
            f"Nothing was checked: all {report.unsealed:,} writes still wait to be sealed. "
            "If a sidecar is running, statewatch doctor says why."
        )
    elif not report.entries:
        typer.echo("OK. The ledger has no sealed entries yet.")
    else:
        lines = [
            f"OK. {report.entries:,} entries are intact, from {report.first} to {report.last}."
        ]
        lines += report.notes
        lines.append(
            f"A checkpoint or key from outside vouches for {report.vouched_for:,} of them."
            if report.vouched_for
            else "Without a --checkpoint or --public-key, a chain rewritten whole would pass too."
        )
        if report.unsealed:
            lines.append(f"{report.unsealed:,} writes are not sealed yet, and were not checked.")
        to_keep = report.full_checkpoint or report.checkpoint
        options.print_lines([*lines, f"Checkpoint to keep: {to_keep}"])


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole. A device is written as it is."""
    target = path.resolve()
    direct = path.exists() and not path.is_file()
    partial = path if direct else target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            try:
                yield file
                file.flush()
                if not direct:
                    partial.replace(target)
            finally:
                if not direct:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
