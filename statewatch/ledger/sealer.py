"""Keeping the chain up to date, and publishing checkpoints of it."""

import asyncio
from collections.abc import Callable

import structlog
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from statewatch.core.documents import Document
from statewatch.core.errors import Unavailable
from statewatch.ledger.checkpoints import Checkpoint
from statewatch.ledger.format import GENESIS, label
from statewatch.ledger.link import LedgerLink

log = structlog.get_logger()

_TICK_SECONDS, _CHECKPOINT_SECONDS, _SWEEP_SECONDS = 0.75, 5, 60
# All that an idle sidecar asks between heartbeats.
_TICK = """
    select statewatch.seal(false, %s), seq, prune_waits, (
        select count(*) from statewatch.approvals
        where state = 'pending' and expires_at > now() and agent = %s
    )
    from statewatch.chain
"""
_TIP = """
    with latest as (
        select at, (body::json #>> '{data,seq}')::bigint as covers from statewatch.entries
        where run is null and kind = 'checkpoint' order by kind desc, seq desc limit 1
    )
    select seq, hash, lineage,
        %(seq)s <= pruned_seq
            or exists (select from statewatch.entries where seq = %(seq)s and hash = %(hash)s)
            and lineage = statewatch.lineage(%(lineage)s, %(seq)s, seq),
        exists (
            select from statewatch.entries
            where seq > coalesce((select covers from latest), 0) and kind <> 'checkpoint'
        ),
        exists (select from latest where now() - at between '0' and %(every)s * interval '1 second')
    from statewatch.chain
"""
UNSEALED_SECONDS = """
    select coalesce(date_part('epoch', now() - min(written_at)), 0)
    from (select written_at from statewatch.inbox order by xid limit 100) as oldest
"""


class Sealer:
    def __init__(
        self,
        link: LedgerLink,
        agent: str,
        key: Ed25519PrivateKey | None,
        note_checkpoint: Callable[[Document], None],
    ) -> None:
        self.pending_approvals = 0
        self.sealed = 0  # the chain's last entry, at the latest look
        self.failing = False
        self._link, self._agent, self._key, self._note = link, label(agent), key, note_checkpoint
        self._witnessed = Checkpoint(0, GENESIS)
        self._checkpoint_at = self._sweep_at = 0.0
        self._swept_connection = 0

    async def catch_up(self) -> None:
        """Seal all that is in the inbox now."""
        while await self._link.value("select statewatch.seal()"):
            pass

    async def keep_sealing(self) -> None:
        while True:
            try:
                await self.tick()
                self.failing = False
            except Unavailable as error:
                if not self.failing:
                    log.warning("the ledger cannot be sealed", reason=str(error))
                self.failing = True
            await asyncio.sleep(_TICK_SECONDS)

    async def tick(self) -> None:
        more = True
        while more:
            now, connection = asyncio.get_running_loop().time(), self._link.connects
            sweep = now >= self._sweep_at or connection != self._swept_connection
            [(more, self.sealed, prune_waits, self.pending_approvals)] = await self._link.rows(
                _TICK, [sweep, self._agent]
            )
            if prune_waits:
                await self._link.rows("select statewatch.seal_prunes()")
            if sweep:
                self._sweep_at, self._swept_connection = now + _SWEEP_SECONDS, connection
            if self.sealed != self._witnessed.seq and now >= self._checkpoint_at:
                await self.checkpoint()

    async def checkpoint(self, *, closing: bool = False) -> None:
        """Log the chain's end. With a key, one sidecar at a time signs and enters it."""
        last = self._witnessed
        [(seq, digest, lineage, continues, has_news, signed_lately)] = await self._link.rows(
            _TIP, {**last._asdict(), "every": _CHECKPOINT_SECONDS}
        )
        if not continues:
            log.error(
                "the ledger was altered or restored: it no longer holds an entry that this "
                "sidecar saw; it signs nothing more until it is restarted",
                checkpoint=str(last),
            )
            self._key = None
        if self._key and has_news and signed_lately and not closing:
            self._checkpoint_at = asyncio.get_running_loop().time() + _CHECKPOINT_SECONDS / 5
            return
        self._witnessed = checkpoint = Checkpoint(seq, digest, lineage=lineage or b"")
        if checkpoint == last or (self._key and not has_news):
            return
        self._checkpoint_at = asyncio.get_running_loop().time() + _CHECKPOINT_SECONDS
        if self._key:
            checkpoint = checkpoint._replace(signature=self._key.sign(checkpoint.message))
            self._note(
                {
                    "seq": seq,
                    "hash": digest.hex(),
                    "signature": checkpoint.signature.hex(),
                    "public_key": self._key.public_key().public_bytes_raw().hex(),
                    "lineage": checkpoint.lineage.hex(),
                    "lineage_signature": self._key.sign(checkpoint.full_message).hex(),
                }
            )
        log.info(
            "checkpoint",
            checkpoint=str(checkpoint),
            full_checkpoint=checkpoint.in_full,
            signed=bool(self._key),
        )
