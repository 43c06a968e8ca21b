"""The names that other people's programs rely on, found by asking whichever statewatch is at hand.

Each function yields one line of text for each name. The same functions wrote the release's list.
"""

import inspect
import json
import os
import re
from pathlib import Path
from unittest.mock import patch

import typer
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import statewatch
from statewatch import client, errors
from statewatch.authoring.cases import CaseFile
from statewatch.cli import build_app
from statewatch.config.settings import Settings
from statewatch.database.cluster import find_programs
from tests.released.shop import output

ROOT = Path(statewatch.__file__).parents[1]

# Nothing lists a server's routes from outside, so each is tried. A placeholder stands for
# something in the release's ledger.
ROUTES = {
    "api": """GET /openapi.json, POST /v1/runs, GET /v1/runs/{run}, PATCH /v1/runs/{run},
        POST /v1/runs/{run}/calls, POST /v1/runs/{run}/calls/{call}/finish,
        POST /v1/runs/{run}/check, POST /v1/runs/{run}/finish, POST /mcp/crm""",
    "metrics": "GET /metrics, GET /healthz, GET /readyz",
    "console": """GET /, GET /runs, GET /runs/{run}, GET /blocked,
        GET /decisions/{decision}?run={run},
        GET /approvals, GET /approvals/{approval}, POST /approvals/{approval}, GET /reliability,
        GET /chain, GET /sign-in, POST /sign-in, POST /sign-out, GET /healthz""",
}


def find_all(sidecar, console, folder):
    """`sidecar` and `console` serve the release's ledger, and a tool call has been made."""
    found = {
        "commands": commands(),
        "routes": routes(sidecar, console),
        "api keys": api_keys(sidecar.http.get("/openapi.json").json()),
        "config keys": keys(Settings.model_json_schema()),
        "policy keys": keys(json.loads(_run_here("policy", "schema").stdout)),
        "test file keys": keys(CaseFile.model_json_schema()),
        "variables read": variables_read(),
        "variables given to a trial": variables_given_to_a_trial(sidecar, folder),
        "python": python_names(sidecar),
        "chart": chart(),
        "metrics": metrics(sidecar),
        "prometheus rules": prometheus_rules(),
    }
    return {kind: sorted(set(names)) for kind, names in found.items()}


def _run_here(*arguments):
    return CliRunner().invoke(build_app(), arguments)


def commands(command=None, path="statewatch"):
    command = command or typer.main.get_command(build_app())
    yield path
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, _ in enumerate(arguments, 1):
        yield f"{path} argument {position}"
    for option in (each for each in command.params if each not in arguments):
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{path} {flag}" if option.is_flag else f"{path} {flag} VALUE"
        if not option.required:
            yield f"{path} {option.opts[0]} is optional"
        if option.envvar:
            yield f"{path} reads {option.envvar}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{path} {name}")


def routes(sidecar, console):
    run = sidecar.get("approved")
    held = next(each for each in run["decisions"] if each["decision"] == "held")
    [(approval,)] = sidecar.app.sql("select min(id) from statewatch.approvals")
    ids = {"run": run["id"], "call": run["calls"][0]["id"], "decision": held["id"]}
    urls = {"api": sidecar.url, "metrics": sidecar.metrics_url, "console": console.base_url}
    for server, listed in ROUTES.items():
        for method, path in map(str.split, listed.split(",")):
            url = str(urls[server]).rstrip("/") + path.format(**ids, approval=approval)
            status = sidecar.http.request(method, url).status_code
            # The others are sent no body, so a refusal shows that their route is there.
            if status < 400 or (method != "GET" and status in (400, 403, 409, 415)):
                yield f"{server} {method} {path}"


def keys(schema, root=None, path=""):
    """Each key of a JSON Schema, by its path, and each value that a key may be chosen from."""
    root = root or schema
    if not isinstance(schema, dict):
        return
    if reference := schema.get("$ref"):
        target = root
        for part in reference.split("/")[1:]:
            target = target[part]
        yield from keys(target, root, path)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path} = {value}"
    for name, inner in schema.get("properties", {}).items():
        inner_path = f"{path}.{name}".lstrip(".")
        yield inner_path
        yield from keys(inner, root, inner_path)
    alternatives = [each for word in ("anyOf", "oneOf", "allOf") for each in schema.get(word, [])]
    for inner in (*alternatives, schema.get("items"), schema.get("propertyNames")):
        yield from keys(inner, root, path)
    yield from keys(schema.get("additionalProperties"), root, f"{path}.*")


def api_keys(openapi):
    """What each route takes, and what the two routes give that answer with a run and a call."""
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            if isinstance(operation, dict):
                bodies = {"takes": operation.get("requestBody")}
                bodies["gives"] = operation["responses"].get("201")
                for verb, body in bodies.items():
                    schema = body and body["content"]["application/json"]["schema"]
                    for key in keys(schema, openapi):
                        yield f"{method.upper()} {path} {verb} {key}"


def variables_read():
    read = set()
    look_up = type(os.environ).__getitem__

    def noting(environ, name):
        read.add(name)
        return look_up(environ, name)

    with patch.object(type(os.environ), "__getitem__", noting):
        # Each fails on its input, after it has read its settings.
        _run_here("serve", "--pg-listen", "no address")
        _run_here("init", "--database", "no URL", "--role", "agent")
        statewatch.Client().close()
        find_programs()
    return (name for name in read if name.startswith("STATEWATCH_"))


def variables_given_to_a_trial(sidecar, folder):
    tasks, seen = folder / "tasks.jsonl", folder / "environment"
    tasks.write_text('{"task": "t", "workflow": "contact", "params": {"email": "a"}}')
    agent = ("sh", "-c", 'env > "$0"', seen)
    output("trial", tasks, "--url", sidecar.url, "--attempts", 1, "--", *agent)
    return set(re.findall(r"(?m)^STATEWATCH_\w+", seen.read_text())) - set(os.environ)


def python_names(sidecar):
    yield from (f"statewatch.{name}" for name in statewatch.__all__ if hasattr(statewatch, name))
    classes = {"statewatch.Refused": statewatch.Refused}
    classes |= {f"statewatch.errors.{name}": kind for name, kind in vars(errors).items()}
    for name, kind in classes.items():
        if inspect.isclass(kind) and issubclass(kind, statewatch.StatewatchError):
            yield f"{name} is a StatewatchError, code {kind.code}, status {kind.status}"
    with (
        statewatch.Client(sidecar.url) as connected,
        connected.run("contact") as run,
        run.call("get_address") as call,
    ):
        for instance in (connected, run, call, statewatch.Refused({"refusal": "No."})):
            attributes = (name for name in vars(instance) if not name.startswith("_"))
            yield from (f"{type(instance).__name__}.{name}" for name in attributes)
    for kind in (client.Client, client.RunBlock, client.Run, client.AsyncRun, client.Call):
        yield from _members(kind)


def _members(kind):
    special = ["__enter__", "__aenter__"] + ["__init__"] * (kind is client.Client)
    for name, member in inspect.getmembers(kind):
        if name.startswith("_") and name not in special:
            continue
        path = f"{kind.__name__}.{name}"
        yield f"{path}, awaited" if inspect.iscoroutinefunction(member) else path
        if inspect.isfunction(member):
            _, *parameters = inspect.signature(member).parameters.values()
            for position, parameter in enumerate(parameters, 1):
                yield f"{path}({parameter.name}=)"
                if parameter.kind is not parameter.KEYWORD_ONLY:
                    yield f"{path}({parameter.name}) at position {position}"
                if parameter.default is not parameter.empty:
                    yield f"{path}({parameter.name}) is optional"


def chart():
    folder = ROOT / "helm/statewatch"
    yield from keys(json.loads((folder / "values.schema.json").read_text()))
    for file in (folder / "templates").iterdir():
        for name in re.findall(r'define "(.+?)"', file.read_text()):
            if name in (ROOT / "docs/deploying.md").read_text():
                yield f"template {name}"


def metrics(sidecar):
    text = sidecar.http.get(f"{sidecar.metrics_url}/metrics").text
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("statewatch_"):
                yield f"{sample.name} is a {family.type}"
                yield from (f"{sample.name}{{{label}}}" for label in sample.labels)


def prometheus_rules():
    text = (ROOT / "exporters/prometheus/rules.yaml").read_text()
    return re.findall(r"- (?:record|alert): (\S+)", text)
