"""A checkpoint names the chain's last entry at some moment; a copy kept elsewhere pins it."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from statewatch.core.errors import BadInput

_TEXT = re.compile(
    r"\b(\d{1,18}):([0-9a-f]{64})(?::([0-9a-f]{128}))?(?:\+([0-9a-f]{64}))?\b(?!:|\+[0-9a-f])",
    re.IGNORECASE,
)
_MAKE_ONE = "`statewatch audit keygen PATH` makes a pair."


class Checkpoint(NamedTuple):
    seq: int
    hash: bytes
    signature: bytes = b""  # of `seq` and `hash` alone, as an older statewatch expects
    lineage: bytes = b""  # pins what precedes an erased entry too; migration 048 says how

    def __str__(self) -> str:
        return f"{self.seq}:{self.hash.hex()}:{self.signature.hex()}".rstrip(":")

    @property
    def in_full(self) -> str:
        return f"{self}+{self.lineage.hex()}".rstrip("+")

    @property
    def message(self) -> bytes:
        return f"statewatch checkpoint {self.seq}:{self.hash.hex()}".encode()

    @property
    def full_message(self) -> bytes:
        return self.message + f"+{self.lineage.hex()}".encode()


def is_signed(message: bytes, signature: bytes, keys: Sequence[Ed25519PublicKey]) -> bool:
    for key in keys:
        try:
            key.verify(signature, message)
            return True
        except InvalidSignature:
            continue
    return False


def find_checkpoints(text: str) -> Iterator[Checkpoint]:
    for seq, *parts in _TEXT.findall(text):
        yield Checkpoint(int(seq), *map(bytes.fromhex, parts))


def read_checkpoints(given: str) -> set[Checkpoint]:
    """`given` is a checkpoint, a log line that holds one, or a file of such lines."""
    if found := set(find_checkpoints(given)):
        return found
    try:
        with Path(given).open("rb") as lines:
            for line in lines:
                # Without its zero bytes, UTF-16 reads like the rest.
                found.update(find_checkpoints(line.replace(b"\0", b"").decode(errors="replace")))
    except (OSError, ValueError):
        raise BadInput(
            f"{given!r} is neither a checkpoint (SEQ:HASH, as in a sidecar's log) nor a file "
            "that can be read."
        ) from None
    if not found:
        raise BadInput(f"{given} holds no checkpoint. Give a sidecar's log, or lines of SEQ:HASH.")
    return found


def load_private_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(_read(path), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise BadInput(f"{path} is no unencrypted Ed25519 private key in PEM form. {_MAKE_ONE}")
    return key


def load_public_key(path: Path) -> Ed25519PublicKey:
    try:
        key = serialization.load_pem_public_key(_read(path))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise BadInput(f"{path} is no Ed25519 public key in PEM form. {_MAKE_ONE}")
    return key


def write_key_pair(path: Path) -> Path:
    """Write a new private key to `path` and return the file of its public key."""
    public_path = Path(f"{path}.pub")
    for taken in filter(os.path.lexists, (path, public_path)):
        raise BadInput(f"{taken} exists already, and a key is never overwritten.")
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    try:
        path.touch(mode=0o600, exist_ok=False)
        path.write_bytes(private)
        public_path.write_bytes(public)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
    return public_path


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read the key {path}: {error.strerror}.") from None
