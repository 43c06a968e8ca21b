import psycopg
import pytest

from statewatch.ledger import reading
from statewatch.ledger.format import COLUMNS, link
from statewatch.ledger.verifying import verify_ledger
from tests.ledger.recording import as_superuser

TABLES = ("entries", "chain", "approvals", "open_runs")
LAST = "(select max(seq) from entries)"
ENDING = "(select seq from entries where run = 'silent' and kind = 'end')"
SOLVED = "(select min(seq) from entries where seq >= 4 and strpos(body, 'solved') > 0)"


@pytest.fixture(scope="module")
def saved(filled):
    as_superuser(filled, *(f"create table saved_{t} as table statewatch.{t}" for t in TABLES))
    return filled


@pytest.fixture
def alter(saved):
    """alter(sql) changes the ledger until the test ends."""
    yield lambda sql: as_superuser(saved, "set search_path = statewatch", sql)
    restore = (
        f"delete from statewatch.{t}; insert into statewatch.{t} table saved_{t}" for t in TABLES
    )
    as_superuser(saved, *restore)


def verdict(app):
    with reading.connect(app.ledger_url, seal=False) as connection:
        return verify_ledger(connection)


def number(app, seq):
    return app.sql(f"select {seq}".replace("from entries", "from statewatch.entries"))[0][0]


def copy_of(source, seq):
    columns = ", ".join(COLUMNS)
    return (
        f"insert into entries select {seq}, {columns}, hash, body from entries where seq={source}"
    )


def rehash(app):
    """What someone with full rights would do to hide a change."""
    with psycopg.connect(app.superuser_url) as connection:
        previous = bytes(32)
        rows = connection.execute("select seq, body from statewatch.entries order by seq")
        for seq, body in rows.fetchall():
            previous = link(previous, seq, body.encode())
            update = "update statewatch.entries set hash = %s where seq = %s"
            connection.execute(update, [previous, seq])
        connection.execute("update statewatch.chain set seq = %s, hash = %s", [seq, previous])


def test_an_untouched_ledger_verifies(filled, command):
    result = command("audit", "verify", "--ledger", filled.ledger_url, "--json")
    assert (result.status, result.json()["entries"]) == (0, number(filled, LAST))
    signed = command(
        "audit", "verify", "--ledger", filled.ledger_url, "--public-key", filled.public_key
    )
    assert signed.status == 0
    assert f"vouches for {number(filled, LAST) - 1} of them" in signed.out


def test_every_table_is_checked_or_holds_no_record(filled):
    """The search index and the alarms are no records: they are made anew from the entries."""
    tables = filled.sql(
        "select distinct table_name from information_schema.role_table_grants "
        "where grantee = 'statewatch_ledger' and table_schema = 'statewatch'"
    )
    for table in {name for (name,) in tables} - {
        "entry_terms",
        "seen_columns",
        "index_cursor",
        "alarms",
    }:
        used = " where piece <> ''" if table == "reserve" else ""  # the rest of it is padding
        assert table in TABLES or not filled.sql(f"select 1 from statewatch.{table}{used}")


@pytest.mark.parametrize(
    ("sql", "first_bad"),
    [
        ("update entries set body = replace(body, 'solved', 'hold') where seq >= 4", SOLVED),
        ("update entries set body = body || ' ' where seq = 1", 1),
        ("update entries set hash = sha256(hash) where seq = 5", 5),
        (f"update entries set hash = sha256(hash) where seq = {LAST}", LAST),
        ("update entries set at = 'infinity' where seq = 6", 6),
        ("delete from entries where seq = 1", 1),
        ("delete from entries where seq in (5, 9)", 5),
        (f"delete from entries where seq = {LAST}", LAST),
        ("delete from entries", 1),
        (copy_of(4, 0), 0),
        (copy_of(4, -7), -7),
        (copy_of(4, f"{LAST} + 1"), f"{LAST} + 1"),
        (
            "update entries set seq = -seq - 1 where seq >= 5;"
            f"update entries set seq = -seq where seq < 0; {copy_of(4, 5)}",
            5,
        ),
        (
            "update entries set seq = -seq where seq in (5, 6);"
            "update entries set seq = 11 + seq where seq < 0",
            5,
        ),
        ("update entries set seq = 999 where seq = 3", 3),
        ("update chain set seq = seq - 1", LAST),
        ("update chain set seq = seq + 1", f"{LAST} + 1"),
        ("update chain set hash = sha256(hash)", LAST),
        ("update chain set pruned_hash = hash", 1),
        ("delete from chain", None),
        (
            "update chain set (pruned_seq, pruned_hash) = (select seq, hash from entries where "
            "seq = 2); delete from entries where seq <= 2",
            1,
        ),
    ],
)
def test_verify_names_the_first_bad_entry(saved, alter, sql, first_bad):
    expected = None if first_bad is None else number(saved, first_bad)
    alter(sql)
    report = verdict(saved)
    assert (report.ok, report.bad_entry) == (False, expected), report.problem


def columns_of(app, table):
    return app.sql(
        "select attname, format_type(atttypid, null) from pg_attribute "
        "where attrelid = %s::regclass and attnum > 0",
        [f"statewatch.{table}"],
    )


OTHER = {
    "text": "'denied'",
    "text[]": "'{other}'",
    "boolean": "not {}",
    "integer": "{} + 1",
    "numeric": "{} + 1",
    "timestamp with time zone": "coalesce({}, now()) + '1 microsecond'",
}


@pytest.mark.parametrize(
    ("table", "row"), [("entries", f"seq = {ENDING}"), ("approvals", "state = 'approved'")]
)
def test_no_column_can_be_edited(saved, table, row):
    columns = [(name, kind) for name, kind in columns_of(saved, table) if kind in OTHER]
    assert len(columns) > 15
    with psycopg.connect(saved.superuser_url, autocommit=True) as connection:
        connection.execute("set search_path = statewatch")
        for name, kind in columns:
            where = f"from {table} where {row}"
            [(place, old)] = connection.execute(f"select ctid::text, {name} {where}")
            update = f"update {table} set {name} = {{}} where ctid = %s::tid returning ctid::text"
            [(place,)] = connection.execute(update.format(OTHER[kind].replace("{}", name)), [place])
            ok = verdict(saved).ok
            connection.execute(update.format("%s"), [old, place])
            assert not ok, name
    assert verdict(saved).ok


@pytest.mark.parametrize(
    "sql",
    [
        "update approvals set state = 'approved'",
        "delete from approvals where state = 'pending'",
        "insert into approvals select 'ap-forged', agent, 'f', policy, rule, summary, run,"
        " workflow, 'approved', requested_at, seconds, expires_at from approvals limit 1",
        "update approvals a set fingerprint = b.fingerprint from approvals b where a.id <> b.id",
        "update open_runs set id = 'other'",
        "delete from open_runs",
        "insert into open_runs values ('good', null, now())",
        "insert into open_runs values ('invented', null, now())",
    ],
)
def test_the_other_tables_must_agree_with_the_chain(saved, alter, command, sql):
    alter(sql)
    result = command("audit", "verify", "--ledger", saved.ledger_url)
    assert (result.status, "was altered" in result.out) == (1, True)


@pytest.mark.parametrize(("padded", "words"), [(True, "rewritten"), (False, "cut off")])
def test_a_rehashed_chain_fails_only_against_something_from_outside(
    saved, alter, command, tmp_path, padded, words
):
    log = tmp_path / "sidecar.log"
    log.write_text(f'noise\n{{"event":"checkpoint","checkpoint":"{verdict(saved).checkpoint}"}}\n')
    signatures = saved.sql("select seq from statewatch.entries where kind = 'checkpoint'")
    alter("delete from entries where kind = 'checkpoint'")
    for (seq,) in signatures if padded else signatures[:-1]:
        alter(copy_of(2, seq))
    rehash(saved)
    verify = ("audit", "verify", "--ledger", saved.ledger_url)
    assert command(*verify).status == 0
    result = command(*verify, "--checkpoint", log)
    assert (result.status, words in result.out) == (1, True), result.out
    assert command(*verify, "--public-key", saved.public_key).status == 1


def test_a_signed_checkpoint_exposes_a_rehashed_chain(saved, alter):
    alter("update entries set body = replace(body, 'solved', 'hold')")
    rehash(saved)
    assert "rewritten" in verdict(saved).problem


def test_another_key_is_refused(filled, command, tmp_path):
    key = tmp_path / "other.pem"
    assert command("audit", "keygen", key).status == 0
    assert key.stat().st_mode & 0o777 == 0o600
    assert command("audit", "keygen", key).status == 2
    verify = ("audit", "verify", "--ledger", filled.ledger_url, "--public-key")
    assert command(*verify, f"{key}.pub").status == 1
    assert command(*verify, f"{key}.pub", "--public-key", filled.public_key).status == 0
    assert "no Ed25519 public key" in command(*verify, key).err


def test_the_newest_entries_can_be_checked_alone(saved, alter):
    alter("update entries set body = '' where seq = 2")
    with reading.connect(saved.ledger_url) as connection:
        assert verify_ledger(connection, last=5).entries == 5
        assert verify_ledger(connection, last=1000).bad_entry == 2
