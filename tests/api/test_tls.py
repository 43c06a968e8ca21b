"""The HTTP listener with a certificate."""

import asyncio
import datetime
import ipaddress
import json
import socket
import ssl
import sys
from pathlib import Path

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from statewatch import Client
from statewatch.errors import BadInput, Unavailable
from statewatch.listening.server import tls_context
from tests.support.sidecar import statewatch

TOKEN = "a-token-for-the-listener"
PEM = serialization.Encoding.PEM


def write_pair(folder, name, password=None):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    encryption = serialization.NoEncryption()
    if password:
        encryption = serialization.BestAvailableEncryption(password)
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(PEM))
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption)
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    write_pair(folder, "own")
    write_pair(folder, "stranger")
    write_pair(folder, "locked", b"a password")
    return folder


@pytest.fixture(scope="module")
def secure(make_module_app, serve_module, files):
    tools = Path(__file__).parents[1] / "telemetry/tool_server.py"
    sidecar = serve_module(
        make_module_app(),
        http_token=TOKEN,
        http_tls_cert=str(files / "own.crt"),
        http_tls_key=str(files / "own.key"),
        mcp={"desk": {"command": [sys.executable, str(tools)]}},
        limits={"login_seconds": 1},
    )
    sidecar.url = sidecar.url.replace("http:", "https:")
    return sidecar


def test_both_kinds_of_client_finish_a_run(secure, files, monkeypatch):
    with (
        Client(secure.url, token=TOKEN, ca_file=files / "own.crt") as client,
        client.run("a") as run,
    ):
        pass
    assert run.result["ending"] == "completed"

    async def play():
        async with Client(secure.url, token=TOKEN) as client, client.run("a") as run:
            pass
        return run.result["ending"]

    monkeypatch.setenv("STATEWATCH_CA_FILE", str(files / "own.crt"))
    assert asyncio.run(play()) == "completed"


def test_mcp_is_served_and_still_needs_the_token(secure, files):
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    trust = ssl.create_default_context(cafile=files / "own.crt")
    with httpx.Client(base_url=secure.url, verify=trust, trust_env=False, timeout=60) as http:
        assert http.post("/mcp/desk", json=ping).status_code == 401
        answer = http.post("/mcp/desk", json=ping, headers={"Statewatch-Token": TOKEN})
    assert answer.json()["id"] == 1


@pytest.mark.parametrize(
    ("origin", "trusted", "advice"),
    [
        ("https://127.0.0.1", None, "STATEWATCH_CA_FILE"),
        ("https://127.0.0.1", "stranger.crt", "STATEWATCH_CA_FILE"),
        ("https://localhost", "own.crt", "must name that host"),
        ("http://127.0.0.1", None, "use https://"),
    ],
)
def test_a_client_that_cannot_connect_is_told_why(secure, files, origin, trusted, advice):
    client = Client(
        f"{origin}:{secure.http_port}", token=TOKEN, ca_file=trusted and files / trusted
    )
    with pytest.raises(Unavailable, match=advice), client, client.run("a"):
        pass


def test_so_is_one_that_expects_tls_where_there_is_none(secure):
    client = Client(secure.metrics_url.replace("http:", "https:"))
    with pytest.raises(Unavailable, match="use http://"), client, client.run("a"):
        pass


def test_silence_is_cut_off_before_the_handshake_and_after_it(secure, files):
    address = ("127.0.0.1", secure.http_port)
    trust = ssl.create_default_context(cafile=files / "own.crt")
    with (
        socket.create_connection(address, 30) as before,
        trust.wrap_socket(
            socket.create_connection(address, 30), server_hostname=address[0]
        ) as after,
    ):
        assert before.recv(1) == b""
        assert after.recv(12) == b"HTTP/1.1 408"


def test_a_trial_hands_the_issuer_to_its_command(secure, files, tmp_path):
    task = {"task": "nothing", "workflow": "a", "expect": []}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    agent = "import os, statewatch\nwith statewatch.Client().join(os.environ['STATEWATCH_RUN']): 0"
    done = statewatch(
        *("trial", tmp_path / "tasks.jsonl", "-k", 1, "--json", "--url", secure.url),
        *("--token", TOKEN, "--ca-file", files / "own.crt", "--", sys.executable, "-c", agent),
    )
    assert done.returncode == 0, done.stderr
    assert "the command failed" not in done.stderr


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        (None, "own.key", "without http_tls_cert"),
        ("absent.crt", "own.key", "No such file"),
        ("own.crt", None, "unencrypted key"),
        ("own.crt", "stranger.key", "mismatch"),
        ("locked.crt", "locked.key", "unencrypted key"),
    ],
)
def test_files_that_cannot_serve_are_named(files, certificate, key, cause):
    with pytest.raises(BadInput, match=cause):
        tls_context(certificate and files / certificate, key and files / key)


def test_the_flags_are_checked_before_anything_starts(files):
    done = statewatch("serve", "--ledger", "unused", "--http-tls-cert", files / "own.key")
    assert done.returncode == 2 and "Cannot use http_tls_cert" in done.stderr


def test_a_ca_file_without_certificates_is_named(files):
    with pytest.raises(BadInput, match=r"own\.key"):
        Client("https://127.0.0.1:8400", ca_file=files / "own.key")
