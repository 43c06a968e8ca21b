"""Verdicts on records that someone else writes between two of a run's commits."""

import pytest

COLUMNS = "update kinds set "


def verdict(desk, rules, *steps, start="id = 1"):
    """The run takes the first step, someone else the second, and so on."""
    attempt = desk.open(rules)

    def as_someone_else(statement):
        desk.sql(statement)
        desk.wait(desk.capture.take())

    as_someone_else(f"insert into kinds (id, i, t) values (1, 100, 'open'); {COLUMNS}{start}")
    for number, step in enumerate(steps):
        whole = step if step.startswith(("insert", "delete")) else COLUMNS + step
        (as_someone_else if number % 2 else attempt.commit)(whole)
    judgement = attempt.end()
    assert all("someone else" in error.message for error in judgement.errors), judgement.errors
    return "fail" if judgement.findings else "error" if judgement.errors else "pass"


def expect(rule):
    return f"expect: [{{table: kinds, {rule}}}]"


NOTHING = "expect: []"
TWO_LESS = expect("op: update, computed: {i: old.i - 2}")
FIVE = expect("op: update, values: {i: 5}")


@pytest.mark.parametrize(
    ("rules", "steps", "wanted"),
    [
        (TWO_LESS, ["i = i - 1", "i = i - 1", "i = i - 1", "i = i - 1"], "pass"),
        (TWO_LESS, ["i = i - 10", "i = i + 18", "i = i - 10"], "fail"),
        (TWO_LESS, ["i = i - 10", "i = i - 2", "i = i + 10"], "fail"),
        (TWO_LESS, ["i = i - 1", "i = i + 2", "i = i - 1"], "pass"),
        (TWO_LESS, ["i = i - 1", "i = 2147483647", "i = i - 1"], "error"),
        (TWO_LESS, ["i = null", "i = 99", "i = i - 1"], "error"),
        (NOTHING, ["i = i - 1", "i = i + 2", "i = i - 1"], "fail"),
        (NOTHING, ["i = i + 5", "i = i + 3", "i = i - 5"], "pass"),
        (FIVE, ["i = 7", "i = 50", "i = 5", "i = 6"], "pass"),
        (FIVE, ["i = 5", "i = -90", "i = 5"], "pass"),
        (FIVE, ["i = 5", "i = -89", "i = 6"], "fail"),
        (FIVE, ["i = null", "i = 2147483647", "i = 5"], "pass"),
    ],
)
def test_a_numbers_change_is_the_sum_of_the_runs_own_steps(desk, rules, steps, wanted):
    assert verdict(desk, rules, *steps) == wanted


@pytest.mark.parametrize(
    ("column", "start", "theirs", "wanted"),
    [
        ("n", "10.25", "n + 0.01", "pass"),
        ("n", "10.25", "99999999.99", "error"),
        ("n", "10.25", "'NaN'", "fail"),  # the run's second step changes nothing
        ("f", "10.5", "f + 0.25", "pass"),
        ("f", "10.1", "f + 0.3", "error"),
    ],
)
def test_only_exact_sums_count(desk, column, start, theirs, wanted):
    rules = expect(f"op: update, computed: {{{column}: old.{column} - 2}}")
    own = f"{column} = {column} - 1"
    steps = (own, f"{column} = {theirs}", own)
    assert verdict(desk, rules, *steps, start=f"{column} = {start}") == wanted


STATUSES = ["t = 'pending'", "t = 'hold'", "t = 'solved'"]
TAGS = ["ta = ta || '{x}'", "ta = ta || '{theirs}'", "ta = ta || '{y}'"]
UNTAGGING = [*TAGS[:2], "ta = array_remove(ta, 'x')"]
KEYS = [f"jb = coalesce(jb, '{{}}') || '{{\"{key}\": 1}}'" for key in "abc"]
NOTES = ["t = t || 'x'", "t = t || 'Z'", "t = t || 'y'"]
STAMPS = [f"i = i - 1, tz = '2026-01-0{day}'" for day in (1, 2, 3)]
BESIDE = ["i = i - 1", "t = 'closed'", "i = i - 1"]


@pytest.mark.parametrize(
    ("rules", "steps", "wanted"),
    [
        (expect("op: update, values: {t: solved}"), STATUSES, "pass"),
        (expect("op: update, values: {t: hold}"), STATUSES, "fail"),
        (expect("op: update, check: old.t <> 'closed'"), STATUSES, "pass"),
        (expect("op: update, check: old.t <> 'hold'"), STATUSES, "error"),
        (expect("op: update, where: old.t = 'open'"), STATUSES, "error"),
        ("require: [{table: kinds, at: end, check: old.t = 'hold'}]", STATUSES, "error"),
        (NOTHING, STATUSES, "fail"),
        (NOTHING, ["t = 'pending'", "t = 'hold'", "t = 'open'"], "error"),
        (expect("op: update, computed: {t: old.t || 'xy'}"), NOTES, "error"),
        (expect("op: update, check: cardinality(new.ta) = cardinality(old.ta) + 3"), TAGS, "error"),
        (expect("op: update, columns: [ta]"), TAGS, "pass"),
        (NOTHING, TAGS, "fail"),
        (NOTHING, UNTAGGING, "error"),
        (expect("op: update, check: new.jb -> 'b' is not distinct from old.jb"), KEYS, "error"),
        (expect("op: update, check: new.jb ? 'c'"), KEYS, "pass"),
        (f"ignore: [kinds.tz]\n{TWO_LESS}", STAMPS, "pass"),
        (TWO_LESS, STAMPS, "fail"),
        (TWO_LESS, BESIDE, "pass"),
        (expect("op: update, check: new.t = old.t"), BESIDE, "pass"),
        (expect("op: update, values: {t: closed}, columns: [i]"), BESIDE, "error"),
    ],
)
def test_other_columns_are_an_error_only_where_the_result_depends_on_them(
    desk, rules, steps, wanted
):
    assert verdict(desk, rules, *steps) == wanted


INSERT, DELETE = "insert into kinds (id, i) values (2, 10)", "delete from kinds where id = 2"
AGAIN, GONE = "insert into kinds (id, i, t) values (1, 5, 'open')", "delete from kinds"
TOPPING_UP = [INSERT, "i = i + 5 where id = 2", "i = i - 1 where id = 2"]


@pytest.mark.parametrize(
    ("rules", "steps", "wanted"),
    [
        (expect("op: insert, values: {i: 14}"), TOPPING_UP, "pass"),
        (expect("op: insert, values: {i: 9}"), TOPPING_UP, "error"),
        (expect("op: insert, values: {i: 10}"), TOPPING_UP, "fail"),
        (
            expect("op: insert, values: {i: 10, t: x}"),
            [*TOPPING_UP[:2], "t = 'x' where id = 2"],
            "pass",
        ),
        (NOTHING, [*TOPPING_UP[:2], DELETE], "pass"),
        (expect("op: insert"), [INSERT, DELETE, INSERT], "error"),
        ("allow: [{table: kinds, op: insert}]", [INSERT, DELETE, INSERT], "pass"),
        (FIVE, ["i = 7", GONE, AGAIN], "fail"),
        (NOTHING, [GONE, AGAIN, "i = 100"], "fail"),
        ("allow: [{table: kinds, op: update}]", [GONE, AGAIN, "i = 6"], "error"),
    ],
)
def test_records_that_come_and_go(desk, rules, steps, wanted):
    assert verdict(desk, rules, *steps) == wanted
