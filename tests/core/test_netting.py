"""Net changes against their definition: the difference between two states of a table."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from statewatch.core.netting import NetChanges, changes_between
from statewatch.core.records import Change, Column, Table

COLUMNS = tuple(Column(name, "text", "text") for name in ("id", "region", "note"))
KEYED = Table("public", "keyed", COLUMNS, ("id",))
TABLES = [
    KEYED,
    Table("public", "keyless", COLUMNS, ()),
    Table("public", "parted", COLUMNS, ("id", "region"), anchor=("id",)),
    Table("public", "parted_keyless", COLUMNS, (), anchor=("id", "note")),
]
rows = st.tuples(st.sampled_from("12"), st.sampled_from("xyz"), st.sampled_from(["a", None]))


def bag(changes):
    return Counter((change.before, change.after) for change in changes)


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
@settings(max_examples=120)
@given(data=st.data())
def test_any_path_nets_to_the_difference_of_its_ends(table, data):
    state = st.lists(rows, max_size=4, unique_by=table.identity if table.key else None)
    first, *later = data.draw(st.lists(state, min_size=2, max_size=6))
    net, mirror, previous = NetChanges(), {}, first
    for current in later:
        changes = changes_between(table, previous, current)
        size = net.size_with(changes)
        mirror |= net.preview(changes)
        net.add(changes)
        assert bag(net) == bag(changes_between(table, first, current))
        assert bag(net) == bag(filter(None, mirror.values()))
        assert len(net) == size
        replayed = Counter(first) - Counter(change.before for change in net)
        assert replayed + Counter(c.after for c in net if c.after) == Counter(current)
        previous = current


@given(st.lists(st.tuples(st.booleans(), st.sampled_from("abc")), max_size=10))
def test_another_writers_column_is_never_the_runs(writes):
    row, net = ("1", "a", "a"), NetChanges()
    for ours, value in writes:
        before, row = row, ("1", value, row[2]) if ours else ("1", row[1], value)
        if ours:
            net.add(changes_between(KEYED, [before], [row]))
    found = [(c.changed_columns(), c.before[1], c.after[1]) for c in net]
    assert found == ([(["region"], "a", row[1])] if row[1] != "a" else [])


def test_a_changed_key_is_a_delete_and_an_insert():
    changes = changes_between(KEYED, [("1", "x", "a")], [("2", "x", "a")])
    assert [change.op for change in changes] == ["delete", "insert"]


def test_a_key_is_one_key_however_it_is_spelt():
    table = Table("public", "prices", (Column("price", "numeric", "numeric"),), ("price",))
    assert not NetChanges([Change(table, ("25",), None), Change(table, None, ("25.00",))])
