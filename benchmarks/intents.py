"""How many recorded runs fail when their intents are known: an upper bound.

python -m benchmarks.intents AIRLINE RETAIL [--json]

Each task's intents are the kinds of change and the record ids of its expected state, with no other
value. A router or classifier that reads the dialogue would get some of them wrong.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from benchmarks.corpus import Document, Domain, read_corpus
from benchmarks.player import Options, Replayed, replay
from statewatch.core import jsontext
from statewatch.core.errors import StatewatchError
from statewatch.demo.stack import own_the_process

PACKS = Path(__file__).parents[1] / "policies"
_ORDER_STATUSES = {
    "cancelled": "cancel_order",
    "return requested": "return_items",
    "exchange requested": "exchange_items",
    "pending (item modified)": "change_items",
}
_ADDRESS = {"address1", "address2", "city", "state", "zip", "country"}
_RESERVATION_COLUMNS = {
    "status": "cancel_trip",
    "flights": "change_flights",
    "total_baggages": "change_bags",
    "passengers": "change_passengers",
}


def _intent(workflow: str, **params: Any) -> Document:
    return {"workflow": workflow, "params": params}


def retail_intents(effects: Sequence[Document]) -> Iterator[Document]:
    payments = Counter(e["key"]["order_id"] for e in effects if e["table"] == "payments")
    for effect in effects:
        if effect["table"] == "users":
            yield _intent("change_default_address")
        elif effect["table"] == "orders":
            if status := effect["values"].get("status"):
                yield _intent(_ORDER_STATUSES[status], **effect["key"])
            if _ADDRESS & effect["values"].keys():
                yield _intent("change_order_address", **effect["key"])
    for order_id, count in payments.items():
        if count > 1:  # a cancellation or a change of items makes one entry
            yield _intent("change_payment", order_id=order_id)


def airline_intents(effects: Sequence[Document]) -> Iterator[Document]:
    for number, effect in enumerate(effects):
        is_reservation = effect["table"] == "reservations"
        if effect["op"] == "insert":
            yield _intent("book_trip" if is_reservation else "compensate", number=number)
        elif is_reservation:
            for column, workflow in _RESERVATION_COLUMNS.items():
                if column in effect["values"]:
                    yield _intent(workflow, **effect["key"])


@dataclass(frozen=True)
class Pack:
    name: str  # its folder, and the workflow of its standing policy
    intents: Callable[[Sequence[Document]], Iterator[Document]]
    params: Mapping[str, Any] = field(default_factory=dict)
    skipped: Sequence[str] = ()  # tasks whose expected state breaks the written rules


AIRLINE = Pack(
    "airline",
    airline_intents,
    {"now": "2024-05-15 15:00:00"},
    [f"airline-{number}" for number in (10, 16, 26, 34, 46)],
)
RETAIL = Pack("store", retail_intents)


def read_domain(folder: Path, pack: Pack) -> Domain:
    """Without the runs that were cut short, whose customers had not said all."""
    domain = read_corpus(folder, pack.skipped)[0]
    tasks = [
        {**task, "runs": [run for run in task["runs"] if run["ending"] != "truncated"]}
        for task in domain.tasks
    ]
    return replace(domain, tasks=tasks)


def play_intents(domain: Domain, pack: Pack) -> list[Replayed]:
    """The intents come with `finish`, and no standing policy applies."""
    policies = [PACKS / pack.name / "intents.yaml"]
    options = Options(policies=policies, workflow="chat", intents=lambda e: list(pack.intents(e)))
    with replay([domain], options) as [result]:
        return result.runs


def measure(domain: Domain, pack: Pack) -> Document:
    standing = Options(False, [PACKS / pack.name / "policy.yaml"], pack.name, pack.params)
    with replay([domain], standing) as [result]:
        pairs = list(zip(play_intents(domain, pack), result.runs, strict=True))
    figures = {}
    for label, state_ok in (("wrong", False), ("right", True)):
        runs = [pair for pair in pairs if pair[0].recorded["label"]["state_ok"] == state_ok]
        figures[label] = {
            "runs": len(runs),
            "writing": sum(any(c["writes"] for c in run.recorded["calls"]) for run, _ in runs),
            "intents": sum(by_intents.caught for by_intents, _ in runs),
            "rules": sum(by_rules.caught for _, by_rules in runs),
            "either": sum(any(run.caught for run in pair) for pair in runs),
            "unjudged": sum(any(run.unjudged for run in pair) for pair in runs),
        }
    return figures


def _show(figures: Mapping[str, Document]) -> None:
    titles = ("runs", "that write", "by intents", "by rules", "by either", "unjudged")
    table = Table("corpus", "label", *titles)
    for corpus, by_label in figures.items():
        for label, counts in by_label.items():
            table.add_row(corpus, label, *map(str, counts.values()))
    title = "Runs flagged. The intents are taken from the expected state: an upper bound."
    Console(markup=False, highlight=False).print(title, table)


def main(
    airline: Annotated[Path, typer.Argument(help="The airline corpus.")],
    retail: Annotated[Path, typer.Argument(help="The retail corpus.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Count the recorded runs that intents flag, and those that the standing rules do."""
    domains = read_domain(airline, AIRLINE), read_domain(retail, RETAIL)
    own_the_process()
    figures = {"airline": measure(domains[0], AIRLINE), "retail": measure(domains[1], RETAIL)}
    if as_json:
        print(jsontext.dumps({"upper_bound": True, **figures}, indent=True).decode())
    else:
        _show(figures)


if __name__ == "__main__":
    command = typer.Typer(
        add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    command.command()(main)
    try:
        command()
    except StatewatchError as error:
        print(f"intents: {error}", file=sys.stderr)
        sys.exit(2)
