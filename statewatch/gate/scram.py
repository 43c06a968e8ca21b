"""The client's side of SCRAM-SHA-256 (RFC 5802), as libpq does it.

Libraries refuse what PostgreSQL allows: few iterations, and a password that SASLprep rules out.
"""

import hashlib
import hmac
import re
import secrets
import stringprep
import unicodedata
from base64 import b64decode, b64encode

from statewatch.gate.wire import ProtocolError

_MOST_ITERATIONS = 10_000_000
_CHALLENGE = re.compile(
    rb"r=(?P<nonce>[^,]+),s=(?P<salt>(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2,3}={1,2})?),"
    rb"i=(?P<iterations>[1-9]\d{0,9})"
)
_PROHIBITED = (
    stringprep.in_table_a1,
    stringprep.in_table_c21_c22,
    stringprep.in_table_c3,
    stringprep.in_table_c4,
    stringprep.in_table_c5,
    stringprep.in_table_c6,
    stringprep.in_table_c7,
    stringprep.in_table_c8,
    stringprep.in_table_c9,
)


class ScramLogin:
    """`binding` is the hash of the server's certificate, if the login is to be bound to it."""

    def __init__(self, password: str, binding: bytes | None) -> None:
        self.mechanism = b"SCRAM-SHA-256-PLUS" if binding else b"SCRAM-SHA-256"
        self._password, self._binding = _prepared(password), binding or b""
        self._header = b"p=tls-server-end-point,," if binding else b"n,,"
        self._nonce = b64encode(secrets.token_bytes(18))
        self._bare = b"n=statewatch,r=" + self._nonce
        self._expected = b""  # the server's last message, by which it shows that it is the server

    def opening(self) -> bytes:
        return self._header + self._bare

    def answer(self, challenge: bytes) -> bytes:
        found = _CHALLENGE.fullmatch(challenge)
        if not found or not found["nonce"].startswith(self._nonce) or len(found["salt"]) % 4:
            raise ProtocolError("its SCRAM challenge is invalid")
        if (iterations := int(found["iterations"])) > _MOST_ITERATIONS:
            raise ProtocolError(f"it asks for over {_MOST_ITERATIONS:,} SCRAM iterations")
        salted = hashlib.pbkdf2_hmac("sha256", self._password, b64decode(found["salt"]), iterations)
        client_key, server_key = (_mac(salted, name) for name in (b"Client Key", b"Server Key"))
        answer = b"c=%s,r=%s" % (b64encode(self._header + self._binding), found["nonce"])
        signed = b",".join([self._bare, challenge, answer])
        signature = _mac(hashlib.sha256(client_key).digest(), signed)
        self._expected = b"v=" + b64encode(_mac(server_key, signed))
        proof = bytes(a ^ b for a, b in zip(client_key, signature, strict=True))
        return answer + b",p=" + b64encode(proof)

    def check(self, last_message: bytes) -> None:
        if not (self._expected and hmac.compare_digest(last_message, self._expected)):
            raise ProtocolError("its SCRAM signature is wrong")


def _mac(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


def _prepared(password: str) -> bytes:
    """After SASLprep (RFC 4013), or as it is where that fails."""
    spaced = (" " if stringprep.in_table_c12(c) else c for c in password)
    text = "".join(c for c in spaced if not stringprep.in_table_b1(c))
    is_allowed = text and not any(is_in(c) for c in text for is_in in _PROHIBITED)
    if is_allowed and any(map(stringprep.in_table_d1, text)):  # right-to-left must be all of it
        at_both_ends = stringprep.in_table_d1(text[0]) and stringprep.in_table_d1(text[-1])
        is_allowed = at_both_ends and not any(map(stringprep.in_table_d2, text))
    return (unicodedata.normalize("NFKC", text) if is_allowed else password).encode()
