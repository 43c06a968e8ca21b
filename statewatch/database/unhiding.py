"""Running again, as a role that sees every row, the rules that row security has stopped.

migrations/020_rules.sql says how that role is kept from the agent.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.core.records import Row
from statewatch.core.values import array_literal, parse_record
from statewatch.policy.access import BlindCaller
from statewatch.policy.reader import Query
from statewatch.policy.tokens import with_placeholders

_READ_UNHIDDEN = "select * from statewatch.look_again($1, $2, $3::text[], $4)"
_MOST_REMEMBERED = 10_000


class Unhiding:
    """Remembers which queries need it, so that only a query's first run fails."""

    def __init__(self) -> None:
        self.secret: bytes | None = None  # a running sidecar's
        self._search_path: str | None = None  # None while the database has no reader role
        self._stopped: set[str] = set()
        # These would answer without the hidden rows, where any other query fails.
        self._masking: tuple[BlindCaller, ...] = ()

    def reset(self, search_path: str | None, masking: tuple[BlindCaller, ...]) -> None:
        """After a migration, any query may get by without it again."""
        self._search_path, self._masking = search_path, masking
        self._stopped = set()

    def routed(self, queries: Sequence[Query]) -> list[Query]:
        """Each query, or one that gives its rows as record text. Raises QueryFailed."""
        for index, query in enumerate(queries):
            if obstacle := _obstacle(query.sql, self._masking):
                raise QueryFailed(sqlstates.INSUFFICIENT_PRIVILEGE, obstacle, index)
        return [self._routed(query) for query in queries]

    def _routed(self, query: Query) -> Query:
        if not self.secret or query.sql not in self._stopped:
            return query
        params = array_literal(query.params)
        return Query(
            _READ_UNHIDDEN, [self.secret.hex(), _as_records(query.sql), params, self._search_path]
        )

    async def read(
        self, queries: Sequence[Query], run: Callable[[Sequence[Query]], Awaitable[list[list[Row]]]]
    ) -> list[list[Row]]:
        while True:
            sent = self.routed(queries)
            try:
                results = await run(sent)
            except QueryFailed as failure:
                denied = failure.sqlstate == sqlstates.INSUFFICIENT_PRIVILEGE
                plain = denied and sent[failure.index] is queries[failure.index]
                if not (plain and self.secret and self._search_path):
                    raise
                if len(self._stopped) > _MOST_REMEMBERED + len(queries):
                    self._stopped.clear()
                self._stopped.add(queries[failure.index].sql)
                continue
            return [
                rows if routed is query else [parse_record(row[0] or "") for row in rows]
                for query, routed, rows in zip(queries, sent, results, strict=True)
            ]


@lru_cache(maxsize=1024)
def _obstacle(sql: str, masking: tuple[BlindCaller, ...]) -> str | None:
    return next((caller.obstacle for caller in masking if caller.is_used_in(sql)), None)


@lru_cache(maxsize=1024)
def _as_records(sql: str) -> str:
    """PL/pgSQL cannot pass on a varying number of parameters, so they travel as one array."""
    inner = with_placeholders(sql, lambda number: f"($1[{number}])")
    return f'select row("#answer".*)::text from (\n{inner}\n) "#answer"'
