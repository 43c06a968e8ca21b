"""A sidecar's part in approvals: asking for them, spending them and giving them back."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from decimal import Decimal

import structlog

from statewatch.config.settings import Settings
from statewatch.core import jsontext
from statewatch.core.model import Approval, ApprovalNeed, Decision, Run
from statewatch.core.redaction import Redaction
from statewatch.ledger.approvals import FIELDS, ApprovalRequest
from statewatch.ledger.encoding import Encoder
from statewatch.ledger.format import label
from statewatch.ledger.link import LedgerLink
from statewatch.ledger.webhook import Webhook, approval_event

log = structlog.get_logger()

_CLAIM_APPROVALS = f"""
    select fingerprint, {FIELDS}
    from statewatch.claim_approvals(%s, %s, %s, %s::json, %s, %s)
"""
_RETURN_APPROVALS = """
    select statewatch.return_approvals(array(
        select id from statewatch.approvals where id = any (%s) and used_by = coalesce(%s, used_by)
    ))
"""


class Asker:
    def __init__(
        self,
        settings: Settings,
        redaction: Redaction,
        link: LedgerLink,
        encoder: Encoder,
        on_request: Callable[[], None],
    ) -> None:
        self._redaction, self._link, self._encoder = redaction, link, encoder
        self._on_request = on_request
        self._seconds = Decimal(str(settings.approvals.expire_seconds))
        hook = settings.approvals.webhook
        self._webhook = Webhook(hook.get_secret_value(), "approvals.webhook") if hook else None

    async def close(self) -> None:
        if self._webhook:
            await self._webhook.close()

    async def claim(
        self, run: Run, decision: Decision, needs: Sequence[ApprovalNeed]
    ) -> list[Approval]:
        asked = [
            {
                "id": f"ap-{secrets.token_hex(8)}",
                "fingerprint": self._fingerprint(need),
                "policy": label(need.policy),
                "rule": label(need.rule),
                "summary": label(need.summary),
            }
            for need in needs
        ]
        names = map(label, (run.agent, run.id, run.workflow))
        attempt = self._encoder.attempt(run, decision).decode()
        needed = jsontext.dumps(asked).decode()
        rows = await self._link.rows(_CLAIM_APPROVALS, [*names, needed, self._seconds, attempt])
        found = {row[0]: ApprovalRequest(*row[1:]) for row in rows}
        requests = [found[need["fingerprint"]] for need in asked]
        for need, request in zip(asked, requests, strict=True):
            if request.id == need["id"]:
                self._on_request()
                log.info("approval requested", run=run.id, approval=request.id, rule=request.rule)
                if self._webhook:
                    self._webhook.announce(approval_event(request), approval=request.id, run=run.id)
        return [Approval(r.id, r.policy, r.rule, r.state, r.reason) for r in requests]

    async def give_back(self, approvals: Sequence[Approval], run: Run | None) -> None:
        if spent := [approval.id for approval in approvals if approval.state == "used"]:
            # A second try could give back a yes that another commit has spent in between.
            await self._link.rows(_RETURN_APPROVALS, [spent, run and label(run.id)], once=True)

    def _fingerprint(self, need: ApprovalNeed) -> str:
        """Keyed where values are redacted: a plain digest would let a short one be guessed."""
        digest = hashlib.sha256(jsontext.dumps([need.policy, need.rule, need.fingerprint]))
        return self._redaction.free_text(digest.hexdigest()) or ""
