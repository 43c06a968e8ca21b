"""The SQL for a table with a primary key."""

from collections.abc import Iterator, Sequence

from statewatch.repair.plan import ConflictKind, TablePlan
from statewatch.repair.staging import DIFFERS, StagedTable, TableWrites, literal, report

_NO_ACTION = "a"
_LONGEST_VALUE = 200  # characters, in a conflict's message


class KeyedTable(StagedTable):
    def __init__(self, number: int, plan: TablePlan) -> None:
        super().__init__(number, plan)
        columns, self._key = self.table.columns, self.table.key
        changed = self.among(
            [name for name in each.left if each.left[name] != each.back[name]]
            for each in plan.reversals
            if each.left and each.back
        )
        self._has_updates = bool(changed)
        self._set = [name for name in changed if not columns[name].is_computed]
        self._is_moved = not set(changed).isdisjoint(self._key)
        # Those in which two rows may be in each other's way, as after a swap.
        self.swappable = [n for n in self._set if columns[n].is_unique and n not in self._key]
        self._may_rewrite = all(each.on_delete == _NO_ACTION for each in self.table.referrers)
        self._must_rewrite = any(columns[name].is_always_identity for name in self._set)

    def preparation(self) -> Iterator[str]:
        rows, found = self.table.rows, self._same("t", "l")
        yield f"perform from {rows} t join {self.left} l on {found} for update of t;"
        gone = f"from {self.left} l where not exists (select from {rows} t where {found})"
        yield self._report("changed", "Someone else has deleted it since.", "l", gone)
        names = [
            n for n in self.among(r.left or () for r in self.plan.reversals) if n in self.checked
        ]
        yield report(
            "changed",
            "format('Someone else has changed it since: the run left %s, and now it is %s.', "
            f"{_shown('d.staged')}, {_shown('d.live')})",
            self.name,
            f"from {self.left} l join {rows} t on {found}, {self._differences('l', names)}",
            self._key_document("l"),
            "d.name",
        )
        taken = (
            f"from {self.back} b join {rows} t on {self._same('t', 'b')}\n"
            f"where not exists (select from {self.left} l where {self._same('l', 'b')})"
        )
        yield self._report("changed", "Someone else has made a row with its key since.", "b", taken)
        if self._has_updates:  # from here on, `b` is the whole row as it is wanted
            filled = ",\n    ".join(
                f"c{at} = case when {at} = any (b.known) then b.c{at} "
                f"else {self.cell('t', name)} end"
                for name, at in self.numbers.items()
            )
            yield (
                f"update {self.back} b set {filled}\n"
                f"from {self.left} l join {rows} t on {found} where l.n = b.n;"
            )

        if self.swappable:  # `stepping_aside` looks up one row at a time
            yield f"create index on {self.left} (n); create index on {self.back} (n);"
            for name in self.swappable:
                if self.table.columns[name].category in ("N", "D"):
                    yield f"create index on {self.back} (c{self.numbers[name]});"

    def writes(self, *, rewriting: bool) -> TableWrites:
        """With `rewriting`, rows that may be in each other's way are deleted and inserted anew."""
        rows, writes = self.table.rows, TableWrites([], [], [])
        if any(each.back is None for each in self.plan.reversals):
            writes.deletes.append(
                f"delete from {rows} t using {self.left} l\n"
                f"    where not l.is_update and {self._same('t', 'l')} returning 1"
            )
        if self._may_rewrite and (self._must_rewrite or (rewriting and self.swappable)):
            # Both halves of the statement see the table as it was before either.
            writes.deletes.append(f"delete from {rows} t using {self._pending()} returning 1")
            writes.inserts.append(self.insertion(self.numbers, f"from {rows} t, {self._pending()}"))
        elif self._set:
            wanted = self._assignments({name: self.cell("b", name) for name in self._set})
            writes.updates.append(
                f"update {rows} t set {wanted} from {self._pending()} returning 1"
            )
        for names in self.inserted_columns():
            absent = (
                f"from {self.back} b where not b.is_update and b.known = {self.known(names)}\n"
                f"    and not exists (select from {rows} t where {self._same('t', 'b')})"
            )
            writes.inserts.append(self.insertion(names, absent))
        return writes

    def after_writes(self) -> Iterator[str]:
        """A row whose key was put back is from now on found under that key."""
        if self._is_moved:
            keys = ", ".join(
                f"c{self.numbers[name]} = {self.cell('b', name)}" for name in self._key
            )
            yield f"update {self.left} l set {keys} from {self.back} b where b.n = l.n;"

    def stepping_aside(self) -> Iterator[str]:
        """Row by row, gives unique columns their wanted values, or else ones that nobody has."""
        if not self.swappable:
            return
        spare = {name: self._spare_value(name) for name in self.swappable}
        tries = [{name: self.cell("b", name) for name in self.swappable}, spare]
        tries += [{name: value} for name in spare for value in (spare[name], "null")]
        yield f"for undo_row in select b.n from {self.back} b where b.is_update order by 1 loop"
        for values in tries:
            yield (
                f"begin\n    update {self.table.rows} t set {self._assignments(values)}\n"
                f"    from {self._pending()}\n"
                f"        and b.n = undo.undo_row and b.known && {self.known(values)};\n"
                "    continue when found;\n"
                "exception when integrity_constraint_violation or data_exception then null;\nend;"
            )
        yield "end loop;"

    def verification(self) -> Iterator[str]:
        rows, found = self.table.rows, self._same("t", "b")
        stays = f"from {self.left} l join {rows} t on {self._same('t', 'l')} where not l.is_update"
        yield self._report("trigger", f"It is still there. {DIFFERS}", "l", stays)
        gone = f"from {self.back} b where not exists (select from {rows} t where {found})"
        yield self._report("trigger", f"It would be missing. {DIFFERS}", "b", gone)
        differing = self._differences("b", self.checked, "b.is_update or ")
        source = f"from {self.back} b join {rows} t on {found}, {differing}"
        yield report(
            "trigger", literal(DIFFERS), self.name, source, self._key_document("b"), "d.name"
        )

    def is_own(self, alias: str) -> str:
        keys = " union all ".join(
            f"select {self.cells(side, self._key)} from {staged} {side}"
            for side, staged in (("l", self.left), ("b", self.back))
        )
        return f"exists (select from ({keys}) l where {self._same(alias, 'l')})"

    def dependents(self, staged: Sequence[StagedTable]) -> Iterator[str]:
        """Reports others' rows that a foreign key would delete or change along with the run's.

        Where it would refuse instead, PostgreSQL says so itself.
        """
        by_oid = {each.table.oid: each for each in staged}
        for reference in self.table.referrers:
            columns = reference.parent_columns
            moves = f"{self.image('t', columns)} <> {self.image('b', columns)}"
            cases = ["not l.is_update"] * (reference.on_delete != _NO_ACTION)
            cases += [f"l.is_update and {moves}"] * (reference.on_update != _NO_ACTION)
            if not cases:
                continue
            refers = [
                f"""child."{theirs.replace('"', '""')}" = {self.cell("t", ours)}"""
                for theirs, ours in zip(reference.child_columns, columns, strict=True)
            ]
            if child := by_oid.get(reference.child):
                refers.append(f"not {child.is_own('child')}")
            source = (
                f"from {self.left} l join {self.table.rows} t on {self._same('t', 'l')}\n"
                f"left join {self.back} b on b.n = l.n where ({' or '.join(cases)})\n"
                f"and exists (select from {reference.child_rows} child\n"
                f"    where {' and '.join(refers)})"
            )
            whose = reference.child_rows.removeprefix("only ")
            message = f"Someone else's row in {whose} depends on it now ({reference.name})."
            yield self._report("dependent", message, "l", source)

    def _same(self, one: str, other: str) -> str:
        return " and ".join(f"{self.cell(one, n)} = {self.cell(other, n)}" for n in self._key)

    def _pending(self) -> str:
        """What follows FROM, for the updates of `t` that have yet to be made."""
        return (
            f"{self.left} l join {self.back} b on b.n = l.n\n    where {self._same('t', 'l')} "
            f"and {self.image('t', self._set)} <> {self.image('b', self._set)}"
        )

    def _assignments(self, values: dict[str, str]) -> str:
        return ",\n    ".join(
            f"{self.table.columns[name].quoted} = case when {self.numbers[name]} = any (b.known) "
            f"then {value} else {self.cell('t', name)} end"
            for name, value in values.items()
        )

    def _spare_value(self, name: str) -> str:
        column, at = self.table.columns[name], self.numbers[name]
        greatest = (
            f"greatest((select max(m.{column.quoted}) from {self.table.rows} m), "
            f"(select max(m.c{at}) from {self.back} m))"
        )
        if column.type.startswith(("smallint", "integer", "bigint", "numeric", "real", "double")):
            value = f"{greatest} + 1" if column.category == "N" else "null"
        elif column.category == "D":
            value = f"{greatest} + interval '1 day'"
        elif column.category == "S":
            value = f"b.n || 'z' || t.{column.quoted}"
        else:
            value = "gen_random_uuid()" if column.type == "uuid" else "null"
        return f"({value})::{column.type}"

    def _differences(self, side: str, names: Sequence[str], also: str = "") -> str:
        """Gives a row `d` for each known column in which `t` differs from a side."""
        compared = ",\n    ".join(
            f"({self.numbers[name]}, {literal(name)}, {_text(self.cell(side, name))}, "
            f"{_text(self.cell('t', name))})"
            for name in names or self._key
        )
        return (
            f"lateral (values\n    {compared}\n) d (number, name, staged, live)\n"
            f"where ({also}d.number = any ({side}.known)) and d.staged is distinct from d.live"
        )

    def _key_document(self, side: str) -> str:
        pairs = ", ".join(f"{literal(name)}, {self.cell(side, name)}" for name in self._key)
        return f"jsonb_build_object({pairs})"

    def _report(self, kind: ConflictKind, message: str, side: str, source: str) -> str:
        return report(kind, literal(message), self.name, source, self._key_document(side))


def _text(cell: str) -> str:
    """IS NULL would also hold for a composite of nulls, and a cast would trim a `char`."""
    return f"""case when num_nulls({cell}) = 0 then concat({cell}) collate "C" end"""


def _shown(text: str) -> str:
    return f"coalesce(to_json(left({text}, {_LONGEST_VALUE}))::text, 'null')"
