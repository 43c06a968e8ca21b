"""`CREATE ... IF NOT EXISTS` of what exists, as many servers send when they start.

PostgreSQL asks for the right to create before it looks whether there is anything to create, and the
gated role must not have that right. So the gate sends such a statement inside a block that looks
first. If the thing is missing, the statement runs as it is, with the role's own rights.
"""

import re

_WORD = rb'(?:"(?:[^"]|"")+"|[\w\x80-\xff][\w$\x80-\xff]*+)'
_NAME = rb"(?P<%s>%s(?: ?\. ?%s)?)"
_OWN, _TABLE = _NAME % (b"name", _WORD, _WORD), _NAME % (b"table", _WORD, _WORD)
_IDENTIFIER = b"(pg_catalog.parse_ident(%(name)s))[1]::pg_catalog.name"
# A bare name is created in the first schema of the search path, whatever the others hold.
_RELATION = (
    b"pg_catalog.to_regclass(case pg_catalog.cardinality(pg_catalog.parse_ident(%(name)s)) when 1 "
    b"then pg_catalog.quote_ident(current_schema) || '.' else '' end || %(name)s) is not null"
)
_INDEX = (
    b"exists (select from pg_catalog.pg_class i join pg_catalog.pg_class t using (relnamespace) "
    b"where t.oid = pg_catalog.to_regclass(%(table)s) and i.relname = " + _IDENTIFIER + b")"
)
_COLUMN = (
    b"exists (select from pg_catalog.pg_attribute where attnum > 0 "
    b"and attrelid = pg_catalog.to_regclass(%(table)s) and attname = " + _IDENTIFIER + b")"
)
# Each statement's form, and the test of whether it has nothing to do.
_FORMS = [
    (re.compile(form, re.IGNORECASE | re.DOTALL), test)
    for form, test in [
        (rb"create (?:unlogged )?table if not exists ?%s ?\(.*" % _OWN, _RELATION),
        (rb"create sequence if not exists ?%s.*" % _OWN, _RELATION),
        (rb"create schema if not exists ?%s" % _OWN, b"pg_catalog.to_regnamespace(%(name)s) > 0"),
        (
            rb"create (?:unique )?index if not exists ?%s ?on ?%s ?(?:\(|using\b).*"
            % (_OWN, _TABLE),
            _INDEX,
        ),
        # With no comma outside parentheses, since that would begin a second action.
        (
            rb"alter table (?:if exists ?)?%s ?add (?:column )?if not exists ?%s"
            rb"(?:[^,()]++|\([^()]*+\))*+" % (_TABLE, _OWN),
            _COLUMN,
        ),
    ]
]
_BLOCK = (
    b"do $statewatch_block$ begin if %s then raise notice '%% already exists, skipping', %s; "
    b"else execute %s; end if; end $statewatch_block$;"
)


def unless_existing(text: bytes, skeleton: bytes) -> bytes | None:
    """What to send instead of the statement, if it is of such a form."""
    if b"$statewatch" in text:
        return None  # it could end the quotes
    for form, test in _FORMS:
        if found := form.fullmatch(skeleton):
            names = {key.encode(): _quoted(name) for key, name in found.groupdict().items()}
            return _BLOCK % (test % names, names[b"name"], _quoted(text))
    return None


def _quoted(text: bytes) -> bytes:
    return b"$statewatch$%s$statewatch$" % text
