"""A piece of policy SQL, ready to be spliced into a query, and what it refers to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from statewatch.core.yamlfile import suggestion
from statewatch.policy.results import reads_results
from statewatch.policy.tokens import Role, SqlMistake, Token, at, has_alias, roles

IMAGES = ("old", "new", "each", "each_old")
WHOLE_ROW = "*"
CALL = "call"  # the row of the current call
_RUN_TABLES = ("calls", "changes", "messages")
RESULTS = "results"  # among `run_tables`: `run.calls` with its column `result`


@dataclass(frozen=True, eq=False)
class Expression:
    text: str  # as the author wrote it
    origin: str  # file:line
    parts: tuple[str, ...]  # SQL and param names in turn, with defines expanded
    columns: frozenset[tuple[str, str]]  # such as ("new", "status") or ("old", WHOLE_ROW)
    tables: frozenset[str]  # the live tables that it reads
    run_tables: frozenset[str]
    uses_call: bool  # it mentions `call.column`, or a bare `arguments` or `tool`

    @property
    def params(self) -> tuple[str, ...]:
        return self.parts[1::2]

    @property
    def images(self) -> set[str]:
        return {image for image, _ in self.columns}

    @property
    def needs_only_the_change(self) -> bool:
        """With params and live tables, but nothing of what else its run does or says."""
        reads_run = self.run_tables or self.uses_call or "reply" in self.params
        return not reads_run and self.images <= {"old", "new"}

    def sql(self, param: Callable[[str], str]) -> str:
        pieces = (param(part) if n % 2 else part for n, part in enumerate(self.parts))
        return f"({''.join(pieces)})"


def analyse(text: str, origin: str, tokens: Sequence[Token]) -> Expression:
    parts, role_of = [[""]], roles(tokens)
    run_tables: set[str] = set()
    tables = _live_tables(tokens, role_of)
    sent_as = {"calls": RESULTS} if reads_results(tokens, role_of, bool(tables)) else {}
    index = 0
    while index < len(tokens):
        token = tokens[index]
        parts[-1].append(" " if token.spaced else "")
        if token.kind == "param":
            parts += [[token.text[1:]], [""]]
        elif table := _run_table(tokens, index, role_of[index]):
            sent = sent_as.get(table, table)
            run_tables.add(sent)
            # A CTE named plainly `calls` would hide an application's table of that name.
            named = "" if has_alias(tokens, index + 3) else f" {table}"
            parts[-1].append(f'"run.{sent}"{named}' if role_of[index] else table)
            index += 2
        else:
            parts[-1].append(token.text)
        index += 1
    free = [n for n in range(len(tokens)) if at(tokens, n - 1).text != "." and not role_of[n]]
    own = {token.name for token, role in zip(tokens, role_of, strict=True) if role == "alias"}
    return Expression(
        text=" ".join(text.split()),
        origin=origin,
        parts=tuple("".join(part) for part in parts),
        columns=frozenset(
            _column(tokens, n)
            for n in free
            if tokens[n].name in IMAGES
            and tokens[n].name not in own
            and at(tokens, n - 1).word != "as"
        ),
        tables=tables,
        run_tables=frozenset(run_tables),
        uses_call=any(_names_the_call(tokens, n) for n in free),
    )


def _names_the_call(tokens: Sequence[Token], index: int) -> bool:
    name, dotted = tokens[index].name, at(tokens, index + 1).text == "."
    return name in ("arguments", "tool") or (name == CALL and dotted)


def _run_table(tokens: Sequence[Token], index: int, role: Role) -> str:
    dotted = at(tokens, index + 1).text == "." and at(tokens, index - 1).text != "."
    if tokens[index].word != "run" or not dotted:
        return ""
    name = at(tokens, index + 2).name
    if role == "source" and name not in _RUN_TABLES:
        known = [f"run.{table}" for table in _RUN_TABLES]
        raise SqlMistake(f"there is no `run.{name}`{suggestion(f'run.{name}', known)}")
    qualifies = name in _RUN_TABLES and at(tokens, index + 3).text == "."
    return name if role == "source" or qualifies else ""


def _column(tokens: Sequence[Token], index: int) -> tuple[str, str]:
    dotted = at(tokens, index + 1).text == "."
    return tokens[index].name, (dotted and at(tokens, index + 2).name) or WHOLE_ROW


def _live_tables(tokens: Sequence[Token], role_of: Sequence[Role]) -> frozenset[str]:
    local = {  # the names of a WITH clause
        token.name
        for n, token in enumerate(tokens)
        if at(tokens, n - 1).word in ("with", "recursive")
        or (at(tokens, n + 1).word == "as" and at(tokens, n + 2).text == "(")
    }
    found = set()
    for index, token in enumerate(tokens):
        if role_of[index] == "source" and token.name:
            size = 3 if at(tokens, index + 1).text == "." else 1
            name = ".".join(part.name for part in tokens[index : index + size : 2])
            if at(tokens, index + size).text != "(" and not name.startswith("run."):
                found.add(name)
    return frozenset(found - local)
