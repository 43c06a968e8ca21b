"""Reading PostgreSQL's text, checked against PostgreSQL."""

from datetime import UTC, datetime

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from statewatch.core import jsontext
from statewatch.core.values import array_literal, comparable, identifying, parse_record, to_json

texts = st.none() | st.just("NULL") | st.text(' ,"\\(){}\n\taé😀', max_size=6)
numbers = st.integers(-(10**30), 10**30) | st.decimals(allow_nan=False, allow_infinity=False)
documents = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, "1", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def ask(cluster):
    with psycopg.connect(cluster.url(), autocommit=True, options="-c timezone=UTC") as connection:
        yield lambda sql, *params: connection.execute(f"select {sql}", params).fetchone()


@given(st.lists(texts, min_size=1, max_size=5))
def test_a_record_splits_into_its_fields(ask, fields):
    [text] = ask(f"row({', '.join(['%s::text'] * len(fields))})::text", *fields)
    assert parse_record(text) == tuple(fields)


@given(st.lists(texts, max_size=4))
def test_an_array_goes_there_and_back(ask, items):
    received, text, nested = ask(
        "a, a::text, array[a, a]::text from cast(%s as text[]) a", array_literal(items)
    )
    assert received == to_json("_text", text) == items
    assert to_json("_text", nested) == ([items, items] if items else [])


@given(numbers, st.floats(allow_nan=False, allow_infinity=False), st.datetimes())
def test_json_values_are_exact(ask, number, double, moment):
    moment = moment.replace(tzinfo=UTC)
    [record] = ask("row(%s::numeric, %s::float8, %s::timestamptz)::text", number, double, moment)
    values = list(map(to_json, ("numeric", "float8", "timestamptz"), parse_record(record)))
    read = jsontext.loads(jsontext.dumps(values))
    assert (read[0], float(read[1]), datetime.fromisoformat(read[2])) == (number, double, moment)


@given(st.lists(st.none() | documents.map(lambda d: jsontext.dumps(d).decode()), max_size=6))
def test_jsonb_is_equal_when_postgresql_says_so(ask, given_texts):
    [pairs] = ask(
        "array(select array[a::text, b::text, (a is not distinct from b)::text] "
        "from cast(%s as jsonb[]) j, unnest(j) a, unnest(j) b)",
        array_literal(given_texts),
    )
    for one, other, same in pairs:
        assert (comparable("jsonb", one) == comparable("jsonb", other)) == (same == "true")


@pytest.mark.parametrize("depth", [49, 50, 600, 5000])
def test_deep_json_can_be_compared(depth):
    one, same, other = (comparable("json", "[" * depth + core + "]" * depth) for core in "112")
    assert one == same != other


@pytest.mark.parametrize(
    "text", ["1e9999999999999999999999", "NaN", "[" * 100_000, "9" * 5000], ids=len
)
def test_json_that_cannot_be_read_is_a_value_error(text):
    with pytest.raises(ValueError, match=r"."):
        jsontext.loads(text)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [("1.50", "1.5", True), ("2.0", "2", True), ("10", "100", False), ('"1.0"', '"1.00"', False)],
)
@pytest.mark.parametrize("padding", [10, 300_000])
def test_json_compares_alike_whatever_its_size(one, other, same, padding):
    texts = [f'["{"x" * padding}\\"", {value}]' for value in (one, other)]
    for form in (comparable, identifying):
        assert (form("jsonb", texts[0]) == form("jsonb", texts[1])) is same
