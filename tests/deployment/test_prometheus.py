import json
import re
import shlex
from urllib.parse import urlsplit

import pytest
from typer.testing import CliRunner

from statewatch.cli import build_app
from statewatch.console.app import PAGES
from statewatch.database.cluster import free_port
from tests.deployment.programs import DESK, ROOT, documents, http, output, program, running
from tests.support.sidecar import eventually, statewatch

RULES = ROOT / "exporters/prometheus/rules.yaml"
ALERTS = {
    rule["alert"]: rule
    for rule in documents(RULES.read_text())[0]["groups"][0]["rules"]
    if "alert" in rule
}
DASHBOARD = json.loads((ROOT / "exporters/grafana/dashboard.json").read_text())
RUNBOOK = (ROOT / "docs/runbook.md").read_text()
POLICY = (ROOT / "statewatch/demo/policies/delayed-delivery.yaml").read_text()
CONSOLE = "http://127.0.0.1:8480"
CASES = [
    case
    for path in RULES.parent.glob("*_test.yaml")
    for case in documents(path.read_text())[0]["tests"]
]


def fired(alert):
    """What promtool's cases expect of this alert where it fires."""
    checks = [check for case in CASES for check in case.get("alert_rule_test", [])]
    return [each for check in checks if check["alertname"] == alert for each in check["exp_alerts"]]


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_has_a_runbook_section_and_a_case_in_which_it_fires(alert):
    page, anchor = ALERTS[alert]["annotations"]["runbook_url"].split("#")
    assert anchor == alert.lower()
    assert f"\n## {alert}\n" in (ROOT / page).read_text()
    assert fired(alert)


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_keeps_its_namespace_and_links_to_a_page_of_the_console(alert):
    assert all("namespace" in each["exp_labels"] for each in fired(alert))
    link = ALERTS[alert]["annotations"]["runs_url"]
    assert link.startswith(CONSOLE) and urlsplit(link).path in PAGES
    inserted = re.findall(r"{{ (\$labels.*?) }}", link)
    assert all(each.endswith("| urlquery") for each in inserted)


def test_no_rule_sums_over_namespaces():
    groupings = re.findall(r"\bby \((.*?)\)", RULES.read_text())
    assert groupings and [each for each in groupings if "namespace" not in each] == []


def test_no_panel_misses_the_count_with_which_a_series_first_appears():
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert [query for query in queries if "increase(" in query] == []


def commands(text):
    return re.findall(r"^statewatch ([a-z]+ .*)$", "".join(text.split("```")[1::2]), re.MULTILINE)


def test_the_runbooks_commands_and_flags_exist():
    app, found = build_app(), set(commands(RUNBOOK))
    assert len(found) > 10
    for command in found:
        assert CliRunner().invoke(app, [*command.split(), "--help"]).exit_code == 0, command


@pytest.mark.programs
def test_promtool_accepts_the_rules_and_their_cases():
    assert "SUCCESS" in output(program("promtool"), "check", "rules", RULES)
    cases = sorted(RULES.parent.glob("*_test.yaml"))
    assert output(program("promtool"), "test", "rules", *cases).count("SUCCESS") == len(cases)


@pytest.fixture
def sidecars(make_app, serve):
    app = make_app(DESK)
    return [serve(app, POLICY, agent="desk") for _ in range(2)]


@pytest.fixture
def prometheus(sidecars, tmp_path):
    """Ask a real Prometheus that scrapes both sidecars."""
    targets = [f"127.0.0.1:{sidecar.metrics_port}" for sidecar in sidecars]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "agents", "static_configs": [{"targets": targets}]}],
    }
    (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def ask(path, **params):
        answer = http.get(f"http://{address}/api/v1/{path}", params=params).json()
        assert answer["status"] == "success", (params, answer)
        return answer["data"]

    with running(
        tmp_path / "prometheus.log",
        program("prometheus"),
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
        "--enable-feature=exemplar-storage",
        ready=f"http://{address}/-/ready",
    ):
        yield ask


def play(sidecar, ticket, status, **fields):
    run = sidecar.open("delayed_delivery", params={"ticket_id": ticket}, **fields)
    call = sidecar.post(f"/v1/runs/{run}/calls", tool="update_ticket", arguments={})["id"]
    with sidecar.connect(run) as connection:
        connection.execute("update tickets set status = %s where id = %s", [status, ticket])
    sidecar.post(f"/v1/runs/{run}/calls/{call}/finish", is_error=False)
    return sidecar.finish(run)


def expanded(query):
    for variable in ("$agent", "$workflow"):
        query = query.replace(variable, ".*")
    return query.replace("$__range", "1h").replace("$__rate_interval", "5m")


@pytest.mark.programs
def test_the_first_silent_failure_pages_and_the_dashboard_shows_it(sidecars, prometheus):
    def values(query):
        return [float(row["value"][1]) for row in prometheus("query", query=query)["result"]]

    def firing():
        return [a["labels"] for a in prometheus("alerts")["alerts"] if a["state"] == "firing"]

    eventually(lambda: values("count(statewatch_open_runs)") == [2], 60)
    assert play(sidecars[0], 11, "hold")["verdict"] == "pass"
    assert play(sidecars[0], 12, "solved", rehearse=True)["silent"]
    eventually(lambda: values("sum(statewatch:runs_and_rehearsals:increase5m)") == [2])
    assert firing() == []

    wrong = play(sidecars[1], 13, "solved", model="never-seen-before")
    assert eventually(firing) == [
        {
            "alertname": "StatewatchSilentFailure",
            "severity": "critical",
            "agent": "desk",
            "workflow": "delayed_delivery",
        }
    ]
    [series] = prometheus(
        "query_exemplars", query='statewatch_silent_failures_total{committed="true"}'
    )
    assert series["exemplars"][0]["labels"]["run_id"] == wrong["id"]

    # The runbook leads from the page to the row, and on to the repair.
    env = {"STATEWATCH_LEDGER": sidecars[0].app.ledger_url}
    names = {"AGENT": "desk", "WORKFLOW": "delayed_delivery", "RUN": wrong["id"]}
    names["$OWNER_URL"] = sidecars[0].app.owner_url
    typed = [shlex.split(line, comments=True) for line in commands(RUNBOOK.split("\n## ")[1])]
    listed, shown, *_ = (
        statewatch(*(names.get(word, word) for word in words), env=env, check=True).stdout
        for words in typed
    )
    assert wrong["id"] in listed
    assert re.search(r"open.*solved", shown, re.DOTALL) and "ticket-waits" in shown
    assert not sidecars[0].app.sql("select from tickets where status = 'solved'")

    # The top row: every call succeeded, and one of the two production runs was right.
    top = {p["title"]: p for p in DASHBOARD["panels"] if p["gridPos"]["y"] == 0}
    now = top["Tool-call success and state correctness"]["targets"]
    eventually(lambda: [values(expanded(target["expr"])) for target in now] == [[1], [0.5]])
    [silent] = next(p for p in DASHBOARD["panels"] if p["title"] == "Silent failures")["targets"]
    committed = expanded(silent["expr"]).replace("{agent=~", '{committed="true", agent=~')
    assert values(f"({committed}) > 0") == [1]
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            eventually(lambda query=target["expr"]: values(expanded(query)))
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert prometheus(f"label/{label}/values", **{"match[]": expanded(selector)})
    assert {rule["health"] for rule in prometheus("rules")["groups"][0]["rules"]} == {"ok"}

    scraped = http.get(f"{sidecars[1].metrics_url}/metrics").text
    output(program("promtool"), "check", "metrics", input=scraped)
