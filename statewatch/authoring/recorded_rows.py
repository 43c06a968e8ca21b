"""Writing a recorded case's rows just as they were, whatever the test database holds."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from psycopg import sql

from statewatch.authoring.cases import CaseChange
from statewatch.core.records import Column, Table
from statewatch.database.connections import Connection
from statewatch.policy.literals import as_text

# The ledger has the rows that cascades and triggers wrote, so these must not write them again. It
# lacks the rows that foreign keys ask for, and the order that unique columns would need.
_OBSTACLES = """
    with family as (
        select named as oid from unnest(%s::regclass[]) as named
        union select relid from unnest(%s::regclass[]) as named, pg_partition_tree(named)
    )
    select format(
        'alter table %%s drop constraint if exists %%I cascade', conrelid::regclass, conname
    )
    from pg_constraint
    where conparentid = 0 and coninhcount = 0 and contype in ('f', 'c', 'u', 'x')
        and (conrelid in (table family) or confrelid in (table family))
    union all
    select format('alter table only %%s disable trigger %%I', tgrelid::regclass, tgname)
    from pg_trigger
    where tgrelid in (table family) and not tgisinternal and tgname <> 'statewatch_scratch'
"""


async def clear_obstacles(connection: Connection, names: Collection[sql.Identifier]) -> None:
    """Until the case is rolled back."""
    texts = [name.as_string(connection) for name in names]
    for (statement,) in await (await connection.execute(_OBSTACLES, [texts, texts])).fetchall():
        await connection.execute(statement.encode())


class RowWriter:
    """Statements about one table's rows. A text is taken as PostgreSQL's own for the value."""

    def __init__(self, table: Table, name: sql.Identifier) -> None:
        self.table, self.name = table, name

    def column(self, name: str) -> Column:
        return self.table.columns[self.table.positions[name]]

    def statement(self, change: CaseChange) -> sql.Composed:
        if change.op == "insert":
            return self.insert(change.key | change.values)
        # One of several equal rows, in a table that has no key.
        first = sql.SQL("(tableoid, ctid) = (select tableoid, ctid from {} where {} limit 1)")
        which = first.format(self.name, self._matching(change.key))
        if change.op == "delete":
            return sql.SQL("delete from {} where {}").format(self.name, which)
        settings = [sql.SQL("{} = {}").format(*pair) for pair in self._written(change.values)]
        return sql.SQL("update {} set {} where {}").format(
            self.name, sql.SQL(", ").join(settings), which
        )

    def insert(self, row: Mapping[str, Any]) -> sql.Composed:
        pairs = list(self._written(row))
        if not pairs:
            return sql.SQL("insert into {} default values").format(self.name)
        columns, texts = (sql.SQL(", ").join(part) for part in zip(*pairs, strict=True))
        return sql.SQL("insert into {} ({}) overriding system value values ({})").format(
            self.name, columns, texts
        )

    def removal(self, row: Mapping[str, Any]) -> sql.Composed:
        """Of what may stand in this row's place."""
        has_key = self.table.key and all(name in row for name in self.table.key)
        key = {name: row[name] for name in self.table.key} if has_key else row
        return sql.SQL("delete from {} where {}").format(self.name, self._matching(key))

    def _written(self, row: Mapping[str, Any]) -> Iterator[tuple[sql.Identifier, sql.Literal]]:
        for name, value in row.items():
            if self.column(name).upkeep != "formula":
                yield sql.Identifier(name), self._literal(name, value)

    def _matching(self, key: Mapping[str, Any]) -> sql.Composable:
        tests: list[sql.Composable] = []
        for name, value in key.items():
            column = self.column(name)
            # As text outside a key, since not every type has equality.
            as_texts = "{}::text is not distinct from {}::{}::text"
            test = "{} = {}" if name in self.table.key else as_texts
            parts = (sql.Identifier(name), self._literal(name, value), sql.SQL(column.type))
            tests.append(sql.SQL(test).format(*parts))
        return sql.SQL(" and ").join(tests or [sql.SQL("true")])

    def _literal(self, name: str, value: Any) -> sql.Literal:
        base = self.column(name).base
        return sql.Literal(str(value) if isinstance(value, str) else as_text(base, value))
