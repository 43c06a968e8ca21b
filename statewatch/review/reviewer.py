"""Review in a sidecar: of ended runs in the background, and of any run on request."""

import asyncio
from collections.abc import Callable, Collection

import structlog

from statewatch.config.review import ReviewSettings
from statewatch.config.settings import Settings
from statewatch.core.errors import Conflict, Unavailable
from statewatch.core.model import Review, Run
from statewatch.ledger.reviews import ReviewClaim
from statewatch.ledger.store import LedgerStore
from statewatch.review.answers import AnswerReader
from statewatch.review.endpoint import ModelEndpoint, NoAnswer
from statewatch.review.prompt import Prompt, read_instructions

log = structlog.get_logger()

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 2  # while the ledger is away


def review_warning(settings: Settings) -> str | None:
    if settings.review.url and settings.redact.hides_dialogue:
        return (
            "Review is on, but `redact` hashes each message, so the model cannot read what was "
            "asked. `redact.dialogue: masked` hides just the values known to be redacted."
        )
    return None


class Reviewer:
    def __init__(
        self, settings: ReviewSettings, store: LedgerStore, tables: Callable[[], Collection[str]]
    ) -> None:
        """Raises BadInput if the instructions cannot be read. `tables` are the watched ones."""
        # Told of each review once it is recorded. The run's `review` is still the one before.
        self.on_review: Callable[[Run, Review], None] = lambda run, review: None
        self._settings, self._store, self._tables = settings, store, tables
        self._endpoint = None
        if settings.url:
            self._endpoint = ModelEndpoint(settings.url.get_secret_value(), settings)
        rules = read_instructions(settings.instructions) if settings.url else ""
        self._prompt = Prompt(
            settings.model or "", rules, settings.max_characters, settings.options
        )
        self._polling: asyncio.Task[None] | None = None
        self._working: dict[str, asyncio.Task[None]] = {}  # by run
        self._slot_freed = asyncio.Event()

    async def start(self) -> None:
        if self._endpoint:
            await self._store.reviews.start_following()
            self._polling = asyncio.create_task(self._keep_claiming())

    async def close(self) -> None:
        """What is cut short here is claimed by another sidecar once the lease is given up."""
        tasks = [task for task in (self._polling, *self._working.values()) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._endpoint:
            await self._endpoint.close()

    async def refresh(self, run: Run) -> None:
        """Give a run in memory its latest review, which another process may have recorded."""
        if run.messages and self._store.healthy:
            try:
                run.review = await self._store.reviews.latest(run.id)
            except Unavailable as error:
                log.warning("a run is shown without its latest review", reason=str(error))

    async def review_now(self, run_id: str) -> Review:
        if not self._endpoint:
            raise Conflict("Review is off. Set review.url and review.model in the config.")
        run = await self._store.load_run(run_id)
        if run and run.erased:
            raise Conflict(f"Run {run_id} was erased, so there is nothing to review.")
        if not (run and run.messages):
            raise Conflict(
                f"Run {run_id} has no dialogue to review. Give it with POST /v1/runs/ID/messages."
            )
        # Someone is waiting, so the one limit holds for all the tries and pauses together.
        review = await self._ask(run, self._settings.timeout_seconds)
        if review.may_replace(run.review):
            await self._store.reviews.record(run.id, review)
        self._announce(run, review)
        return review

    async def _keep_claiming(self) -> None:
        settings = self._settings
        while True:
            self._slot_freed.clear()
            try:
                free = settings.concurrency - len(self._working)
                await self._store.reviews.follow(settings.sample, settings.span_wait_seconds)
                for claim in await self._store.reviews.claim(list(self._working), free):
                    self._working[claim.run_id] = asyncio.create_task(self._work_on(claim))
            except Unavailable:  # the store reports an outage
                await asyncio.sleep(_RETRY_SECONDS)
            try:
                await asyncio.wait_for(self._slot_freed.wait(), _POLL_SECONDS)
            except TimeoutError:
                continue

    async def _work_on(self, claim: ReviewClaim) -> None:
        try:
            run = await self._store.load_run(claim.run_id)
            if run is None or run.erased or run.has_settled_review:  # gone, or reviewed since
                await self._finish(claim, None)
            else:
                review = await self._ask(run)
                if await self._finish(claim, review if review.may_replace(run.review) else None):
                    self._announce(run, review)
        except Unavailable:  # nothing was spent yet, and it will be claimed again
            await asyncio.sleep(_RETRY_SECONDS)
        except Exception:
            log.exception("a run cannot be reviewed, and is passed over", run=claim.run_id)
            await self._finish(claim, None)
        finally:
            del self._working[claim.run_id]
            self._slot_freed.set()

    async def _finish(self, claim: ReviewClaim, review: Review | None) -> bool:
        """An answer was paid for, so it waits for the ledger."""
        while True:
            try:
                return await self._store.reviews.finish(claim, review)
            except Unavailable:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _ask(self, run: Run, seconds: float | None = None) -> Review:
        assert self._endpoint, "nothing is reviewed without one"
        tables, threshold = set(self._tables()), self._settings.threshold
        # In threads: the sidecar has commits to judge meanwhile.
        request = await asyncio.to_thread(self._prompt.ask, run, tables)
        reader = AnswerReader(run, tables, self._prompt.model, threshold, request.shortened)
        try:
            async with asyncio.timeout(seconds):
                completion = await self._endpoint.complete(request.body)
        except NoAnswer as failure:
            return reader.failed(str(failure))
        except TimeoutError:
            return reader.failed(f"No answer came within {seconds:g} s (review.timeout_seconds).")
        return await asyncio.to_thread(reader.read, completion)

    def _announce(self, run: Run, review: Review) -> None:
        if review.error:
            log.warning("a review failed", run=run.id, reason=review.error)
        else:
            log.info("run reviewed", run=run.id, review=review.verdict, p_wrong=review.p_wrong)
        self.on_review(run, review)
