"""The run API for Python. One `Client` serves both `with` and `async with`."""

import os
import ssl
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, Self
from urllib.parse import quote

import anyio
import httpx

from statewatch.core import errors, jsontext

Document = dict[str, Any]
Ending = Literal["completed", "handoff", "truncated", "error"]
GivenIntents = Sequence[Mapping[str, Any]]  # each `workflow` and `params`, or `expect`
ErrorClass = Literal["transient", "precondition", "not_found", "invalid_arguments", "other"]

_LARGEST_RESULT = 2 << 20  # a body that the sidecar refuses would leave the call unfinished
_ERRORS = {kind.code: kind for kind in errors.StatewatchError.__subclasses__()}


class Refused(errors.StatewatchError):
    """A policy refused a call before it ran. The message is written for the model."""

    code = "refused"

    def __init__(self, call: Document) -> None:
        super().__init__(call["refusal"])
        self.call = call


class Client:
    """`url` and `token` default to STATEWATCH_URL and STATEWATCH_HTTP_TOKEN.

    `ca_file`, or STATEWATCH_CA_FILE, holds the PEM certificates that an https:// sidecar is checked
    against instead of the system's.

    `timeout` must outlast the sidecar's `limits.turn_seconds`, which a call may spend waiting.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float = 120,
        ca_file: str | os.PathLike[str] | None = None,
    ):
        self.url = (url or os.environ.get("STATEWATCH_URL") or "http://127.0.0.1:8400").rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise errors.BadInput("The sidecar's URL must begin with http:// or https://.")
        token = (token or os.environ.get("STATEWATCH_HTTP_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise errors.BadInput(
                "The token must be printable ASCII, since it travels in a header."
            )
        self._credentials = {"Statewatch-Token": token} if token else {}
        self.ca_file = ca_file or os.environ.get("STATEWATCH_CA_FILE") or None
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.url.startswith("https"):
            _trust(tls, self.ca_file)
        # The sidecar is next door, so proxy variables do not apply to it.
        self._options: Document = {"timeout": timeout, "verify": tls, "trust_env": False}
        self._options["limits"] = httpx.Limits(max_connections=None)
        try:
            self._http = httpx.Client(base_url=self.url, headers=self._credentials, **self._options)
        except httpx.InvalidURL as error:
            raise errors.BadInput(f"Cannot read the sidecar's URL: {error}.") from None

    def run(
        self,
        workflow: str,
        *,
        id: str | None = None,
        params: Mapping[str, Any] | None = None,
        intents: GivenIntents | None = None,
        metadata: Mapping[str, str] | None = None,
        task: str | None = None,
        model: str | None = None,
        rehearse: bool = False,
        outside_tools: Sequence[str] | None = None,
        expect: Sequence[Mapping[str, Any]] | None = None,
        ignore: Sequence[str] | None = None,
        mode: Literal["observe", "enforce"] | None = None,
        commit: Literal["per_transaction", "per_run"] | None = None,
        settle_seconds: float | None = None,
    ) -> "RunBlock":
        """Open a run for a block. It ends `completed`, or `error` if the block raises."""
        body: Document = {"workflow": workflow, "id": id, "params": dict(params or {})}
        body |= {"task": task, "model": model, "outside_tools": outside_tools}
        body |= _given(intents=intents, metadata=metadata)
        if settle_seconds is not None:
            body["settle_seconds"] = settle_seconds
        policy = {"expect": expect, "ignore": ignore, "mode": mode, "commit": commit}
        return RunBlock(self, ("POST", "/v1/runs", {**body, **policy, "rehearse": rehearse}), True)

    def join(self, run_id: str) -> "RunBlock":
        """Take part in a run that other code opened. Leaving the block does not end it."""
        return RunBlock(self, ("GET", _path(run_id), None), False)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class RunBlock:
    """What `Client.run` returns: `with` gives a `Run`, and `async with` an `AsyncRun`."""

    def __init__(self, client: Client, opening: tuple[str, str, Any], owns_run: bool) -> None:
        self._client, self._opening, self._owns_run = client, opening, owns_run

    def __enter__(self) -> "Run":
        http = self._client._http
        self._run = Run(http, self._client._credentials, _send(http, *self._opening))
        return self._run

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._owns_run and not self._run.result["ending"]:
            with _not_hiding(error):
                self._run.finish("completed" if error is None else "error")

    async def __aenter__(self) -> "AsyncRun":
        # Async connections belong to one event loop, so each block has its own.
        client = self._client
        http = httpx.AsyncClient(
            base_url=client.url, headers=client._credentials, **client._options
        )
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(http.aclose)
            opened = await _send_async(http, *self._opening)
            on_failure.pop_all()
        self._async_run = AsyncRun(http, client._credentials, opened)
        return self._async_run

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        run = self._async_run
        with anyio.CancelScope(shield=True), _not_hiding(error):
            try:
                if self._owns_run and not run.result["ending"]:
                    await run.finish("completed" if error is None else "error")
            finally:
                await run._http.aclose()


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
        self._path = _path(self.id)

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
        call, failure = _started(_send(self._http, "POST", f"{self._path}/calls", body)), None
        try:
            yield call
        except BaseException as error:
            failure = error
            raise
        finally:
            with _not_hiding(failure):
                call.result = _send(
                    self._http, "POST", self._call_path(call), call._ending(failure)
                )

    def set_params(self, params: Mapping[str, Any]) -> Document:
        return self._keep(_send(self._http, "PATCH", self._path, {"params": dict(params)}))

    def set_intents(self, intents: GivenIntents) -> Document:
        """Say what the customer wants, in place of what was said before."""
        return self._keep(_send(self._http, "PATCH", self._path, _given(intents=intents)))

    def set_metadata(self, metadata: Mapping[str, str | None]) -> Document:
        """Add to the run's metadata. None removes a key."""
        return self._keep(_send(self._http, "PATCH", self._path, _given(metadata=metadata)))

    def add_messages(self, messages: Sequence[Any]) -> Document:
        """Append to the dialogue: OpenAI's or Anthropic's messages, as dicts or SDK objects."""
        body = {"messages": _plain(messages)}
        return self._keep(_send(self._http, "POST", f"{self._path}/messages", body))

    def get(self) -> Document:
        return self._keep(_send(self._http, "GET", self._path))

    def check(self) -> Document:
        """The run as it would be judged now. It stays open."""
        return _send(self._http, "POST", f"{self._path}/check")

    def review(self) -> Document:
        """The run with a model's `review`, made now. An open run stays open."""
        return self._keep(_send(self._http, "POST", f"{self._path}/review"))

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
        return self._keep(_send(self._http, "POST", path, body, timeout))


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
        started = await _send_async(self._http, "POST", f"{self._path}/calls", body)
        call, failure = _started(started), None
        try:
            yield call
        except BaseException as error:
            failure = error
            raise
        finally:
            with anyio.CancelScope(shield=True), _not_hiding(failure):
                ending = call._ending(failure)
                call.result = await _send_async(self._http, "POST", self._call_path(call), ending)

    async def set_params(self, params: Mapping[str, Any]) -> Document:
        body = {"params": dict(params)}
        return self._keep(await _send_async(self._http, "PATCH", self._path, body))

    async def set_intents(self, intents: GivenIntents) -> Document:
        body = _given(intents=intents)
        return self._keep(await _send_async(self._http, "PATCH", self._path, body))

    async def set_metadata(self, metadata: Mapping[str, str | None]) -> Document:
        body = _given(metadata=metadata)
        return self._keep(await _send_async(self._http, "PATCH", self._path, body))

    async def add_messages(self, messages: Sequence[Any]) -> Document:
        body = {"messages": _plain(messages)}
        return self._keep(await _send_async(self._http, "POST", f"{self._path}/messages", body))

    async def get(self) -> Document:
        return self._keep(await _send_async(self._http, "GET", self._path))

    async def check(self) -> Document:
        return await _send_async(self._http, "POST", f"{self._path}/check")

    async def review(self) -> Document:
        return self._keep(await _send_async(self._http, "POST", f"{self._path}/review"))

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
        return self._keep(await _send_async(self._http, "POST", path, body, timeout))


def _finishing(
    ending: Ending,
    reply: str | None,
    cost_usd: Decimal | float | None,
    intents: GivenIntents | None,
    messages: Sequence[Any] | None,
    wait: bool,
) -> Document:
    body = {"ending": ending, "reply": reply, "cost_usd": cost_usd, **_given(intents=intents)}
    if messages:
        body["messages"] = _plain(messages)
    return body if wait else {**body, "wait": False}


def _given(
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


def _path(run_id: str) -> str:
    return f"/v1/runs/{quote(run_id, safe='')}"


def _started(call: Document) -> Call:
    if call["refusal"]:
        raise Refused(call)
    return Call(call)


def _send(
    http: httpx.Client,
    method: str,
    path: str,
    body: Any = None,
    timeout: httpx.Timeout | None = None,
) -> Document:
    with _reaching(http.base_url):
        return _read(http.request(method, path, timeout=timeout or http.timeout, **_content(body)))


async def _send_async(
    http: httpx.AsyncClient,
    method: str,
    path: str,
    body: Any = None,
    timeout: httpx.Timeout | None = None,
) -> Document:
    with _reaching(http.base_url):
        sending = http.request(method, path, timeout=timeout or http.timeout, **_content(body))
        return _read(await sending)


def _content(body: Any) -> Document:
    headers = {"Content-Type": "application/json"}
    if "opentelemetry.trace" in sys.modules:  # the caller may be inside a span of its own
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return {"headers": headers, "content": None if body is None else jsontext.dumps(body)}


def _read(response: httpx.Response) -> Document:
    try:
        document: Document = jsontext.loads(response.content)
        if response.is_success and document["id"]:
            return document
        code, message = document["error"]["code"], document["error"]["message"]
    except (ValueError, LookupError, TypeError):
        raise errors.Unavailable(
            f"{response.url.netloc.decode()} answered {response.status_code}, but not as the run "
            "API does. Give the address of the sidecar's --http-listen."
        ) from None
    error = _ERRORS.get(code, errors.StatewatchError)(message)
    error.code, error.status = code, response.status_code
    raise error


def _trust(tls: ssl.SSLContext, ca_file: str | os.PathLike[str] | None) -> None:
    if ca_file is None:
        tls.load_default_certs()
        return
    try:
        tls.load_verify_locations(ca_file)
    except OSError as error:
        raise errors.BadInput(
            f"Cannot read PEM certificates from the CA file {ca_file}: {error.strerror}."
        ) from None


def _advice(url: httpx.URL, error: httpx.TransportError) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "Its certificate must name that host, and its issuer be in STATEWATCH_CA_FILE."
    if "WRONG_VERSION_NUMBER" in str(error):
        return "It has no TLS: use http://, or give it `http_tls_cert`."
    if url.scheme == "http" and isinstance(error, httpx.ReadError | httpx.RemoteProtocolError):
        return "Is `statewatch serve` running there? If it has TLS, use https://."
    return "Is `statewatch serve` running there?"


@contextmanager
def _reaching(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise errors.Unavailable(
            f"No answer from statewatch at {url.netloc.decode()} "
            f"({str(error) or type(error).__name__}). {_advice(url, error)}"
        ) from None


@contextmanager
def _not_hiding(original: BaseException | None) -> Iterator[None]:
    """While the caller's own exception is on its way, a failure to report it is only a note."""
    try:
        yield
    except errors.StatewatchError as error:
        if original is None:
            raise
        original.add_note(f"statewatch was not told of this: {error}")
