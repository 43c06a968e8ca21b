"""A connection's first exchanges, read one at a time, before its real protocol takes over."""

import asyncio
import hashlib
import ssl
from collections.abc import Callable
from typing import cast

from statewatch.gate import wire

ALPN_PROTOCOL = "postgresql"
_MOST_BYTES = 64 << 10
_TLS_HANDSHAKE = 0x16  # the first byte of a record; no startup packet is that long
_TLS_HEADER_BYTES = 5


class Handshake(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_connect: Callable[["Handshake"], object] | None = None) -> None:
        self._on_connect = on_connect
        self._buffer = bytearray()
        self._arrived = asyncio.Event()
        self._closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self._on_connect:
            self._on_connect(self)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._arrived.set()
        if len(self._buffer) > _MOST_BYTES:
            self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._arrived.set()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    async def _wait_for(self, size: int) -> None:
        while len(self._buffer) < size:
            if self._closed:
                raise ConnectionError("the connection was closed")
            self._arrived.clear()
            await self._arrived.wait()

    async def read(self, size: int) -> bytes:
        await self._wait_for(size)
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    async def packet(self) -> bytes:
        """What follows a length."""
        (length,) = wire.length_at(await self.read(4))
        if not 4 <= length <= _MOST_BYTES // 2:
            raise wire.ProtocolError("this is not PostgreSQL's protocol")
        return await self.read(length - 4)

    async def message(self) -> tuple[bytes, bytes]:
        return await self.read(1), await self.packet()

    async def start_tls(self, context: ssl.SSLContext, server: str | None = None) -> None:
        """As a client of `server`, or else as the server."""
        if self._buffer:  # it would pass for encrypted
            raise wire.ProtocolError("unencrypted data followed the request for TLS")
        secured = await asyncio.get_running_loop().start_tls(
            self.transport, self, context, server_side=server is None, server_hostname=server
        )
        self.transport = cast(asyncio.Transport, secured)

    async def begins_with_tls(self) -> bool:
        await self._wait_for(1)
        return self._buffer[0] == _TLS_HANDSHAKE

    async def start_direct_tls(self, context: ssl.SSLContext) -> None:
        """As the server of a client that began with its ClientHello, which has been read."""
        await self._wait_for(_TLS_HEADER_BYTES)
        await self._wait_for(_TLS_HEADER_BYTES + int.from_bytes(self._buffer[3:5]))
        hello, plain = await self.read(len(self._buffer)), self.transport

        def replay() -> None:
            tls = cast(asyncio.BufferedProtocol, plain.get_protocol())
            if not plain.is_closing():
                memoryview(tls.get_buffer(len(hello)))[: len(hello)] = hello
                tls.buffer_updated(len(hello))

        # The loop takes no bytes that were read already. It starts its TLS protocol on its next
        # turn, so they are handed to that on the turn after.
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, replay)
        await self.start_tls(context)

    @property
    def speaks_postgresql(self) -> bool:
        """Whether TLS has agreed on that, so that no other service's traffic can pass for it."""
        agreed = self.transport.get_extra_info("ssl_object").selected_alpn_protocol()
        return bool(agreed == ALPN_PROTOCOL)

    def hand_over(self, protocol: asyncio.Protocol) -> None:
        self.transport.set_protocol(protocol)
        if not self._closed:
            self.transport.resume_reading()
        if self._buffer:
            protocol.data_received(bytes(self._buffer))
        if self._closed:
            protocol.connection_lost(None)


def channel_binding(certificate: bytes) -> tuple[str, bytes]:
    """RFC 5929's binding to a server's DER certificate, as SCRAM-SHA-256-PLUS uses it."""
    from cryptography import x509

    algorithm = x509.load_der_x509_certificate(certificate).signature_hash_algorithm
    name = algorithm.name if algorithm and algorithm.name not in ("md5", "sha1") else "sha256"
    return "tls-server-end-point", hashlib.new(name, certificate).digest()
