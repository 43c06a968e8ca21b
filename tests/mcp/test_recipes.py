"""The code in docs/recipes.md, run as it stands there."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.mcp.support import NEVER_SOLVED, PEERS, command, installed

pytestmark = [pytest.mark.programs, pytest.mark.usefixtures("fresh_tickets")]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def sidecar(serve_module, app):
    return serve_module(app, NEVER_SOLVED, mcp={"desk": {"command": command("desk")}})


@pytest.mark.parametrize(
    ("heading", "framework"),
    [
        ("OpenAI Agents SDK", "openai_agents"),
        ("LangChain", "langchain"),
        ("Pydantic AI", "pydantic_ai"),
    ],
)
@pytest.mark.long
def test_the_agent_is_told_of_a_block_and_its_retry_passes(sidecar, heading, framework):
    page = (ROOT / "docs" / "recipes.md").read_text()
    recipe = re.search(f"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    untraced = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    done = subprocess.run(
        [installed("agents/bin/python"), PEERS / "scripted_models.py", framework],
        input=recipe,
        env={
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "STATEWATCH_URL": sidecar.url,
            "FASTMCP_CHECK_FOR_UPDATES": "off",
            **untraced,
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert "Put the ticket on hold." in seen["told"]
    assert [call["outcome"] for call in seen["run"]["calls"]] == ["blocked", "ok"]
    assert [change["after"]["status"] for change in seen["run"]["changes"]] == ["hold"]
    assert (seen["run"]["ending"], seen["run"]["verdict"]) == ("completed", "pass")
