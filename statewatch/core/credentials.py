"""Telling by its name and type that a column holds a password, a key or a token."""

import re

from statewatch.core.records import Column

_TYPES = frozenset({"text", "varchar", "bpchar", "citext", "bytea", "uuid"})
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[- ]")
# It must end the name: `password_hint` and `token_count` hold none.
_SECRET = re.compile(
    r"""(
        (^|_)(pass(word|wd|phrase|code)|pwd|secret|pass(?=_?hash)|pw(?=_?hash))
        | (^|_)(api|private|secret|access|signing|encryption)_?key
        | (^|_)(access|refresh|auth|api|session|reset|bearer|remember|oauth|confirmation
            |verification|unlock|recovery|invitation|authentication|password)_?token
        | ^token
    )(_?(hash|hashed|digest|salt|encrypted|ciphertext))?$""",
    re.VERBOSE,
)


def looks_secret(column: Column) -> bool:
    name = _WORD_START.sub("_", column.name).lower()
    return column.base in _TYPES and _SECRET.search(name) is not None
