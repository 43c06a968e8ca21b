"""The overview's chart while the clock passes midnight, in a database that is not on UTC."""

import html
import re
from datetime import UTC, datetime

import pytest
from starlette.testclient import TestClient

from statewatch.config.settings import Address
from statewatch.console.access import Access, AccessOptions
from statewatch.console.app import build_app
from statewatch.ledger.times import parse_time
from tests.ledger.recording import WRONG, Recorder, end, new_run

# Around the leap day, and the first change of New York's clocks after it.
ENDINGS = (
    "2024-02-28 23:59:59.999999",
    "2024-02-29 00:00:00",
    "2024-03-09 00:30:00",
    "2024-03-09 23:59:59.999999",
    "2024-03-10 00:00:00",
    "2024-03-10 07:00:00",
)


@pytest.fixture
def set_clock(monkeypatch):
    def set_to(text):
        moment = datetime.fromisoformat(text).replace(tzinfo=UTC)
        for module in ("console.overview", "ledger.times"):
            monkeypatch.setattr(f"statewatch.{module}.now", lambda: moment)

    return set_to


def bars(browser, window):
    """Each bar's count by its start, once it is seen to lead to as many runs."""
    page = browser.get(f"/?window={window}").raise_for_status().text
    found = re.findall(r'href="([^"]+)" aria-label="(\d+) silent failures? from 2024-(.{11})', page)
    for address, count, _ in found:
        assert browser.get(html.unescape(address)).text.count('href="/runs/') == int(count)
    return {start: int(count) for _, count, start in found}


def test_each_failure_is_in_one_bar_as_days_go_by(make_app, set_clock):
    app = make_app()
    app.sql(f"alter database {app.name} set timezone = 'America/New_York'")
    store = Recorder(app)
    store.start()

    def fail_at(*times):
        for text in times:
            run = end(new_run(origin="transaction"), [WRONG])
            run.started_at = run.ended_at = parse_time(text)
            store.note_end(run)
        store.flush()

    fail_at(*ENDINGS[:4])
    set_clock("2024-03-09 23:59:59.999999")
    console = build_app(app.ledger_url, Access(AccessOptions(), Address("127.0.0.1", 0)))
    browser = TestClient(console, base_url="http://localhost")
    assert bars(browser, "1h") == {"03-09 23:58": 1}
    assert bars(browser, "24h") == {"03-09 00:00": 1, "03-09 23:00": 1}

    fail_at(ENDINGS[4])  # by a sidecar whose clock is ahead
    assert bars(browser, "30d") == {"02-28 00:00": 1, "02-29 00:00": 1, "03-09 00:00": 3}

    set_clock("2024-03-10 00:00:00")
    assert bars(browser, "1h") == {"03-09 23:58": 1, "03-10 00:00": 1}
    assert bars(browser, "24h") == {"03-09 23:00": 1, "03-10 00:00": 1}

    set_clock("2024-03-10 07:30:00")
    fail_at(ENDINGS[5])
    store.stop()
    starts = ("03-09 00:00", "03-09 18:00", "03-10 00:00", "03-10 06:00")
    assert bars(browser, "7d") == dict.fromkeys(starts, 1)

    set_clock("2024-03-29 00:00:00")
    assert bars(browser, "30d") == {"02-29 00:00": 1, "03-09 00:00": 2, "03-10 00:00": 2}
    assert bars(browser, "7d") == {}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Today", "2024-01-01 00:00"),
        ("yesterday", "2023-12-31 00:00"),
        ("00:05", "2024-01-01 00:05"),
        ("21:00", "2023-12-31 21:00"),
        ("Dec 30", "2023-12-30 00:00"),
        ("2024-01-01 00:07:00 UTC", "2024-01-01 00:07"),
    ],
)
def test_times_just_after_midnight(set_clock, text, expected):
    set_clock("2024-01-01 00:10")
    assert parse_time(text) == datetime.fromisoformat(expected).replace(tzinfo=UTC)
