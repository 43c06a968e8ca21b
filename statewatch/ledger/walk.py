"""Following the chain entry by entry, wherever the entries come from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from statewatch.core.errors import BadInput
from statewatch.ledger.checkpoints import Checkpoint, is_signed
from statewatch.ledger.erased import ErasedEntries
from statewatch.ledger.format import ERASED_FORMAT, VERSION, descend, head_of, link

_REMEMBERED = 1 << 16  # hashes; a checkpoint is entered within moments of the entry that it names


@dataclass(frozen=True)
class Trust:
    """What the auditor brings from outside the database."""

    checkpoints: Collection[Checkpoint] = ()
    keys: Sequence[Ed25519PublicKey] = ()


@dataclass
class Report:
    problem: str | None = None
    bad_entry: int | None = None  # the first one, if the problem is about an entry
    entries: int = 0  # found intact
    first: int | None = None
    last: int | None = None
    checkpoint: str | None = None  # of the last entry, to keep for next time
    full_checkpoint: str | None = None  # the same with its lineage, which outlasts an erasure
    vouched_for: int = 0  # entries that a given checkpoint or key pins down
    unsealed: int = 0
    erased: int = 0  # entries, each as a recorded erasure left it
    notes: list[str] = field(default_factory=list)  # what limits the result

    @property
    def ok(self) -> bool:
        return self.problem is None


class Broken(Exception):
    def __init__(self, seq: int | None, problem: str) -> None:
        super().__init__(problem)
        self.seq = seq


class Walk:
    """Each method raises Broken at the first thing that is wrong."""

    def __init__(self, trust: Trust) -> None:
        self.report = Report()
        self.seq, self.hash = 0, b""
        self.lineage = b""  # empty if the walk did not begin where the chain does
        self.pruned: tuple[int, bytes] | None = None  # the cut that the latest prune recorded
        self._keys = trust.keys
        self._given: dict[int, list[Checkpoint]] = {}
        for checkpoint in trust.checkpoints:
            self._given.setdefault(checkpoint.seq, []).append(checkpoint)
        self._recent: list[tuple[int, bytes, bytes] | None] = [None] * _REMEMBERED
        self._resumed_at = self._vouched_to = 0
        self._signed = False
        self._unreadable = self._dropped = 0
        self._erased = ErasedEntries()
        # How many are vouched for whatever was erased, and the last of them.
        self._firmly_vouched = self._firmly_vouched_to = 0

    def resume(self, seq: int, digest: bytes, lineage: bytes = b"") -> None:
        """Go on after an entry that is not at hand."""
        self._resumed_at = self._vouched_to = seq
        self.lineage = lineage
        self._reach(seq, digest)

    def step(self, seq: int, digest: bytes, body: bytes) -> dict[str, Any]:
        """Check the next entry and return its head."""
        expected = self.seq + 1
        if seq > expected:
            raise Broken(expected, f"Entry {expected} is missing: it was removed or moved.")
        if seq < expected:
            raise Broken(seq, f"Entry {seq} is out of place: it was inserted or moved.")
        is_whole = link(self.hash, seq, body) == digest
        if not (is_whole or self._erased.expect(self.hash, seq, digest, body)):
            raise Broken(
                seq, f"Entry {seq} does not match its hash: it was edited, inserted or moved."
            )
        try:
            head = head_of(body)
            if head.get("format", VERSION) > ERASED_FORMAT:
                raise BadInput(f"Entry {seq} has a format that needs a newer statewatch.")
            self.lineage = self.lineage and descend(self.lineage, digest, head)
            self._reach(seq, digest)
            if head["kind"] in ("checkpoint", "prune", "gap", "unreadable", "erasure"):
                self._read(head["kind"], orjson.loads(body)["data"])
        except (ValueError, KeyError, TypeError):
            raise Broken(seq, f"Entry {seq} was not written by statewatch.") from None
        report = self.report
        report.entries, report.first, report.last = report.entries + 1, report.first or seq, seq
        return head

    def finish(self, *, whole: bool) -> None:
        """`whole` says that no entry after the first is meant to be left out."""
        report = self.report
        if (seq := self._erased.unrecorded()) is not None:
            raise Broken(seq, f"Entry {seq} was edited: it looks erased, but no erasure follows.")
        if whole and (beyond := [seq for seq in self._given if seq > self.seq]):
            raise Broken(
                self.seq + 1,
                f"The tail is cut off from entry {self.seq + 1}: a checkpoint shows that the "
                f"chain had reached entry {max(beyond)}.",
            )
        if whole and self._keys and not self._signed:
            raise Broken(None, "No checkpoint of this chain is signed with a given key.")
        if self._given:
            why = "pruned" if whole else "not among these"
            report.notes.append(
                f"{len(self._given)} given checkpoints prove nothing: their entries are {why}."
            )
        if self._erased:
            self._note_erasures()
        if self._dropped:
            report.notes.append(f"Sidecars reported {self._dropped} entries that they dropped.")
        if self._unreadable:
            report.notes.append(f"{self._unreadable} entries hold something unreadable.")
        if report.entries:
            report.checkpoint = str(Checkpoint(self.seq, self.hash))

    def failed(self, broken: Broken) -> Report:
        self.report.problem, self.report.bad_entry = str(broken), broken.seq
        return self.report

    def _note_erasures(self) -> None:
        report = self.report
        report.erased = len(self._erased)
        report.notes.append(f"{report.erased:,} entries were erased, as the chain records.")
        seq = self._erased.last_break(self._vouched_to)
        if seq is not None and seq > self._firmly_vouched_to:
            report.vouched_for = min(
                report.vouched_for, self._firmly_vouched + self._vouched_to - seq
            )
            first = max(self._firmly_vouched_to + 1, report.first or 0)
            report.notes.append(
                f"Nothing given vouches for entries {first} to {seq}, so a rewrite of them would "
                "not show: the last was erased since, and only a checkpoint in full reaches past "
                "that. Compare with an older export (`verify FILE --ledger URL`). Keep a new one."
            )

    def _reach(self, seq: int, digest: bytes) -> None:
        self.seq, self.hash = seq, digest
        self._recent[seq % _REMEMBERED] = (seq, digest, self.lineage)
        for given in self._given.pop(seq, ()):
            if (
                given.signature
                and self._keys
                and not is_signed(given.message, given.signature, self._keys)
            ):
                raise Broken(seq, f"The given checkpoint {seq} is not signed with a given key.")
            self._match(given, digest, self.lineage, trusted=True)

    def _match(
        self, checkpoint: Checkpoint, digest: bytes, lineage: bytes, *, trusted: bool
    ) -> None:
        seq, is_full = checkpoint.seq, bool(checkpoint.lineage and lineage)
        is_unbroken = not self._erased.any_up_to(seq)  # so its hash alone pins all before it
        strays = is_full and not is_unbroken and checkpoint.lineage != lineage
        if checkpoint.hash != digest or strays:
            sound = (
                max(self._firmly_vouched_to, self._resumed_at) if self._erased else self._vouched_to
            )
            first = min(sound + 1, seq)
            raise Broken(
                first,
                f"Entry {seq} differs from its checkpoint: the chain was rewritten at an entry "
                f"from {first} to {seq}.",
            )
        if trusted and seq >= self._resumed_at:
            self._signed |= bool(self._keys and checkpoint.signature)
            self.report.vouched_for += max(seq - self._vouched_to, 0)
            self._vouched_to = max(seq, self._vouched_to)
            if (is_full or is_unbroken) and seq > self._firmly_vouched_to:
                self._firmly_vouched = self.report.vouched_for - (self._vouched_to - seq)
                self._firmly_vouched_to = seq

    def _read(self, kind: str, data: dict[str, Any]) -> None:
        if kind == "unreadable":
            self._unreadable += 1
        elif kind == "gap":
            self._dropped += data["entries"]
        elif kind == "erasure":
            if (seq := self._erased.contradicted_by(self.seq, data)) is not None:
                raise Broken(
                    seq, f"Entry {seq} was edited: erasure {self.seq} did not leave it so."
                )
        elif kind == "prune":
            self.pruned = (data["seq"], bytes.fromhex(data["hash"]))
        else:
            self._read_checkpoint(data)

    def _read_checkpoint(self, data: dict[str, Any]) -> None:
        digest, signature = bytes.fromhex(data["hash"]), bytes.fromhex(data["signature"])
        checkpoint = Checkpoint(
            data["seq"], digest, signature, bytes.fromhex(data.get("lineage", ""))
        )
        signatures = {checkpoint.message: signature}
        if checkpoint.lineage:
            signatures[checkpoint.full_message] = bytes.fromhex(data["lineage_signature"])
        own_key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(data["public_key"]))
        if not all(is_signed(*pair, self._keys or [own_key]) for pair in signatures.items()):
            whose = "a given key" if self._keys else "the key that it names"
            raise Broken(self.seq, f"Entry {self.seq} is a checkpoint not signed with {whose}.")
        named = self._recent[checkpoint.seq % _REMEMBERED]
        if checkpoint.seq >= self.seq:
            raise Broken(self.seq, f"Entry {self.seq} signs a later one: some were removed.")
        if named and named[0] == checkpoint.seq:
            self._match(checkpoint, named[1], named[2], trusted=bool(self._keys))
