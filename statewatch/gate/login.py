"""Letting a client in: TLS, the protocol version, the password and its startup options."""

import hashlib
import hmac
import re
import secrets
import ssl
from base64 import b64decode, b64encode
from dataclasses import dataclass
from pathlib import Path

from scramp import ScramException, ScramMechanism

from statewatch.config.settings import Settings
from statewatch.core import sqlstates
from statewatch.core.errors import BadInput
from statewatch.gate import libpq, wire
from statewatch.gate.handshake import ALPN_PROTOCOL, Handshake, channel_binding
from statewatch.gate.upstream import LoginFailed

_NEWEST_MINOR = 2
_CLIENT_FIRST = re.compile(rb"(?P<flag>[^,]+),,(?P<bare>n=[^,]*,r=(?P<nonce>[^,]+))")
_Verifier = tuple[bytes, bytes, bytes, int]  # salt, stored key, server key, iterations
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True)
class Startup:
    parameters: dict[bytes, bytes]
    minor_version: int

    @property
    def settings(self) -> dict[str, str]:
        """What it sets, as a parameter of its own or with `-c` among its options."""
        return {
            name.decode(errors="replace"): value.decode(errors="replace")
            for name, value in libpq.startup_settings(self.parameters).items()
        }


class Doorkeeper:
    def __init__(self, settings: Settings) -> None:
        self._tls: ssl.SSLContext | None = None
        self._binding: tuple[str, bytes] | None = None
        self._verifier: _Verifier | None = None
        if settings.pg_tls_cert:
            self._load_certificate(settings.pg_tls_cert, settings.pg_tls_key)
        elif settings.pg_tls_key:
            raise BadInput("pg_tls_key is set without pg_tls_cert. Set both, or neither.")
        if settings.pg_password:
            try:
                password = settings.pg_password.get_secret_value()
                self._verifier = ScramMechanism().make_auth_info(password, iteration_count=4096)
            except ScramException:
                raise BadInput("pg_password holds a character that SCRAM does not allow.") from None

    async def admit(self, client: Handshake) -> Startup | bytes:
        """Its startup packet, or the key of a cancel request. Raises LoginFailed."""
        secure = await client.begins_with_tls()  # sslnegotiation=direct
        if secure:
            if not self._tls:
                raise ConnectionError("the client would not understand an answer")
            await client.start_direct_tls(self._tls)
            if not client.speaks_postgresql:
                raise wire.ProtocolError("direct TLS needs the ALPN protocol postgresql")
        for _ in range(3):  # GSSAPI, TLS, then the real thing
            packet = await client.packet()
            code = int.from_bytes(packet[:4])
            if code == wire.CANCEL_REQUEST:
                return packet[4:]
            if code == wire.SSL_REQUEST and self._tls and not secure:
                client.write(b"S")
                await client.start_tls(self._tls)
                secure = True
            elif code in (wire.SSL_REQUEST, wire.GSS_REQUEST):
                client.write(b"N")
            else:
                break
        if code >> 16 != 3:
            raise LoginFailed(
                "the gate speaks version 3 of the protocol", sqlstates.FEATURE_NOT_SUPPORTED
            )
        if self._tls and not secure:
            raise LoginFailed(
                "this gate demands TLS; connect with sslmode=require",
                sqlstates.INVALID_AUTHORIZATION,
            )
        startup = _negotiate(client, code & 0xFFFF, packet[4:])
        if self._verifier:
            await self._check_password(client, self._verifier)
        return startup

    def _load_certificate(self, certificate: Path, key: Path | None) -> None:
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.set_alpn_protocols([ALPN_PROTOCOL])
        try:
            self._tls.load_cert_chain(certificate, key, password="")
            own = _CERTIFICATE.findall(certificate.read_text(errors="replace"))[0]
        except OSError as error:
            raise BadInput(
                f"Cannot use pg_tls_cert {certificate}: {error.strerror}. It takes a PEM "
                "certificate chain, and pg_tls_key the unencrypted key that goes with it."
            ) from None
        self._binding = channel_binding(ssl.PEM_cert_to_DER_cert(own))

    async def _check_password(self, client: Handshake, verifier: _Verifier) -> None:
        offered = [b"SCRAM-SHA-256-PLUS"] * bool(self._binding) + [b"SCRAM-SHA-256"]
        client.write(wire.message(b"R", b"\0\0\0\x0a" + b"\0".join(offered) + b"\0\0"))
        chosen, _, first = (await client.message())[1].partition(b"\0")
        # scramp's server refuses the empty user name that libpq sends, so this is RFC 5802 by hand.
        salt, stored_key, server_key, iterations = verifier
        opening = _CLIENT_FIRST.fullmatch(first[4:])
        bound = chosen.endswith(b"PLUS")
        # `y` means that the client saw no offer of binding: someone has removed it.
        flags = [b"p=tls-server-end-point"] if bound else [b"n"] + [b"y"] * (not self._binding)
        if chosen not in offered or not opening or opening["flag"] not in flags:
            raise wire.ProtocolError("invalid SCRAM message")
        nonce = opening["nonce"] + b64encode(secrets.token_bytes(18))
        challenge = b"r=%s,s=%s,i=%d" % (nonce, b64encode(salt), iterations)
        client.write(wire.message(b"R", b"\0\0\0\x0b" + challenge))
        answer, _, proof = (await client.message())[1].rpartition(b",p=")
        channel = opening["flag"] + b",," + (self._binding[1] if bound and self._binding else b"")
        signed = b",".join([opening["bare"], challenge, answer])
        signature = hmac.digest(stored_key, signed, "sha256")
        given = b64decode(proof) if re.fullmatch(rb"[A-Za-z0-9+/]{43}=", proof) else bytes(32)
        client_key = bytes(a ^ b for a, b in zip(given, signature, strict=True))
        knows = hmac.compare_digest(hashlib.sha256(client_key).digest(), stored_key)
        if not knows or answer != b"c=%s,r=%s" % (b64encode(channel), nonce):
            raise LoginFailed(
                "password authentication failed (pg_password)", sqlstates.INVALID_PASSWORD
            )
        verdict = b"v=" + b64encode(hmac.digest(server_key, signed, "sha256"))
        client.write(wire.message(b"R", b"\0\0\0\x0c" + verdict))


def _negotiate(client: Handshake, minor: int, body: bytes) -> Startup:
    words = body.split(b"\0")
    if len(words) % 2 or words[-2:] != [b"", b""]:
        raise wire.ProtocolError("invalid startup packet")
    parameters = dict(zip(words[:-2:2], words[1:-2:2], strict=True))
    extensions = [name for name in parameters if name.startswith(b"_pq_.")]
    if extensions or minor > _NEWEST_MINOR:
        minor = min(minor, _NEWEST_MINOR)
        names = b"".join(name + b"\0" for name in extensions)
        version = (wire.VERSION_3 | minor).to_bytes(4)
        client.write(wire.message(b"v", version + len(extensions).to_bytes(4) + names))
    if parameters.pop(b"replication", b"0").lower() not in (b"0", b"off", b"false", b"no"):
        raise LoginFailed(
            "replication does not pass through the gate", sqlstates.FEATURE_NOT_SUPPORTED
        )
    return Startup({k: v for k, v in parameters.items() if k not in extensions}, minor)
