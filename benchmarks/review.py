"""Measure review by a model on recorded runs, blind to their labels.

python -m benchmarks.review export OUT CORPUS... --model NAME [--skip TASK]
python -m benchmarks.review score OUT ANSWERS [--threshold P] [--json]

`export` leaves these in OUT, of which the model may see only the first:

    requests.jsonl   for a Batch endpoint
    labels.json      what each opaque run id stands for
    NAME.ledger      each corpus's ledger entries, so that `score` need not replay
"""

import secrets
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import psycopg
import typer
from rich.console import Console
from rich.table import Table

from benchmarks.corpus import Document, Domain, read_corpus
from benchmarks.player import Options, Replayed, replay
from statewatch.core import jsontext
from statewatch.core.errors import BadInput, StatewatchError
from statewatch.demo.stack import own_the_process, private_stack
from statewatch.ledger import reading

TOGETHER = "together"

command = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@command.command()
def export(
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    corpora: Annotated[list[Path], typer.Argument(help="Each with dialogue and a rules.md.")],
    model: Annotated[str, typer.Option(help="The model that is to answer.")],
    notes: Annotated[
        list[str] | None,
        typer.Option(metavar="CORPUS=FILE", help="More instructions, by the folder's name."),
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="TASK", help="Leave it out.")] = None,
) -> None:
    """Play the runs through a real sidecar, and write the requests. Truncated runs are left out."""
    folders = {folder.resolve().name: folder for folder in corpora}
    instructions = {name: [folder / "rules.md"] for name, folder in folders.items()}
    for name, _, file in (pair.partition("=") for pair in notes or ()):
        if name not in folders:
            raise BadInput(f"--notes names {name!r}, which is none of: {', '.join(folders)}.")
        instructions[name].append(Path(file))
    domains = [domain for folder in corpora for domain in read_corpus(folder)]
    if [domain.name for domain in domains] != list(folders):
        raise BadInput("Give the folder of each domain itself, and no two of one name.")
    if unknown := set(skip or ()) - {str(t["task"]) for each in domains for t in each.tasks}:
        raise BadInput(f"There is no task {min(unknown)} to skip.")
    if out.exists() and any(out.iterdir()):
        raise BadInput(f"{out} is not empty, and the answers to its requests may still be needed.")
    out.mkdir(parents=True, exist_ok=True)

    own_the_process()
    labels, requests = {}, []
    blinded = [_blinded(domain, skip or ()) for domain in domains]
    with replay(blinded, Options(workflow="default", dialogue=True)) as results:
        for result in results:
            name, ledger = result.domain.name, result.database.ledger_url
            result.sidecar.process.stop()  # so that all it has noted is written
            labels |= {run.judged["id"]: _label(name, run) for run in result.runs}
            files = [f"--instructions={path}" for path in instructions[name]]
            lines = _statewatch("review", "export", "--ledger", ledger, "--model", model, *files)
            requests += lines.splitlines(keepends=True)
            (out / f"{name}.ledger").write_bytes(_entries(ledger))
    if len(requests) != len(labels):
        raise BadInput(f"Only {len(requests)} of the {len(labels)} runs have dialogue.")
    (out / "requests.jsonl").write_bytes(b"".join(sorted(requests)))  # by id, so shuffled
    (out / "labels.json").write_bytes(jsontext.dumps(labels, indent=True))
    print(f"{len(requests)} requests are in {out / 'requests.jsonl'}.")


@command.command()
def score(
    out: Annotated[Path, typer.Argument(help="The folder that `export` wrote.")],
    answers: Annotated[Path, typer.Argument(help="The batch's output.")],
    threshold: Annotated[float, typer.Option(help="As for `review import`.")] = 0.5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Import the answers, and count the flags. Exits 1 if a run has no usable answer."""
    if not (out / "labels.json").exists():
        raise BadInput(f"{out} has no labels.json. Give the folder that `export` wrote.")
    labels: dict[str, Document] = jsontext.loads((out / "labels.json").read_bytes())
    corpora = list(dict.fromkeys(label["corpus"] for label in labels.values()))
    own_the_process()
    with private_stack() as stack:
        database = stack.create_database("scoring", "create table unused (id int primary key)")
        ledger = database.ledger_url
        for name in corpora:
            _restore(ledger, (out / f"{name}.ledger").read_bytes())
        _statewatch("review", "import", "--ledger", ledger, f"--threshold={threshold}", answers)
        with reading.connect(ledger) as connection:
            verdicts = {r.id: r.review and r.review.verdict for r in reading.load_runs(connection)}

    figures: dict[str, Counter[str]] = {name: Counter() for name in [*corpora, TOGETHER]}
    for run_id, label in labels.items():
        for group in (label["corpus"], TOGETHER):
            figures[group].update(_counts(label, verdicts.get(run_id)))
    if as_json:
        runs = [{**label, "review": verdicts.get(run_id)} for run_id, label in labels.items()]
        print(jsontext.dumps({"figures": figures, "runs": runs}, indent=True).decode())
    else:
        _show(figures)
    raise typer.Exit(1 if figures[TOGETHER]["unanswered"] else 0)


def _blinded(domain: Domain, skip: Sequence[str]) -> Domain:
    """The sidecar gets no task's name or expected state, and ids that say nothing."""
    tasks = []
    for task in domain.tasks:
        runs = [
            {**run, "id": secrets.token_hex(8), "origin": None}
            | {"source": {"run": run["id"], "task": task["task"]}}
            for run in task["runs"]
            if run["ending"] != "truncated" and str(task["task"]) not in skip
        ]
        tasks.append({**task, "task": None, "expect": None, "ignore": [], "runs": runs})
    return replace(domain, tasks=tasks)


def _label(corpus: str, run: Replayed) -> Document:
    if len(run.judged["calls"]) != len(run.recorded["calls"]) or any(
        played["is_error"] != recorded["is_error"]
        for played, recorded in zip(run.judged["calls"], run.recorded["calls"], strict=True)
    ):
        raise BadInput(f"{run.recorded['source']['run']} could not be played as it was recorded.")
    return {
        "corpus": corpus,
        **run.recorded["source"],
        "state_ok": run.recorded["label"]["state_ok"],
        "writes": bool(run.judged["changes"]),
    }


def _counts(label: Document, verdict: str | None) -> dict[str, int]:
    """A run without a usable answer stays among the runs, unflagged."""
    right, flagged = label["state_ok"], verdict == "suspect"
    return {
        "wrong": int(not right),
        "wrong_flagged": int(not right and flagged),
        "right": int(right),
        "right_flagged": int(right and flagged),
        "right_that_write": int(right and label["writes"]),
        "unanswered": int(verdict in (None, "error")),
    }


def _show(figures: dict[str, Counter[str]]) -> None:
    def share(part: int, whole: int) -> str:
        return f"{part} of {whole}" + (f" ({part / whole:.1%})" if whole else "")

    table = Table("corpus", "wrong flagged", "right flagged", "right that write", "no answer")
    for name, counts in figures.items():
        wrong = share(counts["wrong_flagged"], counts["wrong"])
        right = share(counts["right_flagged"], counts["right"])
        table.add_row(
            name, wrong, right, str(counts["right_that_write"]), str(counts["unanswered"])
        )
    Console(markup=False, highlight=False, emoji=False).print(table)


def _entries(ledger: str) -> bytes:
    with reading.connect(ledger) as connection:
        query = "select body from statewatch.entries where run is not null order by seq"
        return "\n".join(body for (body,) in connection.execute(query)).encode()


def _restore(ledger: str, entries: bytes) -> None:
    with psycopg.connect(ledger, autocommit=True) as connection:
        connection.execute("insert into statewatch.inbox (evidence) values (%s)", [entries])
        reading.catch_up(connection)


def _statewatch(*arguments: str | Path) -> bytes:
    done = subprocess.run([sys.executable, "-m", "statewatch", *arguments], capture_output=True)
    if done.returncode:
        raise BadInput(done.stderr.decode(errors="replace").strip())
    return done.stdout


if __name__ == "__main__":
    try:
        command()
    except StatewatchError as error:
        print(f"review: {error}", file=sys.stderr)
        sys.exit(2)
