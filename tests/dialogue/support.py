"""The policy of the docs, and spans made by hand."""

import json
import re
import secrets
from pathlib import Path

from statewatch.ledger import reading

ROOT = Path(__file__).parents[2]
[POLICY] = re.findall(r"```yaml\n(version.*?)```", (ROOT / "docs/dialogue.md").read_text(), re.S)
SCHEMA = """
create table customers (id int primary key, email text);
create table refunds (id serial primary key, amount numeric);
insert into customers select n, 'old@example.org' from generate_series(1, 9) n;
"""


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def texts(run):
    return [message["text"] for message in run["messages"]]


def recorded(app, run):
    with reading.connect(app.ledger_url) as connection:
        return reading.load_run(connection, run)


def open_in_trace(sidecar, trace=None):
    trace = trace or secrets.token_hex(16)
    headers = {"traceparent": f"00-{trace}-{'1' * 16}-01"}
    opened = sidecar.http.post("/v1/runs", json={"workflow": "support"}, headers=headers)
    return opened.json()["id"], trace


def span(trace, at, given, answered, attributes=None, **fields):
    values = {
        "gen_ai.input.messages": json.dumps(given),
        "gen_ai.output.messages": json.dumps(answered),
        **(attributes or {}),
    }
    pairs = [{"key": key, "value": {"stringValue": text}} for key, text in values.items()]
    ids = {"traceId": trace.upper(), "spanId": f"{at:016x}"}
    return {**ids, "startTimeUnixNano": str(at), "attributes": pairs, **fields}


def export(sidecar, *spans):
    assert sidecar.post("/v1/traces", resourceSpans=[{"scopeSpans": [{"spans": spans}]}]) == {}
