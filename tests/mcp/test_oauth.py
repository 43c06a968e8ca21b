"""The official SDKs log in, through the relay, to servers that check their tokens' audience."""

import asyncio
import subprocess
from urllib.parse import parse_qsl, urlsplit

import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.oauth import BrowserAuth, ServerSettings
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

from statewatch.database.cluster import free_port
from tests.mcp.conftest import listens
from tests.mcp.support import INSTALLED, MODERN, PEERS, command, installed
from tests.support.sidecar import eventually

TOKEN = "door-token"
WELL_KNOWN = "/.well-known/oauth-protected-resource"


@pytest.fixture(scope="module")
def ports():
    """`moved` takes the relay's URL for its resource; `unchanged` keeps its own."""
    return {name: free_port() for name in ("issuer", "moved", "unchanged")}


@pytest.fixture(scope="module")
def urls(ports):
    return {name: f"http://127.0.0.1:{port}/mcp" for name, port in ports.items()}


@pytest.fixture(scope="module")
def sidecar(serve_module, app, ports, urls):
    servers = {name: {"url": urls[name]} for name in ("moved", "unchanged")}
    sidecar = serve_module(app, database=None, mcp=servers, http_token=TOKEN)
    arguments = [ports["issuer"], ports["moved"], f"{sidecar.url}/mcp/moved"]
    arguments += [ports["unchanged"], urls["unchanged"]]
    with subprocess.Popen([*command("locked"), *map(str, arguments)]) as process:
        try:
            eventually(lambda: all(map(listens, ports.values())), 90)
            yield sidecar
        finally:
            process.kill()


class Storage:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client_info):
        self.client = client_info


def enter(url, auth, mode):
    async def call():
        async with (
            httpx2.AsyncClient(auth=auth, headers={"Statewatch-Token": TOKEN}, timeout=30) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            return (await client.call_tool("enter", {})).content[0].text

    return asyncio.run(call())


@pytest.mark.parametrize("mode", ["legacy", MODERN])
def test_the_python_sdk_logs_in(sidecar, mode):
    url, back = f"{sidecar.url}/mcp/moved", {}

    async def visit(page):
        async with httpx.AsyncClient() as browser:
            back.update(parse_qsl(urlsplit((await browser.get(page)).headers["location"]).query))

    async def returned():
        return AuthorizationCodeResult(**back)

    about = OAuthClientMetadata(redirect_uris=["http://127.0.0.1:1/callback"])
    assert (
        enter(url, OAuthClientProvider(url, about, Storage(), visit, returned), mode) == "welcome"
    )


def test_the_python_sdk_may_ask_for_the_servers_own_audience(sidecar, urls):
    url, visits = f"{sidecar.url}/mcp/unchanged", []

    async def browse(page):
        async with httpx.AsyncClient(follow_redirects=True) as browser:
            await browser.get(page)

    async def visit(page):
        visits.append(asyncio.create_task(browse(page)))

    settings = {url: ServerSettings(resource=urls["unchanged"])}
    auth = BrowserAuth("test", open_url=visit, server_settings=settings)
    assert enter(url, auth, MODERN) == "welcome"


@pytest.mark.programs
@pytest.mark.parametrize("server", ["moved", "unchanged"])
@pytest.mark.parametrize("major", [pytest.param("1", marks=pytest.mark.long), "2"])
def test_the_typescript_sdk_logs_in(sidecar, urls, major, server):
    arguments = [major, f"{sidecar.url}/mcp/{server}", TOKEN, urls[server] * (server != "moved")]
    done = subprocess.run(
        [installed("node/node"), "--input-type=module", "-", *arguments],
        input=(PEERS / "typescript_login.mjs").read_text(),
        cwd=INSTALLED / "node",
        capture_output=True,
        text=True,
    )
    assert done.stdout == "welcome\n", done.stderr


def test_the_challenge_leads_to_metadata_that_needs_no_token(sidecar, ports):
    url, pointer = f"{sidecar.url}/mcp/unchanged", f"{sidecar.url}{WELL_KNOWN}/mcp/unchanged"
    for verb in ("GET", "DELETE"):
        challenge = httpx.request(verb, url, headers={"Statewatch-Token": TOKEN})
        assert f'resource_metadata="{pointer}"' in challenge.headers["www-authenticate"]
    metadata = httpx.get(pointer).json()
    assert metadata["resource"] == url
    assert metadata["authorization_servers"] == [f"http://127.0.0.1:{ports['issuer']}/"]
    proxied = httpx.get(pointer, headers={"Host": "agents.test", "X-Forwarded-Proto": "https"})
    assert proxied.json()["resource"] == "https://agents.test/mcp/unchanged"


@pytest.mark.parametrize(
    ("verb", "path", "status"),
    [
        ("GET", WELL_KNOWN, 404),  # it could be either server's
        ("GET", f"{WELL_KNOWN}/mcp/other", 404),
        ("GET", f"{WELL_KNOWN}/%2e%2e/%2e%2e/v1/runs/r", 404),
        ("POST", f"{WELL_KNOWN}/mcp/moved", 401),
        ("GET", "/mcp/moved", 401),
    ],
)
def test_nothing_else_is_open(sidecar, verb, path, status):
    assert httpx.request(verb, sidecar.url + path).status_code == status


def test_the_root_speaks_for_the_one_server_with_a_login(sidecar, app, serve, ports, urls):
    # The issuer stands for a server of 2025-03-26, which has an issuer's metadata alone.
    servers = {"old": {"url": urls["issuer"]}, "down": {"url": f"http://127.0.0.1:{free_port()}"}}
    other = serve(app, database=None, mcp=servers)
    assert other.http.get(WELL_KNOWN).json() == {
        "resource": f"{other.url}/mcp/old",
        "authorization_servers": [f"http://127.0.0.1:{ports['issuer']}/"],
    }
    assert other.http.get(f"{WELL_KNOWN}/mcp/down").status_code == 502
