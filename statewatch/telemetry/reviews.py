"""The metrics of review by a model."""

from collections.abc import Callable
from typing import get_args

from statewatch.core.model import Kind, Review, ReviewVerdict, Run
from statewatch.telemetry.series import Series


class ReviewMetrics:
    def __init__(self, counter: Callable[[str, list[str], str], Series]) -> None:
        self._reviews = counter(
            "statewatch_reviews_total", ["workflow", "verdict"], "Reviews by a model."
        )
        self._suspected_effects = counter(
            "statewatch_suspected_effects_total",
            ["workflow", "kind"],
            "Cleanly ended runs that a review suspects, once for each kind of finding in it.",
        )
        self._tokens = counter(
            "statewatch_review_tokens_total", ["workflow", "type"], "Tokens that reviews used."
        )

    def start(self, workflow: str) -> None:
        self._reviews.start([workflow], get_args(ReviewVerdict))
        self._suspected_effects.start([workflow], get_args(Kind))
        self._tokens.start([workflow], ["input", "output"])

    def count(self, workflow: str, run: Run, review: Review) -> None:
        """The run's own `review` is the one before, whose kinds are not counted again."""
        self._reviews[workflow, review.verdict].inc()
        self._tokens[workflow, "input"].inc(review.input_tokens)
        self._tokens[workflow, "output"].inc(review.output_tokens)
        if run.ended_cleanly:
            for kind in _suspected(review) - _suspected(run.review):
                self._suspected_effects[workflow, kind].inc()


def _suspected(review: Review | None) -> set[Kind]:
    if review and review.verdict == "suspect" and review.run_had_ended:
        return {finding.kind for finding in review.findings}
    return set()
