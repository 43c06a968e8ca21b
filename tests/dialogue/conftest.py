import pytest

from tests.dialogue.support import POLICY, SCHEMA
from tests.mcp.support import command


@pytest.fixture(scope="module")
def desk(make_module_app, serve_module):
    limits = {"dialogue_bytes": "8KiB", "result_bytes": "1KiB", "otlp_bytes": "64KiB"}
    servers = {"desk": {"command": command("desk")}}
    app = make_module_app(SCHEMA)
    return serve_module(app, POLICY, record_results=True, limits=limits, mcp=servers)
