"""Logging in to PostgreSQL as the gated role."""

import asyncio
import hashlib
from collections.abc import Mapping
from contextlib import suppress

from statewatch.core import sqlstates
from statewatch.gate import libpq, wire
from statewatch.gate.backend import Backend
from statewatch.gate.handshake import Handshake, channel_binding
from statewatch.gate.scram import ScramLogin
from statewatch.gate.steps import cells

_LONGEST_LOGIN_SECONDS = 130  # as psycopg has it, where the URL asks for no limit
_OK, _CLEARTEXT, _MD5, _SASL = 0, 3, 5, 10
# Whether to ask for TLS, for each attempt of each `sslmode`.
_ATTEMPTS = {"disable": [False], "allow": [False, True], "prefer": [True, False]}
_METHODS = {_OK: "none", _CLEARTEXT: "password", _MD5: "md5", _SASL: "scram-sha-256"}
# The startup parameters that every pooler takes. It may refuse any other, or drop it.
_POOLERS_KNOW = (
    b"application_name",
    b"client_encoding",
    b"datestyle",
    b"standard_conforming_strings",
    b"timezone",
)


class LoginFailed(Exception):
    def __init__(self, text: str, sqlstate: str = sqlstates.UNABLE_TO_CONNECT) -> None:
        super().__init__(text)
        self.sqlstate = sqlstate


class Upstream:
    """`options` are those of a connection that libpq has made, so the URL, the environment, the
    password file and the choice among several hosts all mean what they mean to libpq."""

    def __init__(self, options: Mapping[str, str], *, is_pooled: bool = False) -> None:
        self.options = options
        self._is_pooled = is_pooled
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
            given = int(self.options.get("connect_timeout") or 0)
            async with asyncio.timeout(given if given > 0 else _LONGEST_LOGIN_SECONDS):
                server = await self._dial(tls)
                server.write(wire.startup_packet(wire.VERSION_3, self._startup(parameters)))
                await self._authenticate(server)
                return await self._greeting(server, parameters, tls)
        except BaseException as error:
            if server:
                server.transport.abort()
            if isinstance(error, OSError | wire.ProtocolError):
                raise LoginFailed(str(error) or "it did not answer in time") from None
            raise

    def _startup(self, parameters: Mapping[bytes, bytes]) -> bytes:
        sent = dict(parameters)
        if self._is_pooled:
            sent = {name: value for name, value in sent.items() if name.lower() in _POOLERS_KNOW}
        own = self.options.get("options", "").encode()
        if options := b" ".join(filter(None, [own, sent.pop(b"options", None)])):
            sent[b"options"] = options
        sent[b"user"] = self.options["user"].encode()
        sent[b"database"] = self.options["dbname"].encode()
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
            libpq.set_keepalives(transport.get_extra_info("socket"), self.options)
            if tls and self.options.get("sslnegotiation") == "direct":
                await server.start_tls(libpq.tls_context(self.options), host)
                if not server.speaks_postgresql:
                    raise LoginFailed("it took a direct TLS connection, but not as PostgreSQL")
            elif tls:
                server.write(wire.startup_packet(wire.SSL_REQUEST))
                if await server.read(1) == b"S":
                    await server.start_tls(libpq.tls_context(self.options), host)
                elif self._sslmode not in _ATTEMPTS:
                    raise LoginFailed(f"it offers no TLS, and sslmode is {self._sslmode}")
        except BaseException:
            transport.abort()
            raise
        return server

    async def _authenticate(self, server: Handshake) -> None:
        method, data = await _authentication_request(server)
        user, password = self.options["user"], libpq.password(self.options)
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
        binding = channel_binding(tls.getpeercert(binary_form=True))[1] if bound else None
        login = ScramLogin(password, binding)
        opening = login.opening()
        server.write(
            wire.message(b"p", login.mechanism + b"\0" + len(opening).to_bytes(4) + opening)
        )
        server.write(wire.message(b"p", login.answer((await _authentication_request(server))[1])))
        login.check((await _authentication_request(server))[1])

    async def _greeting(
        self, server: Handshake, asked: Mapping[bytes, bytes], tls: bool
    ) -> tuple[Backend, bytes]:
        replies = await _replies_until_ready(server)
        if self._is_pooled:
            server.write(_after_pooled_login(asked))
            replies += await _replies_until_ready(server)
        greeting, parameters, key, pid = [], {}, b"", 0
        for kind, body in replies:
            if kind == b"K":
                key, pid = body, int.from_bytes(body[:4])
            elif kind == b"D":
                pid = int(cells(body, 0)[0] or 0)
            elif kind in (b"S", b"N"):
                greeting.append(wire.message(kind, body))
            if kind == b"S":
                name, value, _ = body.decode(errors="replace").split("\0")
                parameters[name] = value
        backend = Backend(pid, parameters, lambda: self._cancel(key, tls))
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


def _after_pooled_login(asked: Mapping[bytes, bytes]) -> bytes:
    """A query that sets what the pooler was not told, and gets the id of the real process."""
    columns = ["pg_catalog.pg_backend_pid()"]
    for name, value in libpq.startup_settings(asked).items():
        if name not in (b"user", b"database", b"options"):
            # In hex, a client's text needs no quoting in whatever encoding it has chosen.
            texts = [
                f"pg_catalog.convert_from(pg_catalog.decode('{text.hex()}', 'hex'), "
                "pg_catalog.getdatabaseencoding())"
                for text in (name, value)
            ]
            columns.append(f"pg_catalog.set_config({', '.join(texts)}, false)")
    return wire.query(f"select {', '.join(columns)}".encode())


async def _replies_until_ready(server: Handshake) -> list[tuple[bytes, bytes]]:
    replies = []
    while (reply := await _reply(server))[0] != b"Z":
        replies.append(reply)
    return replies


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
