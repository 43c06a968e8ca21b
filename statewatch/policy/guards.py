"""`require`, `approve` and `lock`: the rules that look at changes and calls one by one."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Sequence
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from statewatch.core import jsontext, values
from statewatch.core.errors import QueryFailed
from statewatch.core.model import ApprovalNeed, now
from statewatch.core.records import Change, Row
from statewatch.core.redaction import Redaction
from statewatch.policy import statements
from statewatch.policy.bound import BoundRule, Fault
from statewatch.policy.facts import CALLS
from statewatch.policy.inquiry import Groups, Inquiry
from statewatch.policy.rulebook import Binding
from statewatch.policy.rules import Rule
from statewatch.policy.wording import capped, record_order

Breach = tuple[Change | None, Fault]
_FRACTION = re.compile(r"-?\d+\.\d+")


def word_breaches(inquiry: Inquiry, rule: Rule, breaches: Sequence[Breach]) -> None:
    """A `for_each` may find one fault many times; equal rows of a keyless table are distinct."""
    distinct = {(id(change), fault): (change, fault) for change, fault in breaches}

    def order(breach: Breach) -> Any:
        change, fault = breach
        return record_order(change) if change else [], fault.position or 0, fault.expected or ""

    def word(breach: Breach) -> Any:
        return inquiry.wording.wrong(rule, *breach)

    inquiry.judgement.findings += capped(list(distinct.values()), order, word)


class Guards:
    def __init__(self, inquiry: Inquiry, redaction: Redaction, each: Callable[[], Groups]) -> None:
        self._inquiry, self._redaction = inquiry, redaction
        self._each = each  # what a `for_each` picks from
        self._breaches: dict[Rule, list[Breach]] = {}
        self._approvals: dict[tuple[Binding, Rule], dict[int, Change]] = {}
        self._locks: set[str] = set()
        self._locking: set[Rule] = set()

    def judge(self, binding: Binding, bound: BoundRule, changes: Sequence[Change]) -> None:
        rule, subjects = bound.rule, bound.candidates(changes)
        if not subjects or not self._inquiry.can_judge(rule, bound):
            return
        selects_by_sql = bound.needs_sql or rule.conditional
        if rule.section == "approve":
            if selects_by_sql:
                self._ask(binding, rule, bound, subjects, only_faulty=False)
            else:
                self._approvals.setdefault((binding, rule), {}).update({id(c): c for c in subjects})
            return
        if not selects_by_sql and not bound.compared and (rule.forbids or not rule.check):
            answer = ("t" if rule.forbids else None,)
            found = [(c, fault) for c in subjects for fault in bound.faults(c, answer)]
            if found:
                self._breaches.setdefault(rule, []).extend(found)
            return
        if (bound.values or bound.compared) and (
            suspects := [change for change in subjects if bound.faults(change)]
        ):
            self._ask(binding, rule, bound, suspects, only_faulty=False)
        if rule.check or bound.compared:
            self._ask(binding, rule, bound, subjects, only_faulty=True)

    def screen(
        self, binding: Binding, bounds: tuple[BoundRule, ...], changes: Sequence[Change]
    ) -> None:
        """Judge many rules with one query, and one by one only if that is not content."""
        if not (subjects := bounds[0].candidates(changes)):
            return

        def one_by_one() -> None:
            for bound in bounds:
                self.judge(binding, bound, subjects)

        statement = binding.once(("screen", bounds), partial(statements.screening, bounds))
        # A deleted record fails a `computed` whatever SQL makes of it.
        deleted = any(b.compared for b in bounds) and any(c.after is None for c in subjects)
        if (
            deleted
            or self._inquiry.blind
            or self._inquiry.facts.lack(bounds[0].rule.policy, statement)
        ):
            one_by_one()
        else:
            self._inquiry.screen(statement, subjects, one_by_one)

    def judge_assertion(self, binding: Binding, rule: Rule) -> None:
        if self._inquiry.can_judge(rule):
            self._ask(binding, rule, None, (), only_faulty=True)

    def _ask(
        self,
        binding: Binding,
        rule: Rule,
        bound: BoundRule | None,
        subjects: Sequence[Change],
        only_faulty: bool,
    ) -> None:
        def read(each: Sequence[Change], rows: list[Row]) -> None:
            for number, instance, *answer in rows:
                if not bound:  # an assertion: it is about its `for_each` record or row, if any
                    record = each[int(instance or 0) - 1] if each else None
                    breach = (record, Fault(None, None if each else instance))
                    self._breaches.setdefault(rule, []).append(breach)
                    continue
                change = subjects[int(number or 0) - 1]
                if rule.section == "approve":
                    self._approvals.setdefault((binding, rule), {})[id(change)] = change
                else:
                    faults = bound.faults(change, tuple(answer))
                    self._breaches.setdefault(rule, []).extend((change, f) for f in faults)

        for tie, each in self._inquiry.each_parts(binding, rule, self._each):
            build = partial(statements.selected, rule, bound, tie, only_faulty)
            statement = binding.once(("selected", bound or rule, tie, only_faulty), build)
            self._inquiry.ask(rule, statement, partial(read, each), subjects, each)

    def find_locks(
        self, binding: Binding, rule: Rule, bound: BoundRule | None, changes: Sequence[Change]
    ) -> None:
        def read(rows: list[Row]) -> None:
            self._locks.update(_lock_key(row[0] or "") for row in rows)

        subjects = bound.candidates(changes) if bound else ()
        if (subjects or not bound) and self._inquiry.can_judge(rule, bound):
            for tie, each in self._inquiry.each_parts(binding, rule, self._each):
                build = partial(statements.lock_values, rule, bound, tie)
                statement = binding.once(("lock", bound or rule, tie), build)
                self._inquiry.ask(rule, statement, read, subjects, each)
                self._locking.add(rule)

    async def take_locks(self) -> None:
        await self._inquiry.settle()
        try:
            if self._locks:
                await self._inquiry.reader.lock(sorted(self._locks))
        except QueryFailed as error:
            reason = "its lock could not be taken: that needs READ COMMITTED or SERIALIZABLE, and"
            for rule in self._locking:
                self._inquiry.fail(rule, f"{reason} the commit before it to end in time", error)

    def conclude(self, commit: Sequence[Change] = ()) -> None:
        inquiry = self._inquiry
        for rule, breaches in self._breaches.items():
            word_breaches(inquiry, rule, breaches)
        for (binding, rule), selected in self._approvals.items():
            changes = list(selected.values())
            need = ApprovalNeed(
                rule.policy.name,
                rule.name,
                self._fingerprint(binding, rule, changes),
                inquiry.wording.approval(rule, changes),
                [at for at, change in enumerate(commit) if id(change) in selected],
            )
            inquiry.judgement.approvals.append(need)

    def _fingerprint(self, binding: Binding, rule: Rule, changes: Sequence[Change]) -> str:
        things = sorted(
            jsontext.dumps(_essence(binding, rule, change), sort_keys=True).decode()
            for change in changes
        )
        text = jsontext.dumps([rule.policy.name, rule.name, things]).decode()
        # A plain hash would let a reader of the ledger try out guesses at a redacted value.
        keyed = self._redaction.free_text(text) or ""
        return hashlib.sha256(keyed.encode()).hexdigest()


def _lock_key(text: str) -> str:
    """One key for values that a type or collation may take for equal: too many turns do no harm."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return _without_zeros("".join(c for c in letters if not unicodedata.combining(c)))


def _without_zeros(text: str) -> str:
    """One spelling for equal numbers, however many zeros their type gives them."""
    return text.rstrip("0").rstrip(".") if _FRACTION.fullmatch(text) else text


def _essence(binding: Binding, rule: Rule, change: Change) -> Any:
    """What must be the same in a retry."""
    table = change.table
    if table is CALLS:
        return [change.row[1], _canonical(jsontext.loads(change.row[2] or ""))]
    ignored = binding.view(rule.policy, table).ignored
    # A generated key differs between two tries at an insert, but tells existing records apart.
    identifying = () if change.before is None else table.key
    if change.op == "update":  # a trigger's time or count differs between two tries
        ignored |= {at for at, c in enumerate(table.columns) if c.upkeep in ("clock", "counter")}
    kept = [
        (at, column)
        for at, column in enumerate(table.columns)
        if column.name in identifying or not (column.generated or at in ignored)
    ]
    images = [
        row and {c.name: _canonical_cell(c.base, row[at]) for at, c in kept}
        for row in (change.before, change.after)
    ]
    chosen = {
        column.name: _chosen(rule, change, at)
        for at, column in enumerate(table.columns)
        if column.generated and at not in ignored
    }
    return [table.name, change.op, images, chosen]


def _chosen(rule: Rule, change: Change, at: int) -> str | None:
    """What a write set in a column whose default is generated, where that shows."""
    column, text = change.table.columns[at], change.after[at] if change.after else None
    if text is None or (change.before and change.before[at] == text):
        return None
    if column.base in ("date", "timestamp", "timestamptz"):
        today = now().date()
        present = [(today + timedelta(days)).isoformat() for days in (-1, 0, 1)]  # in any zone
        return None if text[:10] in present else text[:10]
    return text if change.before and column.name in rule.column_names else None


def _canonical_cell(base: str, text: str | None) -> Any:
    if values.is_huge_json(base, text):
        return values.comparable(base, text)
    return _canonical(values.to_json(base, text))


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return Decimal(_without_zeros(str(value))) if isinstance(value, Decimal) else value
