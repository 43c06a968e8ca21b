"""An open run and its calls, as the code that drives an agent holds them."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal
from urllib.parse import quote

import anyio
import httpx

from statewatch.client.transport import Document, not_hiding, send, send_async
from statewatch.core import errors, jsontext

Ending = Literal["completed", "handoff", "truncated", "error"]
GivenIntents = Sequence[Mapping[str, Any]]  # each `workflow` and `params`, or `expect`
ErrorClass = Literal["transient", "precondition", "not_found", "invalid_arguments", "other"]

_LARGEST_RESULT = 2 << 20  # a body that the sidecar refuses would leave the call unfinished


class Refused(errors.StatewatchError):
    """A policy refused a call before it ran. The message is written for the model."""

    code = "refused"

    def __init__(self, call: Document) -> None:
        super().__init__(call["refusal"])
        self.call = call


@dataclass
class Call:
    """One call of an in-process tool."""

    result: Document  # the call as the sidecar last gave it
    _failure: Document | None = None
    _returned: Document | None = None

    @property
    def id(self) -> str:
        return str(self.result["id"])

    @property
    def traceparent(self) -> str | None:
        """Names this call in a sqlcommenter comment, under `attribution: tagged`."""
        return self.result.get("traceparent")

    @property
    def refusal(self) -> str | None:
        """After the block: if a commit was refused, what to tell the model instead of a result."""
        return self.result.get("refusal")

    def fail(self, error: str, outcome: ErrorClass | None = None) -> None:
        """Mark the call as failed, for a tool that returns its errors instead of raising them."""
        self._failure = {"is_error": True, "error": error[:10_000], "outcome": outcome}

    def returned(self, value: Any) -> None:
        """Say what the tool answered. The sidecar keeps it under `record_results`."""
        try:
            text = jsontext.dumps(_plain(value))
        except TypeError:
            text = jsontext.dumps(str(value))
        fits = len(text) <= _LARGEST_RESULT
        self._returned = {"result": jsontext.loads(text)} if fits else {"result_too_large": True}

    def _ending(self, error: BaseException | None) -> Document:
        if error is not None and not self._failure:
            self.fail(f"{type(error).__name__}: {error}")
        return (self._failure or {"is_error": False}) | (self._returned or {})


class _RunBase:
    def __init__(self, credentials: Mapping[str, str], opened: Document) -> None:
        self.id: str = opened["id"]
        self.result = opened  # the run as the sidecar last gave it; judged once it has ended
        self.headers = {"Statewatch-Run": self.id, **credentials}  # for an MCP client over HTTP
        self.meta = {"statewatch/run": self.id}  # the `_meta` of an MCP request
        self.connection_options = f"-c statewatch.run={self.id}"  # libpq's `options`
        self._path = path_of(self.id)

    @property
    def verdict(self) -> str | None:
        """None until the run has ended."""
        return self.result.get("verdict")

    @property
    def erased(self) -> Document | None:
        """Who erased the run's rows and texts and why, as of the last `get`."""
        return self.result.get("erased")

    @property
    def resolution(self) -> Document | None:
        """What a person made of the run's findings, as of the last `get`."""
        return self.result.get("resolution")

    @property
    def findings(self) -> list[Document]:
        return list(self.result["findings"])

    @property
    def warnings(self) -> list[Document]:
        """Why the run may have changed something that was not seen."""
        return list(self.result.get("warnings", ()))

    @property
    def changes(self) -> list[Document]:
        """The net changes. One that was read from the WAL is `attributed` by `tag` or `scope`."""
        return list(self.result["changes"])

    @property
    def inexact_rules(self) -> list[str]:
        """With `capture: wal`, the rules on commits that read the tables in a later state."""
        return list(self.result.get("inexact_rules", ()))

    def _keep(self, result: Document) -> Document:
        self.result = result
        return result

    def _until_settled(self, usual: httpx.Timeout) -> httpx.Timeout:
        longer = usual.read and usual.read + float(self.result.get("settle_seconds", 0))
        return httpx.Timeout(usual.connect, read=longer)

    def _call_path(self, call: Call) -> str:
        return f"{self._path}/calls/{quote(call.id, safe='')}/finish"


class Run(_RunBase):
    def __init__(self, http: httpx.Client, credentials: Mapping[str, str], opened: Document):
        super().__init__(credentials, opened)
        self._http = http

    @contextmanager
    def call(
        self, tool: str, arguments: Mapping[str, Any] | None = None, *, uses_database: bool = True
    ) -> Iterator[Call]:
        """Wrap an in-process tool. Raises `Refused`, without entering, if it may not run."""
        body = {"tool": tool, "arguments": dict(arguments or {}), "uses_database": uses_database}
        call, failure = _started(send(self._http, "POST", f"{self._path}/calls", body)), None
        try:
            yield call
        except BaseException as error:
            failure = error
            raise
        finally:
            with not_hiding(failure):
                call.result = send(self._http, "POST", self._call_path(call), call._ending(failure))

    def set_params(self, params: Mapping[str, Any]) -> Document:
        return self._keep(send(self._http, "PATCH", self._path, {"params": dict(params)}))

    def set_intents(self, intents: GivenIntents) -> Document:
        """Say what the customer wants, in place of what was said before."""
        return self._keep(send(self._http, "PATCH", self._path, given(intents=intents)))

    def set_metadata(self, metadata: Mapping[str, str | None]) -> Document:
        """Add to the run's metadata. None removes a key."""
        return self._keep(send(self._http, "PATCH", self._path, given(metadata=metadata)))

    def add_messages(self, messages: Sequence[Any]) -> Document:
        """Append to the dialogue: OpenAI's or Anthropic's messages, as dicts or SDK objects."""
        body = {"messages": _plain(messages)}
        return self._keep(send(self._http, "POST", f"{self._path}/messages", body))

    def get(self) -> Document:
        return self._keep(send(self._http, "GET", self._path))

    def check(self) -> Document:
        """The run as it would be judged now. It stays open."""
        return send(self._http, "POST", f"{self._path}/check")

    def review(self) -> Document:
        """The run with a model's `review`, made now. An open run stays open."""
        return self._keep(send(self._http, "POST", f"{self._path}/review"))

    def finish(
        self,
        ending: Ending = "completed",
        *,
        reply: str | None = None,
        cost_usd: Decimal | float | None = None,
        intents: GivenIntents | None = None,
        messages: Sequence[Any] | None = None,
        wait: bool = True,
    ) -> Document:
        """Without `wait`, a run with `settle_seconds` has no verdict yet; `get` has it later."""
        body = _finishing(ending, reply, cost_usd, intents, messages, wait)
        path, timeout = f"{self._path}/finish", self._until_settled(self._http.timeout)
        return self._keep(send(self._http, "POST", path, body, timeout))


class AsyncRun(_RunBase):
    """`Run`, with methods to await."""

    def __init__(self, http: httpx.AsyncClient, credentials: Mapping[str, str], opened: Document):
        super().__init__(credentials, opened)
        self._http = http

    @asynccontextmanager
    async def call(
        self, tool: str, arguments: Mapping[str, Any] | None = None, *, uses_database: bool = True
    ) -> AsyncIterator[Call]:
        body = {"tool": tool, "arguments": dict(arguments or {}), "uses_database": uses_database}
        started = await send_async(self._http, "POST", f"{self._path}/calls", body)
        call, failure = _started(started), None
        try:
            yield call
        except BaseException as error:
            failure = error
            raise
        finally:
            with anyio.CancelScope(shield=True), not_hiding(failure):
                ending = call._ending(failure)
                call.result = await send_async(self._http, "POST", self._call_path(call), ending)

    async def set_params(self, params: Mapping[str, Any]) -> Document:
        body = {"params": dict(params)}
        return self._keep(await send_async(self._http, "PATCH", self._path, body))

    async def set_intents(self, intents: GivenIntents) -> Document:
        body = given(intents=intents)
        return self._keep(await send_async(self._http, "PATCH", self._path, body))

    async def set_metadata(self, metadata: Mapping[str, str | None]) -> Document:
        body = given(metadata=metadata)
        return self._keep(await send_async(self._http, "PATCH", self._path, body))

    async def add_messages(self, messages: Sequence[Any]) -> Document:
        body = {"messages": _plain(messages)}
        return self._keep(await send_async(self._http, "POST", f"{self._path}/messages", body))

    async def get(self) -> Document:
        return self._keep(await send_async(self._http, "GET", self._path))

    async def check(self) -> Document:
        return await send_async(self._http, "POST", f"{self._path}/check")

    async def review(self) -> Document:
        return self._keep(await send_async(self._http, "POST", f"{self._path}/review"))

    async def finish(
        self,
        ending: Ending = "completed",
        *,
        reply: str | None = None,
        cost_usd: Decimal | float | None = None,
        intents: GivenIntents | None = None,
        messages: Sequence[Any] | None = None,
        wait: bool = True,
    ) -> Document:
        body = _finishing(ending, reply, cost_usd, intents, messages, wait)
        path, timeout = f"{self._path}/finish", self._until_settled(self._http.timeout)
        return self._keep(await send_async(self._http, "POST", path, body, timeout))


def _finishing(
    ending: Ending,
    reply: str | None,
    cost_usd: Decimal | float | None,
    intents: GivenIntents | None,
    messages: Sequence[Any] | None,
    wait: bool,
) -> Document:
    body = {"ending": ending, "reply": reply, "cost_usd": cost_usd, **given(intents=intents)}
    if messages:
        body["messages"] = _plain(messages)
    return body if wait else {**body, "wait": False}


def given(
    intents: GivenIntents | None = None, metadata: Mapping[str, str | None] | None = None
) -> Document:
    """Without the keys that are unset, which an older sidecar would refuse."""
    body: Document = {} if intents is None else {"intents": [dict(each) for each in intents]}
    return body if metadata is None else {**body, "metadata": dict(metadata)}


def _plain(value: Any) -> Any:
    """With the pydantic models of an SDK as JSON."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def path_of(run_id: str) -> str:
    return f"/v1/runs/{quote(run_id, safe='')}"


def _started(call: Document) -> Call:
    if call["refusal"]:
        raise Refused(call)
    return Call(call)
