"""TLS and passwords, on both sides of the gate."""

import asyncio
import datetime
import hashlib
import hmac
import socket
from base64 import b64encode

import asyncpg
import psycopg
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from statewatch.database.cluster import Cluster
from statewatch.gate.upstream import LoginFailed, Upstream
from tests.gate.shop import POLICY, SCHEMA, blocked
from tests.support.application import PASSWORD, Application
from tests.support.sidecar import eventually, statewatch

RULES = b"""
hostssl all postgres 127.0.0.1/32 scram-sha-256
hostssl all by_password 127.0.0.1/32 password
hostssl all by_md5 127.0.0.1/32 md5
hostnossl all in_the_clear 127.0.0.1/32 scram-sha-256
hostssl all in_the_clear 127.0.0.1/32 reject
hostssl all all 127.0.0.1/32 scram-sha-256
"""


def certificate():
    """A self-signed certificate for localhost, followed by its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    day = datetime.timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA384())
    )
    pem = serialization.Encoding.PEM
    return signed.public_bytes(pem) + key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@pytest.fixture(scope="module")
def secure():
    """A server that demands TLS."""
    with Cluster() as cluster:
        cluster.certificate = cluster.write_file("server.pem", certificate())
        cluster.stranger = cluster.write_file("stranger.pem", certificate())
        with psycopg.connect(cluster.url(), autocommit=True) as admin:
            admin.execute("create role by_password login password 'pw'")
            admin.execute("create role in_the_clear login password 'pw'")
            admin.execute("set password_encryption = md5; create role by_md5 login password 'pw'")
            for setting in ("ssl_cert_file", "ssl_key_file"):
                admin.execute(f"alter system set {setting} = '{cluster.certificate}'")
            admin.execute("alter system set ssl = on")
        cluster.write_file("data/pg_hba.conf", RULES)
        cluster.stop()
        cluster.start()
        yield cluster


def by_the_gate(options):
    async def log_in():
        backend, _ = await Upstream(options).connect({})
        backend.close()

    try:
        asyncio.run(log_in())
    except LoginFailed:
        return False
    return True


def by_libpq(options):
    try:
        psycopg.connect(**options).close()
    except psycopg.OperationalError:
        return False
    return True


@pytest.mark.by_version
@pytest.mark.long
def test_each_sslmode_means_what_it_means_to_libpq(secure, cluster):
    logins = [secure.url(), secure.url("postgres", "in_the_clear", "pw"), cluster.url()]
    roots = [secure.certificate, secure.stranger, secure.folder / "absent.pem"]
    answers = set()
    for login in logins:
        for mode in ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"):
            for root, host in [(roots[0], "localhost"), *((root, "127.0.0.1") for root in roots)]:
                options = conninfo_to_dict(
                    login, sslmode=mode, sslrootcert=str(root), host=host, hostaddr="127.0.0.1"
                )
                answers.add(expected := by_libpq(options))
                assert by_the_gate(options) == expected, options
    assert answers == {True, False}


@pytest.mark.parametrize(
    ("user", "more", "accepted"),
    [
        ("by_password", {}, True),
        ("by_md5", {}, True),
        ("by_md5", {"password": "wrong"}, False),
        ("by_password", {"require_auth": "scram-sha-256"}, False),
        ("by_md5", {"channel_binding": "require"}, False),
        ("in_the_clear", {"channel_binding": "require"}, False),
    ],
)
@pytest.mark.by_version
def test_password_methods(secure, user, more, accepted):
    options = conninfo_to_dict(secure.url("postgres", user, "pw")) | more
    assert by_the_gate(options) == by_libpq(options) == accepted


def test_a_plaintext_client_reaches_a_server_that_wants_tls_and_scram(secure, serve):
    app = Application(secure, SCHEMA)
    strict = f"?sslmode=verify-ca&sslrootcert={secure.certificate}&channel_binding=require"
    sidecar = serve(app, POLICY, database=app.agent_url + strict)
    with sidecar.connect(sslmode="disable") as connection:
        mine = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
        assert connection.execute(mine).fetchone() == (True,)
        with blocked():
            connection.execute("insert into accounts values (1, -1)")
    with pytest.raises(psycopg.OperationalError, match="channel binding required"):
        sidecar.connect(channel_binding="require")
    sidecar.stop()


def test_scram_and_tls_on_the_listener(make_app, serve, tmp_path):
    (pem := tmp_path / "gate.pem").write_bytes(certificate())
    sidecar = serve(make_app(SCHEMA), POLICY, pg_password="sésame", pg_tls_cert=str(pem))
    strict = {"sslmode": "verify-full", "sslrootcert": pem, "host": "localhost"}
    with sidecar.connect(password="sésame", channel_binding="require", **strict) as connection:
        connection.execute("insert into accounts values (1, 1)")
        connection.cancel_safe()
        assert len(connection.execute("select repeat('x', 5000000)").fetchone()[0]) == 5_000_000
    direct = {"sslnegotiation": "direct", "channel_binding": "require"}
    with sidecar.connect(password="sésame", **direct, **strict) as connection:
        connection.cancel_safe()
        assert connection.execute("select 1").fetchone() == (1,)

    async def without_channel_binding():
        connection = await asyncpg.connect(sidecar.gate_url, password="sésame", ssl="require")
        await connection.execute("insert into accounts values (2, 1)")
        await connection.close()

    asyncio.run(without_channel_binding())
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        sidecar.connect(password="guess", sslmode="require")
    with pytest.raises(psycopg.OperationalError, match="demands TLS"):
        sidecar.connect(password="sésame", sslmode="disable")
    eventually(lambda: sidecar.metric("statewatch_commits_total", decision="allowed") == 2)
    assert "sésame" not in sidecar.log()


def test_an_open_listener_needs_a_password():
    unused = "postgresql://nobody@127.0.0.1:1/none"
    done = statewatch("serve", "--database", unused, "--ledger", unused, "--pg-listen", "0.0.0.0:0")
    assert (done.returncode, "STATEWATCH_PG_PASSWORD" in done.stderr) == (2, True)


@pytest.mark.long
def test_a_server_on_a_unix_socket(serve):
    with Cluster({"unix_socket_directories": "."}) as local:
        app = Application(local, SCHEMA)
        url = make_conninfo(app.agent_url, host=str(local.folder / "data"))
        sidecar = serve(app, POLICY, database=url)
        with sidecar.connect() as connection:
            assert connection.execute("select inet_server_addr()").fetchone() == (None,)
            connection.execute("insert into accounts values (1, 1)")
            with blocked():
                connection.execute("update accounts set balance = -1")
        sidecar.stop()


def test_a_rotated_password_file_counts_at_the_next_login(make_app, serve, tmp_path):
    app, passfile = make_app(SCHEMA), tmp_path / "pgpass"
    passfile.write_text(f"*:*:*:{app.role}:{PASSWORD}\n")
    passfile.chmod(0o600)
    sidecar = serve(app, database=make_conninfo(app.agent_url, password="", passfile=passfile))
    sidecar.connect().close()
    app.sql(f"alter role {app.role} password 'next token'")
    passfile.write_text(f"*:*:*:{app.role}:next token\n")
    sidecar.connect().close()


@pytest.mark.parametrize(
    ("text", "mode", "accepted"),
    [
        ("127.0.0.1:{port}:postgres:by_password:pw", 0o600, True),
        ("# *:*:*:*:no\nother:*:*:*:no\n*:1:*:*:no\n*:*:*:by_pass:no\n*:*:*:*:pw\r\n", 0o600, True),
        ("*:*:post\\gres:*:p\\w:ignored", 0o400, True),
        ("*:*:*:*:first\n*:*:*:*:pw", 0o600, False),
        ("\\*:*:*:*:pw", 0o600, False),
        ("*:*:*:*:pw", 0o640, False),
    ],
)
def test_the_password_file_means_what_it_means_to_libpq(secure, tmp_path, text, mode, accepted):
    (passfile := tmp_path / "pgpass").write_text(text.format(port=secure.port))
    passfile.chmod(mode)
    options = conninfo_to_dict(secure.url("postgres", "by_password"), passfile=str(passfile))
    del options["password"]
    assert by_the_gate(options) == by_libpq(options) == accepted


@pytest.mark.by_version  # PostgreSQL takes direct TLS from version 17 on
@pytest.mark.parametrize(
    "more",
    [
        {"sslnegotiation": "direct"},
        {"ssl_max_protocol_version": "TLSv1.2"},
    ],
)
def test_tls_options_mean_what_they_mean_to_libpq(secure, more):
    options = conninfo_to_dict(secure.url(), sslmode="require", **more)
    assert by_the_gate(options) == by_libpq(options)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux's TCP settings")
def test_keepalive_options_reach_the_socket(cluster):
    given = {"keepalives_idle": "7", "keepalives_interval": "8", "keepalives_count": "9"}
    settings = ["TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT"]

    async def log_in():
        options = conninfo_to_dict(cluster.url(), tcp_user_timeout="5000", **given)
        backend, _ = await Upstream(options).connect({})
        end = backend.transport.get_extra_info("socket")
        found = [end.getsockopt(socket.IPPROTO_TCP, getattr(socket, name)) for name in settings]
        backend.close()
        return found

    assert asyncio.run(log_in()) == [7, 8, 9, 5000]


@pytest.mark.parametrize(
    ("password", "prepared"),
    [("plain", "plain"), ("a\u00a0\u2168\u00ad", "a IX"), ("\u2168\x07", "\u2168\x07")],
)
def test_a_scram_verifier_with_few_iterations_is_accepted_as_by_libpq(cluster, password, prepared):
    salted = hashlib.pbkdf2_hmac("sha256", prepared.encode(), b"salt", 1)
    client, server = (hmac.digest(salted, key, "sha256") for key in (b"Client Key", b"Server Key"))
    salt, *keys = (
        b64encode(b).decode() for b in (b"salt", hashlib.sha256(client).digest(), server)
    )
    with psycopg.connect(cluster.url(), autocommit=True) as admin:
        admin.execute("drop role if exists hasty")
        admin.execute(f"create role hasty login password 'SCRAM-SHA-256$1:{salt}${':'.join(keys)}'")
    options = conninfo_to_dict(cluster.url(user="hasty")) | {"password": password}
    assert by_libpq(options) and by_the_gate(options)
    assert not by_the_gate(options | {"password": "wrong"})
