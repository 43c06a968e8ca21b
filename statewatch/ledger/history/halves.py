"""An update of a key, or of a row that has none, is recorded as a delete and an insert."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from statewatch.core.model import Decision
from statewatch.core.records import Change, Table

_VERB = re.compile(r"(?i)\b(?:insert|delete|(?<!for )update)\b")


class Halves:
    """Which delete and which insert of one commit and table are probably one record."""

    def __init__(self, decision: Decision, table: Table) -> None:
        self.other: dict[int, int] = {}  # by their places among the decision's changes
        self.unpaired: set[int] = set()  # may be a half, of who knows which record
        changes = decision.changes
        own = [at for at, each in enumerate(changes) if each.table is table and each.op != "update"]
        verbs = {verb.lower() for text in decision.statements for verb in _VERB.findall(text)}
        if len({changes[at].op for at in own}) < 2 or verbs == {"insert", "delete"}:
            return
        only_updates = verbs == {"update"}
        if len(own) == 2 and "update" in verbs and "delete" not in verbs:
            self._pair(own, changes)
        alike = defaultdict(list)
        for at in own if table.key else ():
            if (rest := _beside_key(changes[at])) or only_updates:
                alike[rest].append(at)
        for places in alike.values():
            self._pair(places, changes)
        if not verbs >= {"insert", "delete"}:  # else its statements account for both
            self.unpaired = set(own) - self.other.keys()

    def _pair(self, places: Sequence[int], changes: Sequence[Change]) -> None:
        if sorted(changes[at].op for at in places) == ["delete", "insert"]:
            self.other |= dict(zip(places, reversed(places), strict=True))


def _beside_key(change: Change) -> Hashable:
    table = change.table
    return tuple(
        text
        for column, text in zip(table.columns, change.row, strict=True)
        if not (column.generated or column.name in table.key)
    )
