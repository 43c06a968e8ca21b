from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from statewatch.cli import build_app
from statewatch.core.errors import StatewatchError
from tests.support.application import PASSWORD


@pytest.fixture(scope="session")
def command():
    """Runs a command in this process, which saves half a second each time."""
    app = build_app()

    def run(*arguments, **env):
        env = {"STATEWATCH_ROLE_PASSWORD": PASSWORD, "STATEWATCH_LEDGER_PASSWORD": PASSWORD} | env
        result = CliRunner().invoke(app, list(map(str, arguments)), env=env)
        if isinstance(result.exception, StatewatchError):
            return SimpleNamespace(code=2, out=result.stdout, err=str(result.exception))
        if result.exception and not isinstance(result.exception, SystemExit):
            raise result.exception
        return SimpleNamespace(code=result.exit_code, out=result.stdout, err=result.stderr)

    return run


@pytest.fixture
def init(command):
    def run(app, *flags, url=None, role=None, **env):
        role = app.role if role is None else role
        return command("init", "--database", url or app.owner_url, "--role", role, *flags, **env)

    return run


@pytest.fixture
def doctor(command):
    def run(app, *flags, url=None, ledger=None):
        urls = ["--database", url or app.agent_url, "--ledger", ledger or app.ledger_url]
        return command("doctor", *urls, *flags)

    return run
