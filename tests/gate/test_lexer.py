"""The lexer and the message parsers, on chosen, random and split input."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from statewatch.gate import wire
from statewatch.gate.backend import EXTENDED, SYNC, Backend
from statewatch.gate.statements import Nature, analyse
from statewatch.gate.steps import Step


def kinds(sql, standard=True):
    return [s.traits.kind.name for s in analyse(sql.encode(), standard, "UTF8")]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select $1,$2; commit; select $1,$2", "READ COMMIT READ"),
        ("select a$b$; end; select $b$", "READ COMMIT READ"),
        ("select $a$ $$; $a$, ';''', \";\"\"\" /* /* */ ; */ -- ;\n;;", "READ"),
        ("select E'\\';'\n -- more\n '\\';'; abort", "READ ROLLBACK"),
        ("select '\\'; commit; --'", "READ COMMIT"),
        ("create rule r as on insert to t do (delete from a; delete from b); end", "WRITE COMMIT"),
        (
            "create function f() begin atomic select case 1 when 1 then 1 end; end; end",
            "WRITE COMMIT",
        ),
        ("commit prepared 'x'; rollback to s; commit now", "OUTSIDE SAVEPOINT WRITE"),
        ("(select count(*) from t where a in (1)); select * from t for share", "READ WRITE"),
        ("select pg_catalog.now(); select mine.now(); select f ()", "READ WRITE WRITE"),
        ("select set_config('a.b', 'c', false); set transaction read only", "SETTING MODES"),
    ],
)
def test_boundaries_and_kinds(sql, expected):
    assert kinds(sql) == expected.split()


def test_backslashes_escape_without_standard_strings():
    assert kinds("select '\\'; commit; --'", standard=False) == ["READ"]


def test_a_fingerprint_holds_no_literal_or_comment():
    sql = (
        b"UPDATE t2 SET a = 'pin', b=-1.5e+3, c = $x$pin$x$ /* pin */\n WHERE \"d\" = $1 or e=0x1F"
    )
    [statement] = analyse(sql, True, "UTF8")
    assert statement.traits.fingerprint == 'UPDATE t2 SET a = ?, b=-?, c = ? WHERE "d" = $1 or e=?'


awkward = st.lists(st.sampled_from([*"';\"\\$-/*()\neE ", "$$", "--", "/*", "*/", "commit", "é"]))


@given(awkward.map("".join))
def test_no_quoted_text_ends_a_statement(text):
    quoted = [
        "'" + text.replace("'", "''") + "'",
        "E'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'",
        f"$q${text} $q$",
    ]
    assert kinds(f"select {', '.join(quoted)}; commit") == ["READ", "COMMIT"]


@given(awkward.map(lambda parts: "".join(parts).encode()) | st.binary())
def test_statements_cover_a_prefix_of_any_input(sql):
    statements = analyse(sql, True, "UTF8")
    assert sql.startswith(b"".join(statement.text for statement in statements))
    assert all(isinstance(statement.traits.kind, Nature) for statement in statements)


def chunks(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


cuts = st.lists(st.integers(0, 10_000)) | st.just(range(10_000))


@given(st.lists(st.builds(wire.message, st.binary(min_size=1, max_size=1), st.binary())), cuts)
def test_messages_come_out_whole_however_they_are_split(messages, cuts):
    splitter = wire.Splitter(1 << 20)
    pieces = chunks(b"".join(messages), cuts)
    assert [found for piece in pieces for found in splitter.feed(piece)] == messages


@given(st.binary(), cuts)
def test_random_bytes_are_split_or_refused(data, cuts):
    splitter = wire.Splitter(1 << 20)
    try:
        found = [message for piece in chunks(data, cuts) for message in splitter.feed(piece)]
    except wire.ProtocolError as error:
        assert "length" in str(error) or "longer" in str(error)
    else:
        assert data.startswith(b"".join(found))


class Recorder:
    def __init__(self):
        self.relayed, self.ready = b"", 0

    def relay(self, backend, data):
        self.relayed += data

    interject = relay

    def may_proceed(self, backend, *, ready):
        self.ready += ready


@given(st.lists(st.binary(max_size=40), max_size=5), cuts)
def test_the_gates_replies_are_taken_out_however_the_stream_is_split(rows, cuts):
    backend = Backend(1, {}, None)
    backend.owner = recorder = Recorder()
    backend.precede(Step("begin"))
    for request in (EXTENDED, EXTENDED, SYNC):
        backend.send(b"", request)
    own = b"".join(wire.message(kind) for kind in (b"3", b"1", b"2", b"C", b"3"))
    data = b"".join(wire.message(b"D", row) for row in rows)
    clients = wire.message(b"2") + data + wire.complete(b"SELECT") + wire.ready(wire.IN_TRANSACTION)
    for piece in chunks(own + clients, cuts):
        backend.data_received(piece)
    assert (recorder.relayed, recorder.ready, backend.status) == (clients, 1, wire.IN_TRANSACTION)
