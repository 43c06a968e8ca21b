"""The SQL for a table without a primary key, whose equal rows are counted."""

from collections.abc import Iterator

from statewatch.repair.plan import TablePlan
from statewatch.repair.staging import DIFFERS, StagedTable, TableWrites, literal, report

_GONE = literal("Someone else has changed or deleted this row since.")


class KeylessTable(StagedTable):
    def __init__(self, number: int, plan: TablePlan) -> None:
        super().__init__(number, plan)
        self.copies = f"pg_temp.undo_copies_{number}"
        self._matched = [n for n in self.checked if all(n in r.cells for r in plan.reversals)]
        self._image = self.image("t", self._matched)

    def preparation(self) -> Iterator[str]:
        left, back = self.image("l", self._matched), self.image("b", self._matched)
        yield (
            f"create temp table {self.copies} on commit drop as\n"
            "select s.image, sum(s.taken) as taken, sum(s.given) as given, 0::bigint as present\n"
            f"from (select {left}, 1, 0 from {self.left} l\n"
            f"    union all select {back}, 0, 1 from {self.back} b) s (image, taken, given)\n"
            "group by s.image;"
        )
        yield f"perform from {self.table.rows} t where {self.is_own('t')} for update of t;"
        yield (
            f"update {self.copies} c set present = s.copies from {self._counted()} s\n"
            "where s.image = c.image;"
        )
        source = f"from {self.copies} c where c.present < c.taken"
        yield report("changed", _GONE, self.name, source, "jsonb_build_object('row', c.image)")

    def writes(self, *, rewriting: bool) -> TableWrites:
        wanted = "c.present - c.taken + c.given"
        delete = (
            f"delete from {self.table.rows} gone using (\n"
            f"    select t.tableoid as part, t.ctid as place, {wanted} as wanted,\n"
            "        row_number() over (partition by c.image order by age(t.xmin) desc) as copy\n"
            f"    from {self.table.rows} t join {self.copies} c on c.image = {self._image}\n"
            ") s where gone.tableoid = s.part and gone.ctid = s.place and s.copy > s.wanted\n"
            "returning 1"
        )
        missing = (
            "from (\n"
            f"    select b.*, {wanted} - coalesce(s.copies, 0) as missing,\n"
            "        row_number() over (partition by c.image order by b.n) as copy\n"
            f"    from {self.back} b join {self.copies} c\n"
            f"        on c.image = {self.image('b', self._matched)}\n"
            f"    left join {self._counted()} s on s.image = c.image\n"
            ") b where b.copy <= b.missing"
        )
        inserts = [
            self.insertion(names, f"{missing} and b.known = {self.known(names)}")
            for names in self.inserted_columns()
        ]
        return TableWrites(
            [delete] if any(r.left for r in self.plan.reversals) else [], [], inserts
        )

    def verification(self) -> Iterator[str]:
        source = (
            f"from {self.copies} c left join {self._counted()} s on s.image = c.image\n"
            "where coalesce(s.copies, 0) <> c.present - c.taken + c.given"
        )
        key = "jsonb_build_object('row', c.image)"
        yield report("trigger", literal(DIFFERS), self.name, source, key)

    def is_own(self, alias: str) -> str:
        image = self.image(alias, self._matched)
        return f"exists (select from {self.copies} own where own.image = {image})"

    def _counted(self) -> str:
        return (
            f"(select {self._image} as image, count(*) as copies from {self.table.rows} t\n"
            f"    where {self.is_own('t')} group by 1)"
        )
