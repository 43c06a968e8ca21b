"""Giving each change to one of the rules that ask for it, where it cannot serve them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from statewatch.core.records import Change
from statewatch.policy.bound import BoundRule, Fault
from statewatch.policy.rules import Rule


class Selected(NamedTuple):
    bound: BoundRule
    change: Change
    faults: Sequence[Fault]


@dataclass(eq=False)
class Demand:
    """One repetition of an `expect` or `allow` rule."""

    rule: Rule
    selected: dict[int, Selected]  # by the id of the change; sharing removes what goes elsewhere
    intent: int | None = None

    def fits(self, record: int) -> bool:
        return record in self.selected and not self.selected[record].faults


def share_among_peers(peers: Sequence[Demand]) -> None:
    for record, owner in _owners(peers).items():
        for demand in peers:
            if demand is not owner:
                demand.selected.pop(record, None)


def share_among_intents(demands: Sequence[Demand]) -> None:
    """An insert or a call counts for one intent. A record that was there may serve several."""
    counted = [demand for demand in demands if demand.rule.is_counted]
    for record, owner in _owners(_without_echoes(counted)).items():
        for demand in counted:
            if demand.intent != owner.intent:
                demand.selected.pop(record, None)
    for demand in demands:
        _give_way(demand, demands)


def _without_echoes(demands: Sequence[Demand]) -> list[Demand]:
    """Rules of one intent that select the same changes speak of the same thing, unless peers."""
    distinct: dict[object, Demand] = {}
    for demand in sorted(demands, key=lambda demand: -demand.rule.least):
        same = demand if demand.rule.peers else (demand.intent, frozenset(demand.selected))
        distinct.setdefault(same, demand)
    return list(distinct.values())


def _give_way(demand: Demand, demands: Sequence[Demand]) -> None:
    """What another intent asked for is no surplus, nor does it break what is merely allowed."""
    rule, selected = demand.rule, demand.selected
    owed = [d for d in demands if d.intent != demand.intent and d.rule.section == "expect"]
    for record in sorted(selected, key=demand.fits):
        is_surplus = rule.most is not None and len(selected) > rule.most
        is_misfit = rule.section == "allow" and not demand.fits(record)
        if (is_surplus or is_misfit) and any(other.fits(record) for other in owed):
            del selected[record]


def _owners(demands: Sequence[Demand]) -> Mapping[int, Demand]:
    """The demand that each insert goes to, such that as many as possible are met."""
    changes = {
        record: one.change
        for demand in demands
        for record, one in demand.selected.items()
        if one.change.before is None
    }
    inserts = sorted(changes, key=lambda record: repr(changes[record].row))
    owner: dict[int, Demand] = {}
    taken: dict[Demand, list[int]] = {demand: [] for demand in demands}

    def give(demand: Demand, record: int) -> None:
        if record in owner:
            taken[owner[record]].remove(record)
        owner[record] = demand
        taken[demand].append(record)

    def place(record: int, room: Mapping[Demand, int], tried: set[Demand]) -> bool:
        """Find a demand that the insert satisfies, moving another on if that makes room."""
        fitting = [demand for demand in demands if demand not in tried and demand.fits(record)]
        tried.update(fitting)
        for demand in sorted(fitting, key=lambda demand: len(taken[demand]) >= room[demand]):
            others = list(taken[demand])
            if len(others) < room[demand] or any(place(one, room, tried) for one in others):
                give(demand, record)
                return True
        return False

    least = {demand: demand.rule.least for demand in demands}
    most = {d: len(inserts) if d.rule.most is None else d.rule.most for d in demands}
    for room in (least, most):
        for record in [record for record in inserts if record not in owner]:
            place(record, room, set())
    for record in [record for record in inserts if record not in owner]:
        # What is left is a wrong try at an insert that is still owed, or else one too many.
        def distance(demand: Demand, record: int = record) -> tuple[bool, int]:
            return len(taken[demand]) >= least[demand], len(demand.selected[record].faults)

        give(min((demand for demand in demands if record in demand.selected), key=distance), record)
    return owner
