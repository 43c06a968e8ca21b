"""Logging in to PostgreSQL as the gated role."""

import asyncio
import hashlib
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from scramp import ScramClient, ScramException

from statewatch.core import sqlstates
from statewatch.gate import wire
from statewatch.gate.backend import Backend
from statewatch.gate.handshake import Handshake, channel_binding

_OK, _CLEARTEXT, _MD5, _SASL = 0, 3, 5, 10
# Whether to ask for TLS, for each attempt of each `sslmode`.
_ATTEMPTS = {"disable": [False], "allow": [False, True], "prefer": [True, False]}
_METHODS = {_OK: "none", _CLEARTEXT: "password", _MD5: "md5", _SASL: "scram-sha-256"}


class LoginFailed(Exception):
    def __init__(self, text: str, sqlstate: str = sqlstates.UNABLE_TO_CONNECT) -> None:
        super().__init__(text)
        self.sqlstate = sqlstate


class Upstream:
    """`options` are those of a connection that libpq has made, so the URL, the environment, the
    password file and the choice among several hosts all mean what they mean to libpq."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self.options = options
        self._sslmode = (
            "disable" if options["host"][:1] in "/@" else options.get("sslmode", "prefer")
        )
        self._cancels: set[asyncio.Task[None]] = set()

    async def connect(self, parameters: Mapping[bytes, bytes]) -> tuple[Backend, bytes]:
        """A backend, and the ParameterStatus messages and notices with which it greeted."""
        *earlier, last = _ATTEMPTS.get(self._sslmode, [True])
        failure = None
        for tls in [*earlier, last]:
            try:
                return await self._attempt(parameters, tls)
            except LoginFailed as error:
                failure = (
                    failure
                    if failure and error.sqlstate == sqlstates.INVALID_AUTHORIZATION
                    else error
                )
                if error.sqlstate not in (
                    sqlstates.UNABLE_TO_CONNECT,
                    sqlstates.INVALID_AUTHORIZATION,
                ):
                    break
        raise failure or LoginFailed("no way to connect")

    async def _attempt(self, parameters: Mapping[bytes, bytes], tls: bool) -> tuple[Backend, bytes]:
        server = None
        try:
            async with asyncio.timeout(int(self.options.get("connect_timeout") or 0) or None):
                server = await self._dial(tls)
                server.write(wire.startup_packet(wire.VERSION_3, self._startup(parameters)))
                await self._authenticate(server)
                return await self._greeting(server, tls)
        except BaseException as error:
            if server:
                server.transport.abort()
            if isinstance(error, OSError | wire.ProtocolError | ScramException):
                raise LoginFailed(str(error) or "it did not answer in time") from None
            raise

    def _startup(self, parameters: Mapping[bytes, bytes]) -> bytes:
        own = self.options.get("options", "").encode()
        sent = {
            **parameters,
            b"options": b" ".join(filter(None, [own, parameters.get(b"options")])),
            b"user": self.options["user"].encode(),
            b"database": self.options["dbname"].encode(),
        }
        return b"".join(b"%s\0%s\0" % pair for pair in sent.items()) + b"\0"

    async def _dial(self, tls: bool) -> Handshake:
        loop, host, port = asyncio.get_running_loop(), self.options["host"], self.options["port"]
        if host[:1] in "/@":
            path = f"{host}/.s.PGSQL.{port}"
            return (
                await loop.create_unix_connection(
                    Handshake, path.replace("@", "\0", host[0] == "@")
                )
            )[1]
        address = self.options.get("hostaddr") or host
        transport, server = await loop.create_connection(Handshake, address, int(port))
        try:
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if tls:
                server.write(wire.startup_packet(wire.SSL_REQUEST))
                if await server.read(1) == b"S":
                    await server.start_tls(self._tls, host)
                elif self._sslmode not in _ATTEMPTS:
                    raise LoginFailed(f"it offers no TLS, and sslmode is {self._sslmode}")
        except BaseException:
            transport.abort()
            raise
        return server

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        def file(option: str, default: str) -> Path | None:
            path = Path(self.options.get(option) or Path(f"~/.postgresql/{default}").expanduser())
            return path if path.exists() else None

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = self._sslmode == "verify-full"
        # As in libpq, a root certificate that is there is used whatever the mode.
        if self.options.get("sslrootcert") == "system":
            context.load_default_certs()
        elif root := file("sslrootcert", "root.crt"):
            context.load_verify_locations(root)
            if revoked := file("sslcrl", "root.crl"):
                context.load_verify_locations(revoked)
                context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        elif not self._sslmode.startswith("verify"):
            context.verify_mode = ssl.CERT_NONE
        if certificate := file("sslcert", "postgresql.crt"):
            key = file("sslkey", "postgresql.key")
            context.load_cert_chain(certificate, key, self.options.get("sslpassword", ""))
        return context

    async def _authenticate(self, server: Handshake) -> None:
        method, data = await _authentication_request(server)
        user, password = self.options["user"], self.options.get("password", "")
        self._check_method(method)
        if method == _SASL:
            await self._scram(server, data.decode().split("\0"), password)
        elif method != _OK:
            answer = password
            if method == _MD5:
                stored = hashlib.md5((password + user).encode()).hexdigest()
                answer = "md5" + hashlib.md5(stored.encode() + data).hexdigest()
            server.write(wire.message(b"p", answer.encode() + b"\0"))
        if method != _OK and (await _authentication_request(server))[0] != _OK:
            raise LoginFailed("it did not finish the login")

    def _check_method(self, method: int) -> None:
        if method not in _METHODS:
            raise LoginFailed("the gate logs in by password or client certificate only")
        name, listed = _METHODS[method], self.options.get("require_auth", "").split(",")
        if f"!{name}" in listed or (listed[0][:1] not in ("", "!") and name not in listed):
            raise LoginFailed(f"require_auth rules out the method {name}")
        if method != _SASL and self.options.get("channel_binding") == "require":
            raise LoginFailed("channel_binding is required, but it does not ask for SCRAM")

    async def _scram(self, server: Handshake, offered: list[str], password: str) -> None:
        tls, wish = (
            server.transport.get_extra_info("ssl_object"),
            self.options.get("channel_binding"),
        )
        bound = tls is not None and "SCRAM-SHA-256-PLUS" in offered and wish != "disable"
        if wish == "require" and not bound:
            raise LoginFailed("channel_binding is required, but it is not offered")
        binding = channel_binding(tls.getpeercert(binary_form=True)) if bound else None
        mechanism = "SCRAM-SHA-256-PLUS" if bound else "SCRAM-SHA-256"
        client = ScramClient([mechanism], "statewatch", password, channel_binding=binding)
        first = client.get_client_first().encode()
        server.write(
            wire.message(b"p", mechanism.encode() + b"\0" + len(first).to_bytes(4) + first)
        )
        client.set_server_first((await _authentication_request(server))[1].decode())
        server.write(wire.message(b"p", client.get_client_final().encode()))
        client.set_server_final((await _authentication_request(server))[1].decode())

    async def _greeting(self, server: Handshake, tls: bool) -> tuple[Backend, bytes]:
        greeting, parameters, key = [], {}, b""
        while (reply := await _reply(server))[0] != b"Z":
            kind, body = reply
            if kind == b"K":
                key = body
                continue
            greeting.append(wire.message(kind, body))
            if kind == b"S":
                name, value, _ = body.decode(errors="replace").split("\0")
                parameters[name] = value
        backend = Backend(int.from_bytes(key[:4]), parameters, lambda: self._cancel(key, tls))
        backend.transport = server.transport
        server.hand_over(backend)
        return backend, b"".join(greeting)

    def _cancel(self, key: bytes, tls: bool) -> asyncio.Task[None]:
        async def send() -> None:
            with suppress(OSError, LoginFailed, wire.ProtocolError):
                async with asyncio.timeout(10):
                    server = await self._dial(tls)
                    try:
                        server.write(wire.startup_packet(wire.CANCEL_REQUEST, key))
                        await server.read(1)  # it hangs up once the backend has been signalled
                    finally:
                        server.transport.abort()

        task = asyncio.create_task(send())
        self._cancels.add(task)
        task.add_done_callback(self._cancels.discard)
        return task


async def _reply(server: Handshake) -> tuple[bytes, bytes]:
    kind, body = await server.message()
    if kind == b"E":
        found = wire.fields(wire.message(kind, body))
        raise LoginFailed(found.get("M", "it refused"), found.get("C", sqlstates.UNABLE_TO_CONNECT))
    return kind, body


async def _authentication_request(server: Handshake) -> tuple[int, bytes]:
    kind, body = await _reply(server)
    if kind != b"R":
        raise wire.ProtocolError("it does not speak PostgreSQL's protocol")
    return int.from_bytes(body[:4]), body[4:]
