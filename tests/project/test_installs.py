"""What a user gets from pip, away from the checkout and its pins."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The working tree as a wheel, built by way of its sdist, and as a git repository."""
    folder = tmp_path_factory.mktemp("sources")
    tree = folder / "tree"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "__pycache__", "node_modules"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", tree]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *step)
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder, tree)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{tree.as_uri()}"}


@pytest.mark.programs
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("python", "source", "beside"),
    [
        ("3.11", "wheel", "oldest"),
        ("3.12", "git", "mcp<2"),
        ("3.13", "wheel", "mcp>=2"),
    ],
)
@pytest.mark.long
def test_an_install_runs_the_demo_and_with_it_serve(sources, tmp_path, python, source, beside):
    wanted = [beside]
    if beside == "oldest":  # each lower bound in pyproject.toml, exactly
        bounds = [re.match(r"(.+?)>=([\d.]+)", each) for each in PROJECT["dependencies"]]
        wanted = [f"{bound[1]}=={bound[2]}" for bound in bounds]
    venv = tmp_path / "venv"
    run(*UV, "venv", "--python", ROOT / f".tools/pythons/python{python}", venv, cwd=tmp_path)
    run(*UV, "pip", "install", "--python", venv, sources[source], *wanted, cwd=tmp_path)
    away = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": ""}}

    shown = run(venv / "bin/statewatch", "demo", **away)
    assert (shown.count("PASS"), shown.count("SILENT FAILURE"), shown.count("REFUSED")) == (2, 4, 1)
    import_all = (
        "import importlib, pkgutil, statewatch\n"
        "for module in pkgutil.walk_packages(statewatch.__path__, 'statewatch.'):\n"
        "    if not module.name.endswith('__main__'): importlib.import_module(module.name)\n"
        "print(statewatch.__file__)"
    )
    assert run(venv / "bin/python", "-c", import_all, **away).startswith(str(venv))
    (tmp_path / "runs.csv").write_text("task,passed\na,yes\na,no\n")
    run(venv / "bin/statewatch", "report", "runs.csv", "--html", "report.html", **away)
    assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "needed"),
    [
        ("requirements.txt", PROJECT["dependencies"]),
        ("requirements-dev.txt", PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]),
    ],
)
def test_the_pins_meet_pyproject_and_name_no_address(name, needed):
    lines = [line for line in (ROOT / name).read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+( ; .*)?", line) for line in lines)
    pins = [line.split()[0].split("==") for line in lines]
    for requirement in map(Requirement, needed):
        versions = [version for pin, version in pins if pin == requirement.name.replace(".", "-")]
        assert versions, f"{requirement} has no pin: run `make pins`"
        assert all(version in requirement.specifier for version in versions)


def test_scipy_and_numpy_serve_the_tests_alone():
    """They would triple the size of an install, and the tests have them, so nothing else fails."""
    imported = set()
    for path in (ROOT / "statewatch").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module:
                imported.add(node.module.partition(".")[0])
    pinned = {line.partition("==")[0] for line in (ROOT / "requirements.txt").read_text().split()}
    assert "psycopg" in imported & pinned
    assert not {"numpy", "scipy"} & (imported | pinned)
