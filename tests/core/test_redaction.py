from statewatch.core.records import Column, Table
from statewatch.core.redaction import Redaction, is_redacted

COLUMNS = tuple(Column(name, "text", "text") for name in ("id", "email", "phone"))


def test_a_column_is_named_with_or_without_its_schema():
    redaction = Redaction(b"key", ["people.email", "crm.people.ph*"])
    table = Table("crm", "people", COLUMNS, ("id",))
    hashed = redaction.row(table, ("1", "a@example.com", "555"))
    assert [is_redacted(value) for value in hashed] == [False, True, True]
    assert redaction.row(table, hashed) == hashed
    assert redaction.row(table, ("1", None, None)) == ("1", None, None)


def test_a_value_has_one_hash_wherever_it_appears_under_one_key():
    redaction = Redaction(b"key", arguments=["email"], params=["email"])
    hashed = redaction.digest("a@example.com")
    arguments = {"to": [{"email": "a@example.com", "name": "Ada"}]}
    assert redaction.arguments("send", arguments) == {"to": [{"email": hashed, "name": "Ada"}]}
    assert redaction.params({"email": "a@example.com"}) == {"email": hashed}
    assert Redaction(b"another").digest("a@example.com") != hashed
