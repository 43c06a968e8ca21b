"""What the chart renders, without a cluster."""

import json
import re
import subprocess

import pytest

from statewatch.config.settings import Settings
from tests.deployment.programs import DESK, ROOT, documents, output, program
from tests.support.application import PASSWORD
from tests.support.sidecar import statewatch
from tests.wal.support import WatchedApplication

pytestmark = pytest.mark.programs

CHART = ROOT / "helm/statewatch"
EXAMPLE = ("-f", CHART / "ci/agent-values.yaml")


def render(*arguments, chart=CHART, release="desk"):
    rendered = documents(output(program("helm"), "template", release, chart, *arguments))
    return {(item["kind"], item["metadata"]["name"]): item for item in rendered}


@pytest.mark.parametrize("values", [(), EXAMPLE, (*EXAMPLE, "--set=capture=wal")])
def test_it_lints(values):
    assert "0 chart(s) failed" in output(program("helm"), "lint", "--strict", CHART, *values)


def test_a_packaged_chart_carries_the_exporters_own_rules_and_dashboard(tmp_path):
    output(program("helm"), "package", CHART, "--destination", tmp_path)
    [package] = tmp_path.iterdir()
    rendered = render("--set=prometheusRule.enabled=true,dashboard.enabled=true", chart=package)
    [rules] = documents((ROOT / "exporters/prometheus/rules.yaml").read_text())
    assert rendered["PrometheusRule", "desk-statewatch"]["spec"] == rules
    dashboard = rendered["ConfigMap", "desk-statewatch-dashboard"]["data"]["statewatch.json"]
    assert json.loads(dashboard) == json.loads(
        (ROOT / "exporters/grafana/dashboard.json").read_text()
    )


def test_the_objective_and_the_links_can_be_set():
    rendered = render(
        "--set=prometheusRule.enabled=true,prometheusRule.objective=0.999",
        "--set=prometheusRule.runbookUrl=https://wiki.example.com/runbook",
        "--set-literal=prometheusRule.consoleUrl=https://{{ $labels.namespace }}.example.com/",
    )
    rules = rendered["PrometheusRule", "desk-statewatch"]["spec"]["groups"][0]["rules"]
    assert rules[0]["expr"] == "vector(0.999)"
    pages = {rule["annotations"]["runbook_url"].split("#")[0] for rule in rules if "alert" in rule}
    assert pages == {"https://wiki.example.com/runbook"}
    consoles = {rule["annotations"]["runs_url"].split("/")[2] for rule in rules if "alert" in rule}
    assert consoles == {"{{ $labels.namespace }}.example.com"}


def test_settings_keep_their_values_and_replace_the_pod(tmp_path):
    (tmp_path / "values.yaml").write_text("config: {limits: {run_records: 2000000}}")
    plain, changed = render(*EXAMPLE), render(*EXAMPLE, "-f", tmp_path / "values.yaml")
    [config] = documents(changed["ConfigMap", "desk-statewatch"]["data"]["statewatch.yaml"])
    settings = Settings(ledger="unused", **config)
    assert (settings.limits.run_records, settings.agent) == (2_000_000, "support")
    # The kubelet probes from outside the pod; nothing else may be reached from there.
    assert not settings.metrics_listen.is_loopback
    assert settings.pg_listen.is_loopback and settings.http_listen.is_loopback
    before, after = (r["Deployment", "desk-statewatch"]["spec"] for r in (plain, changed))
    assert before["template"]["metadata"] != after["template"]["metadata"]
    assert (
        after["template"]["spec"]["terminationGracePeriodSeconds"] > settings.limits.drain_seconds
    )


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("mode=obsreve", "mode"),
        ("polices.files.a=b", "polices"),
        ("policies.files.tickets=text", "tickets"),
        ("policies.existingConfigMap=mine", "not both"),
        ("database.urlSecret.name=", "urlSecret"),
        ("prometheusRule.objective=99", "objective"),
        ("config.database=postgresql://agent:secret@db/app", "use database.urlSecret"),
        ("config.redact.key=secret", "STATEWATCH_REDACT_KEY"),
        ("config.review.api_key=secret", "review.apiKeySecret"),
        ("capture=log", "capture"),
        ("config.capture=wal", "use capture"),
        ("capture=wal,config.pg_listen=6432", "has none"),
        ("capture=wal,init.ledgerOwnerUrlSecret=null", "init.ledgerOwnerUrlSecret"),
        ("database.keepIdentity={orders}", "goes with `capture: wal`"),
        ("agent.containers=null", "needs agent.containers"),
    ],
)
def test_a_mistake_in_the_values_is_named(value, named):
    command = [program("helm"), "template", "desk", CHART, *EXAMPLE, f"--set={value}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and named in done.stderr and "secret@" not in done.stderr


def test_review_gets_its_key_and_instructions_and_new_ones_replace_the_pod():
    values = (
        "--set=config.review.url=https://models.example.com/v1,config.review.model=m",
        "--set=review.apiKeySecret.name=models,review.apiKeySecret.key=key",
    )
    first, second = (
        render(*EXAMPLE, *values, f"--set-literal=review.instructions={text}")
        for text in ("# Rules\nNo: refunds", "Other rules")
    )
    files = first["ConfigMap", "desk-statewatch"]["data"]
    review = Settings(ledger="unused", **documents(files["statewatch.yaml"])[0]).review
    assert (review.model, files[review.instructions[0].name]) == ("m", "# Rules\nNo: refunds")
    before, after = (
        r["Deployment", "desk-statewatch"]["spec"]["template"] for r in (first, second)
    )
    assert before["metadata"] != after["metadata"]
    [sidecar] = [each for each in before["spec"]["initContainers"] if each["name"] == "statewatch"]
    key = {"secretKeyRef": {"name": "models", "key": "key"}}
    assert {"name": "STATEWATCH_REVIEW_API_KEY", "valueFrom": key} in sidecar["env"]


def pods(tmp_path, values):
    """The specs of the agent, the Job and the console."""
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    rendered = render(*EXAMPLE, "-f", tmp_path / "values.yaml")
    names = {"agent": "", "init": "-init", "console": "-console"}
    return rendered, {
        part: rendered["Job" if part == "init" else "Deployment", f"desk-statewatch{suffix}"][
            "spec"
        ]["template"]["spec"]
        for part, suffix in names.items()
    }


def test_a_proxy_to_the_database_starts_first_in_every_pod_and_lets_the_job_end(tmp_path):
    proxy = {"name": "proxy", "image": "cloud-sql-proxy", "args": ["--port=5432", "a:b:c"]}
    extra = {"name": "extra", "image": "extra"}
    placement = {
        "serviceAccountName": "sql-client",
        "nodeSelector": {"pool": "private"},
        "tolerations": [{"key": "private", "operator": "Exists"}],
        "affinity": {"podAffinity": {}},
    }
    own = {**placement, "extraContainers": [extra]}
    values = {"database": {"proxies": [proxy]}, "agent": placement, "init": own, "console": own}
    _, specs = pods(tmp_path, values)
    for part, pod in specs.items():
        assert pod["initContainers"][0] == {**proxy, "restartPolicy": "Always"}
        assert pod["initContainers"][1]["name"] == ("statewatch" if part == "agent" else "extra")
        assert len(pod["containers"]) == 1
        assert placement.items() <= pod.items() and "automountServiceAccountToken" not in pod


def test_with_tls_the_agent_gets_the_issuer_and_never_the_key(tmp_path):
    mine = {"name": "mine", "mountPath": "/mine"}
    agent = {"containers": [{"name": "agent", "image": "agent", "volumeMounts": [mine]}]}
    rendered, specs = pods(tmp_path, {"sidecar": {"tlsSecretName": "tls"}, "agent": agent})
    volumes = {volume["name"]: volume for volume in specs["agent"]["volumes"]}

    def secret_files(container):
        return {
            f"{mount['mountPath']}/{item['path']}"
            for mount in container["volumeMounts"]
            for item in volumes.get(mount["name"], {}).get("secret", {}).get("items", [])
        }

    [config] = documents(rendered["ConfigMap", "desk-statewatch"]["data"]["statewatch.yaml"])
    sidecar, agent = specs["agent"]["initContainers"][0], specs["agent"]["containers"][0]
    env = {variable["name"]: variable["value"] for variable in agent["env"]}
    assert secret_files(sidecar) == {config["http_tls_cert"], config["http_tls_key"]}
    assert secret_files(agent) == {env["STATEWATCH_CA_FILE"]} and mine in agent["volumeMounts"]
    assert env["STATEWATCH_URL"] == "https://127.0.0.1:8400"


def test_reading_the_wal_needs_no_gate_and_sets_up_two_databases(tmp_path):
    values = {"database": {"keepIdentity": ["events"]}, "prometheusRule": {"enabled": True}}
    rendered, specs = pods(tmp_path, values | {"capture": "wal"})
    [config] = documents(rendered["ConfigMap", "desk-statewatch"]["data"]["statewatch.yaml"])
    assert config["capture"] == "wal"
    assert specs["agent"]["initContainers"][1]["env"] == []
    assert [
        (" ".join(each["args"]), [v["valueFrom"]["secretKeyRef"]["key"] for v in each["env"]])
        for each in specs["init"]["containers"]
    ] == [
        (
            "init --capture wal --role desk_agent --schema public --keep-identity events",
            ["url", "role-password"],
        ),
        ("init --ledger-only", ["ledger-url", "ledger-password"]),
    ]
    [everything] = documents((ROOT / "exporters/prometheus/rules.yaml").read_text())
    kept = rendered["PrometheusRule", "desk-statewatch"]["spec"]["groups"][0]["rules"]
    assert [rule["alert"] for rule in everything["groups"][0]["rules"] if rule not in kept] == [
        "StatewatchSilentFailureRolledBack",
        "StatewatchCommitsFailing",
    ]


@pytest.mark.long
def test_the_job_and_the_sidecar_for_the_wal_run_as_rendered(cluster, serve, tmp_path):
    app = WatchedApplication(cluster, DESK, install=False)
    rendered, specs = pods(tmp_path, {"capture": "wal", "database": {"role": app.role}})
    secrets = {"url": app.superuser_url, "ledger-url": app.ledger_database.owner_url}
    for container in specs["init"]["containers"]:
        keys = {each["name"]: each["valueFrom"]["secretKeyRef"]["key"] for each in container["env"]}
        env = {name: secrets.get(key, PASSWORD) for name, key in keys.items()}
        statewatch(*container["args"], env=env, check=True)
    [config] = documents(rendered["ConfigMap", "desk-statewatch"]["data"]["statewatch.yaml"])
    policy = rendered["ConfigMap", "desk-statewatch-policies"]["data"]["tickets.yaml"]
    sidecar = serve(app, policy, capture=config["capture"], agent=config["agent"])
    assert sidecar.finish(sidecar.open())["verdict"] == "pass"


def test_long_release_names_give_valid_and_distinct_names():
    first, second = ({name for _, name in render(*EXAMPLE, release="a" * 52 + end)} for end in "bc")
    assert not first & second
    assert max(map(len, first)) <= 63


def test_the_manuals_own_chart_gets_the_same_sidecar(tmp_path):
    manual = (ROOT / "docs/deploying.md").read_text()
    [template] = re.findall(r"```yaml\n(# templates/deployment.yaml\n.*?)```", manual, re.DOTALL)
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/deployment.yaml").write_text(template)
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: mine, version: 1.0.0}")
    output(program("helm"), "package", CHART, "--destination", tmp_path / "charts")
    [values] = documents(EXAMPLE[1].read_text())
    values["agent"] = {"name": values["agent"]["name"]}
    (tmp_path / "values.yaml").write_text(json.dumps({"statewatch": values}))

    rendered = render(chart=tmp_path)
    assert ("Deployment", "desk-statewatch") not in rendered
    assert ("Job", "desk-statewatch-init") in rendered
    mine = rendered["Deployment", "support-agent"]["spec"]["template"]
    theirs = render(*EXAMPLE)["Deployment", "desk-statewatch"]["spec"]["template"]
    assert mine["metadata"]["annotations"] == theirs["metadata"]["annotations"]
    assert mine["spec"]["volumes"] == theirs["spec"]["volumes"]
    sidecar, tools = mine["spec"]["initContainers"]
    assert sidecar == theirs["spec"]["initContainers"][0]
    assert tools["env"] == theirs["spec"]["initContainers"][1]["env"]
