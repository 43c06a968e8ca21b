"""Giving the model calls of a trace to the dialogue of its run, also once that has ended."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import structlog

from statewatch.core.errors import Conflict, NotFound
from statewatch.core.model import Call, Run
from statewatch.dialogue import weaving
from statewatch.dialogue.weaving import ModelCall
from statewatch.runs import dialogues
from statewatch.runs.context import Context
from statewatch.runs.ports import Listener
from statewatch.runs.registry import Registry

log = structlog.get_logger()

_MOST_REMEMBERED = 20_000  # pairs of a trace and a run


@dataclass
class _Stay:
    """When a run was open, in nanoseconds since 1970."""

    opened: int
    ended: int | None = None


class Traces(Listener):
    def __init__(self, context: Context, registry: Registry) -> None:
        self._context, self._registry = context, registry
        # By trace and then by id, the runs that were opened or had a call in it. Latest last.
        self._stays: OrderedDict[str, dict[str, _Stay]] = OrderedDict()
        self._remembered = 0

    def run_opened(self, run: Run) -> None:
        self._remember(run, run.trace_id)

    def call_started(self, run: Run, call: Call) -> None:
        self._remember(run, call.trace_id)

    def run_ended(self, run: Run) -> None:
        for trace in {run.trace_id, *(call.trace_id for call in run.calls)}:
            if stay := self._stays.get(trace or "", {}).get(run.id):
                stay.ended = time.time_ns()

    run_dropped = run_ended

    async def take(self, calls: Sequence[ModelCall]) -> None:
        """Raises Unavailable if a run that has ended cannot be read. Sending again is harmless."""
        by_run: dict[str, list[ModelCall]] = {}
        for call in sorted(calls, key=lambda call: call.at):
            if run_id := call.run or self._run_of(call):
                by_run.setdefault(run_id, []).append(call)
        for run_id in list(by_run):
            if (live := self._registry.get(run_id)) and live.takes_dialogue:
                live.last_active = time.monotonic()
                self._weave(live.run, by_run.pop(run_id), late=False)
        for run_id, late in by_run.items():
            with suppress(NotFound, Conflict):  # it is no run of this sidecar
                await self._take_late(run_id, late)

    async def _take_late(self, run_id: str, calls: Sequence[ModelCall]) -> None:
        live = self._registry.get(run_id)
        if live and live.conclusion:
            await asyncio.shield(live.conclusion)
        run = await self._registry.ended(run_id)
        if run.erased:
            return
        self._weave(run, calls, late=True)
        if self._registry.remembers(run):  # or else its redacted values are not known
            self._context.mask_dialogue(run)

    def _weave(self, run: Run, calls: Sequence[ModelCall], *, late: bool) -> None:
        dialogue = run.messages
        digests = {each.text: each.mask.digest for each in dialogue if each.mask}

        def as_hashed(text: str) -> str:
            return digests.get(text) or self._context.redaction.free_text(text) or ""

        for call in calls:
            if late:  # the run may be from the ledger, which has its texts hashed or masked
                dialogue = weaving.with_model_call(dialogue, call, as_hashed)
            else:
                dialogue = weaving.with_model_call(dialogue, call)
        if late:
            known = {(each.role, as_hashed(each.text)): each.late for each in run.messages}
            spans = {call.span for call in calls} - {each.span for each in run.messages}
            dialogue = [
                replace(each, late=known.get((each.role, as_hashed(each.text)), True))
                if each.span in spans
                else each
                for each in dialogue
            ]
        whole = all(call.whole for call in calls)
        if not whole and not run.dialogue_cut:
            log.warning("the spans of a run lack part of its dialogue", run=run.id)
        dialogues.keep(self._context, run, dialogue, whole=whole)

    def _remember(self, run: Run, trace: str | None) -> None:
        if trace is None or not run.is_whole_job:
            return
        stays = self._stays.setdefault(trace, {})
        self._stays.move_to_end(trace)
        if run.id not in stays:
            stays[run.id] = _Stay(int(run.started_at.timestamp() * 1e9))
            self._remembered += 1
        while self._remembered > _MOST_REMEMBERED:
            self._remembered -= len(self._stays.popitem(last=False)[1])

    def _run_of(self, call: ModelCall) -> str | None:
        """Of several runs in one trace: the one that was open, or else the next to open."""
        stays = self._stays.get(call.trace, {})
        if len(stays) == 1:
            return next(iter(stays))
        not_over = {run: s for run, s in stays.items() if s.ended is None or call.at <= s.ended}
        were_open = [run for run, stay in not_over.items() if stay.opened <= call.at]
        if len(were_open) > 1:
            log.warning("a span fits several runs; give it `statewatch.run`", runs=were_open[:5])
            for run_id in were_open:
                if (live := self._registry.get(run_id)) and live.takes_dialogue:
                    dialogues.keep(self._context, live.run, live.run.messages, whole=False)
            return None
        return next(iter(were_open or not_over), None)
