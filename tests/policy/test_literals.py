"""Literals are compared as the column's type, in `values` and in `key` alike."""

from decimal import Decimal

import pytest

from statewatch.core.errors import BadInput
from statewatch.policy import PolicySet
from tests.policy.harness import kinds

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
CASES = [  # column, what is stored, the literal in YAML, whether they are equal
    ("t", "no", "no", True),
    ("t", "01234", "01234", True),
    ("t", "1234", "01234", False),
    ("t", "2025-10-01", "2025-10-01", True),
    ("t", "1.10", "1.10", True),
    ("t", "1.1", "1.10", False),
    ("t", "True", "True", True),
    ("t", "null", "null", False),
    ("t", "null", "'null'", True),
    ("t", None, "null", True),
    ("t", None, "''", False),
    ("v", "abc", "abcd", False),
    ("c", "ab", "ab", True),
    ("c", "abcd", "abcde", False),
    ("b", "false", "no", True),
    ("b", "true", "y", True),
    ("i", "25", "25.0", True),
    ("i", "25", "26", False),
    ("n", "25", "25.000", True),
    ("n", "10", "9.999", False),
    ("n", "NaN", "nan", True),
    ("f", "0.1", "0.100000001", True),
    ("d", "2025-10-01", "Oct 1 2025", True),
    ("ts", "2025-10-01 10:00", "2025-10-01T10:00:00", True),
    ("tz", "2025-10-01 10:00+00", "2025-10-01T12:00:00+02:00", True),
    ("tz", "2025-10-01 10:00+00", "2025-10-01T10:00:00Z", True),
    ("tz", "2025-10-01 10:00+00", "2025-10-01T10:00:00.001Z", False),
    ("tz", "infinity", "2025-10-01", False),
    ("iv", "1 day", "24 hours", True),
    ("u", UUID, UUID.upper(), True),
    ("j", '{"b": 1.0,  "a": [true]}', "{a: [true], b: 1}", True),
    ("jb", "1", "true", False),
    ("jb", "[1]", "[true]", False),
    ("jb", '"1"', "1", False),
    ("jb", '"1"', "'1'", True),
    ("jb", '"hold"', "hold", True),
    ("jb", "[1, 2]", "[2, 1]", False),
    ("jb", '{"a": null}', """'{"a":null}'""", True),
    ("jb", "null", "null", False),
    ("ta", '{"a b","c\\"",NULL,no}', """[a b, 'c"', null, no]""", True),
    ("ta", "{{a},{b}}", "[[a], [b]]", True),
    ("ta", "{a,b}", "'{a,b}'", True),
    ("ta", "{a,b}", "[b, a]", False),
    ("ta", None, "[]", False),
    ("na", "{1.0}", "[1]", True),
    ("na", "{1.0}", "[1.04]", False),
    ("e", "paid", "paid", True),
    ("e", None, "null", True),
    ("de", "paid", "due", False),
    ("bin", "\\x6162", "ab", True),
    ("p", "(1,2)", "1,2", True),
    ("r", "[1.0,2)", "'[1,2.00)'", True),
]


def store(column, text):
    literal = "null" if text is None else f"$${text}$$"
    return f"insert into kinds (id, {column}) values (1, {literal})"


@pytest.mark.parametrize(("column", "stored", "literal", "equal"), CASES)
def test_yaml_literals(desk, column, stored, literal, equal):
    rule = "expect:\n- table: kinds\n  %s:\n    " + f"{column}: {literal}"
    write = store(column, stored)
    assert kinds(desk.open(rule % "values").end(write)) == ([] if equal else ["wrong"])
    assert kinds(desk.open(rule % "key").commit(write)) == ([] if equal else ["extra"])


@pytest.mark.parametrize(
    ("column", "stored", "literal"),
    [
        ("n", "745", Decimal("745.0")),
        ("t", "12", 12),
        ("b", "true", True),
        ("jb", '"12"', "12"),
        ("jb", '[{"a": 1.50}]', [{"a": Decimal("1.5")}]),
        ("ta", "{1,true}", [1, True]),
    ],
)
def test_json_literals(desk, column, stored, literal):
    effect = {"table": "kinds", "op": "insert", "key": {"id": "1"}, "values": {column: literal}}
    assert kinds(desk.open(request={"expect": [effect]}).end(store(column, stored))) == []


@pytest.mark.parametrize("literal", ["i: many", "i: 1.5", "d: 2025-02-30", "e: late", "b: maybe"])
def test_a_literal_that_is_no_value_of_the_type_cannot_be_judged(desk, literal):
    write = store("i", "1")
    assert desk.open(f"expect: [{{table: kinds, values: {{{literal}}}}}]").end(write).errors
    forbidden = f"require: [{{table: kinds, key: {{{literal}}}, check: false}}]"
    assert desk.open(forbidden).commit(write).errors


def test_a_computed_fraction_is_not_rounded_into_an_integer(desk):
    policy = 'expect: [{table: kinds, computed: {i: 10.4, e: "null", t: "null"}}]'
    (finding,) = desk.open(policy).end(store("i", "10")).findings
    assert (finding.column, str(finding.expected), finding.actual) == ("i", "10.4", 10)


def test_a_finding_gives_an_expected_boolean_as_one(desk):
    request = {"expect": [{"table": "kinds", "op": "insert", "values": {"b": False}}]}
    attempt = desk.open("expect: [{table: kinds, values: {b: no}}]", request=request)
    findings = attempt.end(store("b", "true")).findings
    assert [(finding.expected, finding.actual) for finding in findings] == [(False, True)] * 2


def test_a_requests_literals_stay_out_of_the_sql(desk):
    texts = set()
    for at in ("10:00", "11:00"):
        key = {"day": "2025-01-01", "at": at}
        attempt = desk.open(request={"expect": [{"table": "slots", "op": "insert", "key": key}]})
        assert kinds(attempt.end(f"insert into slots values ('2025-01-01', '{at}')")) == []
        texts.add(tuple(query.sql for batch in attempt.reader.batches for query in batch))
    assert len(texts) == 1


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        ({"expect": [{"table": "t", "where": "true"}]}, "expect.0.where: unknown key `where`"),
        ({"expect": [{"table": "t", "op": "upsert"}]}, "must be 'insert', 'update' or 'delete'"),
        ({"expect": [{"op": "insert"}]}, "`table` is missing"),
        ({"expect": [], "ignore": ["updated_at"]}, r"\*\.updated_at"),
        ({"expect": {}}, "must be a list"),
        ({"mode": "enforce"}, "`expect` is missing"),
    ],
)
def test_a_malformed_request(request_, complaint):
    with pytest.raises(BadInput, match=complaint):
        PolicySet().with_request(request_)
