from decimal import Decimal

import psycopg
import pytest
from pydantic import ValidationError

from statewatch.config.servers import COLUMN_TYPES, ServerSettings
from statewatch.config.settings import Settings
from statewatch.core import values
from statewatch.core.errors import BadInput
from statewatch.core.records import Column, Table
from statewatch.mcp.environment import child_command, child_environment
from statewatch.mcp.probes import virtual_tables
from statewatch.mcp.rows import Unreadable, rows_of

URL = {"url": "http://127.0.0.1:1/mcp"}
TABLES = {"tables": {"t": {"key": "id", "columns": {"id": "int"}}}}
PROBE = {"tool": "set", "table": "t", "read": "get"}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({}, "either `url` or `command`"),
        ({**URL, "command": ["x"]}, "either `url` or `command`"),
        ({**URL, "workers": 2}, "list a URL for each under `replicas`"),
        ({"command": ["x"], "workers": 0}, "greater than or equal to 1"),
        ({**URL, "replicas": ["http://a"]}, "keep one"),
        ({"replicas": ["http://a", "http://a"]}, "a URL twice"),
        ({"url": "localhost:8000"}, "http or https URL"),
        ({"command": "python server.py"}, "as a list"),
        ({**URL, "errors": {"transient": "("}}, "no regular expression"),
        ({**URL, "probes": [PROBE]}, "names the table 't'"),
        ({**URL, **TABLES, "probes": [{**PROBE, "records": "a["}]}, "no JMESPath"),
        ({**URL, "tables": {"t": {"key": "id", "columns": {"a": "text"}}}}, "not under `columns`"),
        ({**URL, "tables": {"t": {"key": "id", "columns": {"id": "str"}}}}, "no column type"),
    ],
)
def test_a_mistake_in_a_server_is_named(given, said):
    with pytest.raises(ValidationError, match=said):
        ServerSettings(**given)


def test_servers_may_share_a_virtual_table_only_if_they_agree_on_it():
    other = {"tables": {"t": {"key": "id", "columns": {"id": "text"}}}}
    assert len(virtual_tables(Settings(ledger="x", mcp=dict.fromkeys("ab", URL | TABLES)))) == 1
    with pytest.raises(BadInput, match="table t differently"):
        virtual_tables(Settings(ledger="x", mcp={"a": URL | TABLES, "b": URL | other}))


def test_a_child_gets_the_gate_and_none_of_the_credentials():
    settings = Settings(
        database="postgresql://agent:p%40ss@db/app",
        ledger="host=db password=ledger-secret",
        http_token="token",
    )
    inherited = {
        "DATABASE_URL": "postgresql://owner@db/app",
        "STATEWATCH_PG_PASSWORD": "x",
        "PGPASSWORD": "x",
        "PGSSLMODE": "require",
        "COPY": "postgres://agent:p%40ss@db:5432/app",
        "DB_PASSWORD": "p@ss",
        "LEDGER_PASSWORD": "ledger-secret",
        "BEARER": "token",
        "PGTZ": "UTC",
        "CRM_KEY": "its own",
    }
    server = ServerSettings(command=["x"], env={"LEVEL": 3})
    assert child_environment(inherited, settings, server, "gate") == {
        "DATABASE_URL": "gate",
        "DATABASE_URI": "gate",
        "PGTZ": "UTC",
        "CRM_KEY": "its own",
        "LEVEL": "3",
    }


@pytest.mark.parametrize(
    ("written", "given"),
    [
        ("--db={database_url}", "--db=postgresql://desk.2:pw@127.0.0.1:6432/app"),
        ("user={database_user}", "user=desk.2"),
        ("postgres://localhost:6432/app", "postgres://desk.2@localhost:6432/app"),
        ("postgresql+asyncpg://a:b@127.0.0.1:6432", "postgresql+asyncpg://desk.2:b@127.0.0.1:6432"),
        ("postgres://a@127.0.0.1:64321/other", "postgres://a@127.0.0.1:64321/other"),
    ],
)
def test_a_worker_gets_its_own_login_wherever_the_gate_is_named(written, given):
    server = ServerSettings(command=[written], env={"DB": written})
    gate = "postgresql://agent:pw@127.0.0.1:6432/app"
    assert child_command("desk", server, gate, "desk.2") == [given]
    assert child_environment({}, Settings(ledger="x"), server, gate, "desk.2")["DB"] == given


def cell(type, value):
    columns = (Column("id", "int", "int4"), Column("value", type, COLUMN_TYPES[type]))
    return rows_of(Table("public", "t", columns, ("id",)), {"id": 1, "value": value})[0][1]


@pytest.mark.parametrize(
    ("type", "value", "literal"),
    [
        ("text", 7, "7"),
        ("integer", Decimal("7.0"), "7"),
        ("bigint", "9007199254740993", "9007199254740993"),
        ("numeric", Decimal("1E+2"), "100"),
        ("boolean", False, "false"),
        ("date", "2025-10-01", "2025-10-01"),
        ("timestamp", "2025-10-01T12:00:00.500", "2025-10-01 12:00:00.5"),
        ("timestamptz", "2025-10-01T12:00:00+02:00", "2025-10-01 10:00Z"),
        ("uuid", "A" * 32, "a" * 32),
        ("jsonb", {"a": [Decimal("1.10"), True]}, '{"a": [1.1, true]}'),
        ("text[]", ["a", "b c", 'd"', "", "null", None], '{a,b c,d\\","","null",null}'),
    ],
)
def test_a_probed_value_is_what_postgresql_makes_of_it(cluster, type, value, literal):
    with psycopg.connect(cluster.url(), options="-c TimeZone=UTC") as connection:
        query = f"select format('%%s', %s::{type})"
        (theirs,) = connection.execute(query, [literal]).fetchone()
    base = COLUMN_TYPES[type]
    assert values.comparable(base, cell(type, value)) == values.comparable(base, theirs)


@pytest.mark.parametrize(
    ("type", "value"),
    [
        ("integer", "1.5"),
        ("integer", 2**31),
        ("integer", True),
        ("numeric", "NaN"),
        ("boolean", "maybe"),
        ("date", 5),
        ("text", "a\0b"),
        ("text[]", "a"),
    ],
)
def test_a_value_of_another_type_is_unreadable(type, value):
    with pytest.raises(Unreadable, match="value is not of type"):
        cell(type, value)
