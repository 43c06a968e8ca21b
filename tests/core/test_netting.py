"""Net changes against their definition: the difference between two states of a table."""

import asyncio
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from statewatch.core.netting import NetChanges, changes_between
from statewatch.core.pacing import MANY_ROWS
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


SPELLINGS = {
    "int4": str,
    "float8": lambda cents: str(cents / 4),
    "numeric": lambda cents: f"{Decimal(cents) / 100:.2f}",
    "money": lambda cents: f"{'-' * (cents < 0)}${abs(cents) * 10:,}.00",
}
moves = st.tuples(st.sampled_from([0, 1, None]), st.sampled_from([1, 2]), st.integers(-3, 3))


@pytest.mark.parametrize("base", SPELLINGS)
@settings(max_examples=150, derandomize=True)
@given(st.lists(moves, max_size=14))
def test_each_run_nets_to_the_sum_of_its_own_steps(base, writes):
    """Two runs and an outsider, who is None, move the two amounts of one row."""
    table = Table("public", "t", (COLUMNS[0], *(Column(n, base, base) for n in "ab")), ("id",))
    spelt, amounts = SPELLINGS[base], {1: 99, 2: 0}
    nets, sums, last_written = [NetChanges(), NetChanges()], Counter(), {}
    for writer, at, step in writes:
        before = ("1", *map(spelt, amounts.values()))
        amounts[at] += step
        if writer is not None and step:
            after = ("1", *map(spelt, amounts.values()))
            nets[writer].add(changes_between(table, [before], [after]))
            sums[writer, at] += step
            last_written[writer, at] = amounts[at]
    for writer, net in enumerate(nets):
        moved = [at for at in amounts if sums[writer, at]]
        assert len(net) == bool(moved)
        for change in net:
            assert [table.positions[name] for name in change.changed_columns()] == moved
            for at in moved:
                new = last_written[writer, at]
                assert not table.differs(at, change.after[at], spelt(new))
                assert not table.differs(at, change.before[at], spelt(new - sums[writer, at]))


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.booleans(), max_size=12))
def test_inserts_and_deletes_are_the_runs_own_whoever_undoes_them(writers):
    """Each write inserts the record if it is absent, and otherwise deletes it."""
    row, net, own = ("1", "x", "a"), NetChanges(), Counter()
    for number, ours in enumerate(writers):
        if ours:
            change = Change(KEYED, row, None) if number % 2 else Change(KEYED, None, row)
            net.add([change])
            own[change.op] += 1
    found = Counter(change.op for change in net)
    assert found["insert"] - found["delete"] == own["insert"] - own["delete"]
    assert found <= own


def test_ids_are_not_added_up():
    table = Table("public", "t", (COLUMNS[0], Column("owner_id", "integer", "int4")), ("id",))
    net = NetChanges([Change(table, ("1", "2"), ("1", "3")), Change(table, ("1", "5"), ("1", "4"))])
    assert bag(net) == {(("1", "2"), ("1", "4")): 1}


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_prepared_commit_nets_with_what_was_added_meanwhile(interrupted):
    many = [Change(KEYED, (str(n), "x", "b"), (str(n), "x", "c")) for n in range(MANY_ROWS + 1)]
    between = [Change(KEYED, ("0", "x", "a"), ("0", "x", "b"))] if interrupted else []
    net = NetChanges()

    async def prepare():
        preparing = asyncio.create_task(net.prepare(many))
        await asyncio.sleep(0)
        assert not preparing.done()
        if between:
            net.add(between)
        await preparing

    asyncio.run(prepare())
    net.add(many)
    assert bag(net) == bag(NetChanges(between + many))
