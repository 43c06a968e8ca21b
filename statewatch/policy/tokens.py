"""Just enough of PostgreSQL's syntax to splice into an author's SQL without rewriting it."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, cast

TokenKind = Literal["word", "quoted", "param", "literal", "symbol"]
Role = Literal["source", "alias", ""]  # a FROM item, the name given to one, or anything else

_LETTER = r"[^\W\d]"
_TOKEN = re.compile(
    rf"""(?P<space>\s+|--[^\n]*)
    |(?P<literal>[eE]'(?:[^'\\]|\\.|'')*+'|(?:[bBxXnN]|[uU]&)?'(?:[^']|'')*+'
        |\$(?P<tag>(?:{_LETTER}\w*)?)\$.*?\$(?P=tag)\$|(?:\d[\w]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
    |(?P<quoted>"(?:[^"]|"")++")
    |(?P<word>{_LETTER}[\w$]*)
    |(?P<param>:{_LETTER}\w*)
    |(?P<symbol>::|/\*|.)""",
    re.VERBOSE | re.DOTALL,
)
_PLACEHOLDER = re.compile(rf"\$(?P<number>\d+)|{_TOKEN.pattern}", re.VERBOSE | re.DOTALL)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_FORBIDDEN = {
    "'": "a string is not closed; add the missing '",
    '"': 'a quoted name is not closed; add the missing "',
    ";": "it holds a `;`; write one expression that only reads",
    "$": "`$1` is not supported; declare a param and write :name",
    "`": 'backticks are not PostgreSQL; quote names with "',
    "\0": "it holds a NUL character; remove it",
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "it holds a curly quote; use straight quotes"),
    **dict.fromkeys("{}", "braces are not SQL; write a param as :name"),
}
_CLOSERS = {"(": ")", "[": "]"}
_AFTER_FROM = frozenset(
    {"where", "group", "having", "window", "order", "limit", "offset", "fetch", "for"}
    | {"union", "intersect", "except", "select"}
)
_NO_ALIAS = _AFTER_FROM | {"join", "inner", "left", "right", "full", "cross", "natural", "outer"}
_NO_ALIAS |= {"on", "using", "with", "ordinality", "tablesample", "lateral", "only", "as"}
_CHANGING = frozenset({"insert", "update", "delete", "merge"})  # these may stand in a WITH too
_STATEMENTS = _CHANGING | {"truncate", "drop", "alter", "create", "grant", "revoke", "copy"}
_STATEMENTS |= {"call", "do", "set", "commit", "rollback", "lock", "notify", "vacuum"}
_OPERAND_WORDS = frozenset({"is", "in", "not", "like", "ilike", "between", "and", "or"})


class SqlMistake(Exception):
    """Something wrong in a piece of policy SQL."""


class Token(NamedTuple):
    kind: TokenKind
    text: str
    spaced: bool = True  # whether white space came before it

    @property
    def name(self) -> str:
        """The identifier that it stands for, if any."""
        if self.kind == "quoted":
            return self.text[1:-1].replace('""', '"')
        return self.word

    @property
    def word(self) -> str:
        """An unquoted word, with ASCII letters folded as PostgreSQL does."""
        return self.text.encode().lower().decode() if self.kind == "word" else ""


NOTHING = Token("symbol", "")


def at(tokens: Sequence[Token], index: int) -> Token:
    return tokens[index] if 0 <= index < len(tokens) else NOTHING


def tokenize(text: str) -> list[Token]:
    """Split SQL that is safe to put in parentheses: balanced, one piece, comments removed."""
    text = text.strip().removesuffix(";")
    tokens: list[Token] = []
    opened: list[str] = []
    position, spaced = 0, True
    while match := _TOKEN.match(text, position):
        position, piece = match.end(), match[0]
        if match["space"] or piece == "/*":
            position = _comment_end(text, position) if piece == "/*" else position
            spaced = True
            continue
        kind = cast(TokenKind, match.lastgroup)
        if kind == "param" and opened[-1:] == ["]"] and not spaced and _ends_operand(tokens[-1]):
            kind, piece, position = "symbol", ":", match.start() + 1  # a slice: list[1:n]
        if piece in _FORBIDDEN or "\0" in piece:
            raise SqlMistake(_FORBIDDEN.get(piece, _FORBIDDEN["\0"]))
        if piece in _CLOSERS:
            opened.append(_CLOSERS[piece])
        elif piece in (")", "]") and (not opened or opened.pop() != piece):
            raise SqlMistake(f"a `{piece}` closes nothing; check the parentheses")
        tokens.append(Token(kind, piece, spaced))
        spaced = False
    if opened:
        raise SqlMistake(f"a `{opened[-1]}` is missing; inside {{ }}, quote SQL that holds a comma")
    _refuse_writes(tokens)
    last = at(tokens, len(tokens) - 1)
    if last.word in ("and", "or", "not") or not (_ends_operand(last) or last.text == "*"):
        raise SqlMistake("the SQL is incomplete; finish the expression")
    return tokens


def with_placeholders(sql: str, spell: Callable[[str], str]) -> str:
    """A finished query with each `$n` spelt anew, but for those in strings and names."""
    return _PLACEHOLDER.sub(lambda m: spell(m["number"]) if m["number"] else m[0], sql)


def _ends_operand(token: Token) -> bool:
    return token.kind != "symbol" or token.text in (")", "]")


def _comment_end(text: str, position: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(text, position):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    raise SqlMistake("a comment is not closed; add the missing */")


def _refuse_writes(tokens: Sequence[Token]) -> None:
    for index, token in enumerate(tokens):
        before, after = at(tokens, index - 1), at(tokens, index + 1)
        if before.text == "." or before.word == "as":
            continue
        statements = _CHANGING if before.text in ("(", ")") else () if index else _STATEMENTS
        if (
            (token.word in statements and after.name and after.word not in _OPERAND_WORDS)
            or token.word == "into"
            or (token.word == "for" and after.word in ("update", "share", "no"))
        ):
            raise SqlMistake("it writes or locks rows; policy SQL is read-only, so use a SELECT")


def roles(tokens: Sequence[Token]) -> list[Role]:
    """What each token is within a FROM clause."""
    found: list[Role] = []
    clauses = [""]  # per open parenthesis: "", "select", "from", or "on" within a FROM clause
    for index, token in enumerate(tokens):
        before, clause = at(tokens, index - 1), clauses[-1]
        role: Role = ""
        if clause == "from" and token.word not in ("lateral", "only"):
            if before.word in ("from", "join", "lateral", "only") or before.text in (",", "("):
                role = "" if token.word in ("select", "values", "with") else "source"
            elif token.name and before.text != "." and token.word not in _NO_ALIAS:
                role = "alias"
        found.append(role)
        if token.text in _CLOSERS:
            clauses.append("from" if role == "source" else "")
        elif token.text in (")", "]"):
            clauses.pop()
        elif before.text != ".":
            clauses[-1] = _next_clause(clause, token, before)
    return found


def _next_clause(clause: str, token: Token, before: Token) -> str:
    word = token.word
    if word == "select" or (clause and (word in _AFTER_FROM or word == "values")):
        return "select"
    if clause == "from" and word == "with" and before.text == "(":
        return "select"
    if word == "table" or (word == "from" and clause == "select" and before.word != "distinct"):
        return "from"
    if clause in ("from", "on") and (word in ("on", "join") or token.text == ","):
        return "on" if word == "on" else "from"
    return clause


def has_alias(tokens: Sequence[Token], index: int) -> bool:
    """Whether the FROM item that ends before `index` is given a name."""
    token = at(tokens, index)
    return token.word == "as" or bool(token.name and token.word not in _NO_ALIAS)


def closing(tokens: Sequence[Token], index: int) -> int:
    """The index of the bracket that closes the one at `index`."""
    depth = 0
    for end in range(index, len(tokens)):
        depth += (tokens[end].text in _CLOSERS) - (tokens[end].text in (")", "]"))
        if not depth:
            break
    return end
