"""Telling whether policy SQL reads `result` of `run.calls`.

Only such SQL is given the column. Any other may mean a `result` of the application's own.
"""

from collections.abc import Sequence

from statewatch.policy.tokens import Role, Token, at, closing

RESULT = "result"


def reads_results(tokens: Sequence[Token], role_of: Sequence[Role], has_live_tables: bool) -> bool:
    sources = [n for n, role in enumerate(role_of) if role == "source"]
    calls = [n for n in sources if tokens[n].word == "run" and at(tokens, n + 2).name == "calls"]
    names = {"calls", *(_alias(tokens, role_of, n + 3) for n in calls)} - {""}
    for index, token in enumerate(tokens if calls else ()):
        before = at(tokens, index - 1)
        if token.name != RESULT or role_of[index] or before.word == "as":
            continue
        if before.text == ".":
            owner = at(tokens, index - 2).name
            is_subquery = any(
                t.name == owner and r == "alias" for t, r in zip(tokens, role_of, strict=True)
            )
            if owner in names or (is_subquery and not has_live_tables):
                return True
        elif not has_live_tables or _only_calls_around(tokens, sources, calls, index):
            return True
    return False


def _alias(tokens: Sequence[Token], role_of: Sequence[Role], index: int) -> str:
    index += at(tokens, index).word == "as"
    return tokens[index].name if index < len(tokens) and role_of[index] == "alias" else ""


def _only_calls_around(
    tokens: Sequence[Token], sources: Sequence[int], calls: Sequence[int], index: int
) -> bool:
    """Whether the innermost query around a token selects from `run.calls` and no live table."""
    query = _query_of(tokens, index)
    own = [n for n in sources if _query_of(tokens, n) == query]
    is_function = [at(tokens, n + 1).text == "(" for n in own]
    tables = [n for n, skip in zip(own, is_function, strict=True) if not skip]
    return any(n in calls for n in own) and all(tokens[n].word == "run" for n in tables)


def _query_of(tokens: Sequence[Token], index: int) -> int:
    """Where the innermost subquery around a token opens, or -1."""
    for start in range(index - 1, -1, -1):
        opens = tokens[start].text == "(" and at(tokens, start + 1).word in ("select", "with")
        if opens and closing(tokens, start) > index:
            return start
    return -1
