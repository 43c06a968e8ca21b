"""What the gate needs to know about a statement. In doubt, a statement writes."""

import enum
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from statewatch.gate import lexer
from statewatch.gate.existing import unless_existing
from statewatch.gate.steps import cells
from statewatch.gate.tags import RunTag

_CACHED_BYTES = 4096
_FINGERPRINT_CHARACTERS = 2000
QUERY_VERBS = (b"select", b"with", b"values", b"table")
_ORDINARY_VERBS = (*QUERY_VERBS, b"insert", b"update", b"delete", b"merge")


class Nature(enum.Enum):
    READ = enum.auto()  # a query that calls no function of the application by name
    WRITE = enum.auto()
    SETTING = enum.auto()  # changes the session, and can be repeated on another backend
    SAVEPOINT = enum.auto()  # SAVEPOINT, RELEASE or ROLLBACK TO
    INERT = enum.auto()  # writes no row, and may differ inside a transaction block
    OUTSIDE = enum.auto()  # cannot run inside one
    MODES = enum.auto()  # SET TRANSACTION
    BEGIN = enum.auto()
    COMMIT = enum.auto()
    ROLLBACK = enum.auto()
    TWO_PHASE = enum.auto()  # PREPARE TRANSACTION
    RESERVED = enum.auto()  # it could name one of the gate's savepoints


ENDS = (Nature.COMMIT, Nature.ROLLBACK, Nature.TWO_PHASE, Nature.RESERVED)
CONTROL = (*ENDS, Nature.BEGIN, Nature.MODES)


@dataclass(frozen=True)
class Traits:
    kind: Nature
    fingerprint: str
    verb: bytes = b""
    chain: bool = False  # AND CHAIN
    read_only: bool | None = None  # as BEGIN or SET TRANSACTION says
    isolation: str | None = None  # likewise
    locks_rows: bool = False  # FOR UPDATE or FOR SHARE
    locks_session: bool = False  # it takes or frees an advisory lock that outlasts transactions
    recalls_sequence: bool = False  # currval or lastval
    calls_set_config: bool = False
    anchors: bool = False  # it leaves a lock, a cursor or a notification in its transaction
    needs_block: bool = False  # outside a transaction block it has to fail
    # It can leave code or prepared statements in the session that later statements then reach.
    taints: bool = False
    prepared: bytes | None = None  # the name in PREPARE, EXECUTE or DEALLOCATE; b"" for all

    @cached_property
    def is_ordinary(self) -> bool:
        """A query or a change of rows, and no more."""
        if self.calls_set_config:
            return False
        return self.kind in (Nature.READ, Nature.WRITE) and self.verb in _ORDINARY_VERBS


class ClientStatement(NamedTuple):
    traits: Traits
    text: bytes
    # From SET LOCAL statewatch.run or set_config; `$n` stands for a parameter.
    run: str | None = None
    trace_id: str | None = None  # from a sqlcommenter comment
    is_rewritten: bool = False  # `text` is to be sent instead of what the client wrote
    tag: RunTag | None = None


# What Bind may name without the gate having seen it parsed.
UNKNOWN = ClientStatement(Traits(Nature.WRITE, "(prepared statement)", taints=True), b"")
FUNCTION_CALL = ClientStatement(Traits(Nature.WRITE, "(function call)"), b"")
EMPTY = ClientStatement(Traits(Nature.READ, ""), b"")

_TRANSACTION_END = re.compile(
    rb"(?:(commit|end)|rollback|abort)(?: work| transaction)?(?: and no chain|( and chain))?"
)
_STARTS = [
    (Nature.BEGIN, rb"begin|start transaction"),
    (Nature.TWO_PHASE, rb"prepare transaction ?\?"),
    (Nature.SAVEPOINT, rb"savepoint|release|rollback(?: work| transaction)? to"),
    (Nature.MODES, rb"set (?:local |session )?transaction (?:isolation|read|deferrable|not)"),
    (
        Nature.OUTSIDE,
        rb"vacuum|cluster|reindex|discard all|(?:commit|rollback) prepared|alter system"
        rb"|(?:create|drop) (?:database|tablespace|(?:unique )?index concurrently)",
    ),
    (Nature.SETTING, rb"set|reset|listen|unlisten"),
    (Nature.READ, rb"show|deallocate|prepare|close"),
    (Nature.INERT, rb"lock|fetch|move|notify|discard|checkpoint|analy[sz]e"),
]
_START_PATTERNS = [(kind, re.compile(rb"(?:%s)(?![\w$])" % start)) for kind, start in _STARTS]
_VERB = re.compile(rb"[( ]*([a-z]*)")
_WRITING_WORD = re.compile(rb"\b(?:insert|update|delete|merge|into|share|uescape|lo_\w+)\b|\) ?\.")
_ANCHORING = re.compile(rb"pg_(?:try_)?advisory_xact|pg_notify")
_ISOLATION = re.compile(
    rb"isolation level (serializable|repeatable read|read committed|read uncommitted)"
)
_ROW_LOCK = re.compile(rb"\bfor (?:no key |key )?(?:update|share)\b")
_SESSION_LOCK = re.compile(rb"\bpg_(?:try_)?advisory_(?:un)?lock")
_SEQUENCE_RECALL = re.compile(rb'\b(?:currval|lastval)"? ?\(')
_FROM_TABLE = re.compile(rb'\bfrom ?(?!pg_)[\w$".\x80-\xff]++(?! ?\()')
_CALL = re.compile(rb'(?<![\w$\x80-\xff])(\. ?)?([\w$\x80-\xff]++) ?\(|(") ?\(|\. ?(\w++) ?\(')
_PREPARED_NAME = re.compile(
    rb'(?:prepare|execute|deallocate(?: prepare)?) ?(?:"((?:[^"]|"")+)"|([\w$\x80-\xff]+))', re.I
)
_RUN_TAG = re.compile(
    rb"""\b(?:set\s+local\s+"?statewatch"?\."?run"?\s*(?:=|to)|set_config\s*\(\s*'statewatch\.run'\s*,)"""
    rb"""\s*['"]?([\w.:@$-]+)""",
    re.IGNORECASE,
)
_TRACE_TAG = re.compile(rb"traceparent='[0-9a-f]{2}-([0-9a-f]{32})-")
# Keywords that stand before a parenthesis, and built-in functions that run no SQL.
_HARMLESS = frozenset(
    b"""select from where and or not in exists any all some as on using join lateral values over
    filter group by having union intersect except when then else case between like ilike distinct
    limit offset materialized array row cast coalesce nullif greatest least extract substring trim
    position varchar char character varying numeric decimal timestamp timestamptz time interval
    count sum min max avg bool_and bool_or array_agg string_agg json_agg jsonb_agg row_number rank
    dense_rank lag lead lower upper length concat replace left right split_part abs round floor ceil
    now date_trunc date_part to_char to_json to_jsonb row_to_json json_build_object
    jsonb_build_object jsonb_array_elements jsonb_array_length cardinality unnest generate_series
    current_setting set_config current_schema current_database version pg_backend_pid""".split()
)


def analyse(sql: bytes, standard_strings: bool, encoding: str) -> tuple[ClientStatement, ...]:
    analyser = _analyse_cached if len(sql) <= _CACHED_BYTES else _analyse
    return analyser(sql, standard_strings, encoding)


def bound_run(statement: ClientStatement, arguments: bytes) -> ClientStatement:
    """The statement with the run that a Bind gives to its set_config."""
    params = cells(arguments, 2 + 2 * int.from_bytes(arguments[:2]))  # past the format codes
    number = (statement.run or "")[1:]
    value = params[int(number) - 1] if number.isdigit() and 0 < int(number) <= len(params) else None
    return statement._replace(run=value.decode(errors="replace") if value else None)


def _analyse(sql: bytes, standard_strings: bool, encoding: str) -> tuple[ClientStatement, ...]:
    found = []
    for lexed in lexer.split(sql, standard_strings=standard_strings, encoding=encoding):
        text, skeleton = sql[lexed.start : lexed.end], lexed.skeleton
        traits = _traits_cached(skeleton) if len(skeleton) <= _CACHED_BYTES else _traits(skeleton)
        may_name_run = traits.kind is Nature.SETTING or traits.calls_set_config
        run = _RUN_TAG.search(text) if may_name_run else None
        trace = _TRACE_TAG.search(lexed.comments) if lexed.comments else None
        statement = ClientStatement(
            traits, text, run and run[1].decode(), trace and trace[1].decode()
        )
        if traits.verb in (b"create", b"alter") and (block := unless_existing(text, skeleton)):
            statement = statement._replace(text=block, is_rewritten=True)
        found.append(statement)
    return tuple(found)


def _traits(skeleton: bytes) -> Traits:
    fingerprint = skeleton[:_FINGERPRINT_CHARACTERS].decode(errors="replace")
    lowered = skeleton.lower()
    if end := _TRANSACTION_END.fullmatch(lowered):
        return Traits(Nature.COMMIT if end[1] else Nature.ROLLBACK, fingerprint, chain=bool(end[2]))
    verb = _VERB.findall(lowered[:64])[0]
    kind = next((kind for kind, start in _START_PATTERNS if start.match(lowered)), Nature.WRITE)
    if verb in QUERY_VERBS:
        kind = _kind_of_query(lowered)
    if kind is Nature.SAVEPOINT and (b"statewatch_" in lowered or b"u&" in lowered):
        kind = Nature.RESERVED
    read_only = isolation = None
    if kind in (Nature.BEGIN, Nature.MODES):
        if modes := re.findall(rb"read (only|write)", lowered):
            read_only = modes[-1] == b"only"
        if levels := _ISOLATION.findall(lowered):
            isolation = levels[-1].decode()
    return Traits(
        kind,
        fingerprint,
        verb,
        read_only=read_only,
        isolation=isolation,
        locks_rows=bool(_ROW_LOCK.search(lowered)),
        locks_session=verb in QUERY_VERBS and bool(_SESSION_LOCK.search(lowered)),
        recalls_sequence=verb in _ORDINARY_VERBS and bool(_SEQUENCE_RECALL.search(lowered)),
        calls_set_config=verb in _ORDINARY_VERBS and b"set_config" in lowered,
        anchors=kind is Nature.INERT or verb == b"declare" or bool(_ANCHORING.search(lowered)),
        needs_block=verb == b"declare" and b" with hold " not in lowered,
        taints=verb in (b"create", b"alter", b"do", b"call", b"prepare", b"execute", b"explain")
        or (verb == b"declare" and b" with hold " in lowered),
        prepared=b"" if lowered == b"discard all" else _prepared_name(skeleton),
    )


def _kind_of_query(lowered: bytes) -> Nature:
    if _WRITING_WORD.search(lowered):
        return Nature.WRITE
    calls = _CALL.findall(lowered.replace(b"pg_catalog.", b""))
    if not all(name in _HARMLESS and not qualified for qualified, name, _, _ in calls):
        return Nature.WRITE
    if not any(call[1] == b"set_config" for call in calls):
        return Nature.READ
    # Repeated on another backend, it might not find the same rows.
    return Nature.WRITE if _FROM_TABLE.search(lowered) else Nature.SETTING


def _prepared_name(skeleton: bytes) -> bytes | None:
    match = _PREPARED_NAME.match(skeleton)
    if not match or re.fullmatch(rb"(?i)prepare transaction ?\?", skeleton):
        return None
    if match[1]:
        return match[1].replace(b'""', b'"')
    return b"" if match[2].lower() == b"all" else match[2].lower()


_analyse_cached = lru_cache(maxsize=1024)(_analyse)
_traits_cached = lru_cache(maxsize=1024)(_traits)
