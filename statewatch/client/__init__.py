"""The run API for Python. One `Client` serves both `with` and `async with`."""

import os
import ssl
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Literal, Self

import anyio
import httpx

from statewatch.client.runs import (
    AsyncRun,
    Call,
    Ending,
    ErrorClass,
    GivenIntents,
    Refused,
    Run,
    given,
    path_of,
)
from statewatch.client.transport import Document, not_hiding, send, send_async, trust
from statewatch.core import errors, jsontext

__all__ = [
    "AsyncRun",
    "Call",
    "Client",
    "Document",
    "Ending",
    "ErrorClass",
    "Refused",
    "Run",
    "RunBlock",
    "jsontext",
]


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
            trust(tls, self.ca_file)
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
        body |= given(intents=intents, metadata=metadata)
        if settle_seconds is not None:
            body["settle_seconds"] = settle_seconds
        policy = {"expect": expect, "ignore": ignore, "mode": mode, "commit": commit}
        return RunBlock(self, ("POST", "/v1/runs", {**body, **policy, "rehearse": rehearse}), True)

    def join(self, run_id: str) -> "RunBlock":
        """Take part in a run that other code opened. Leaving the block does not end it."""
        return RunBlock(self, ("GET", path_of(run_id), None), False)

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
        self._run = Run(http, self._client._credentials, send(http, *self._opening))
        return self._run

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._owns_run and not self._run.result["ending"]:
            with not_hiding(error):
                self._run.finish("completed" if error is None else "error")

    async def __aenter__(self) -> "AsyncRun":
        # Async connections belong to one event loop, so each block has its own.
        client = self._client
        http = httpx.AsyncClient(
            base_url=client.url, headers=client._credentials, **client._options
        )
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(http.aclose)
            opened = await send_async(http, *self._opening)
            on_failure.pop_all()
        self._async_run = AsyncRun(http, client._credentials, opened)
        return self._async_run

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        run = self._async_run
        with anyio.CancelScope(shield=True), not_hiding(error):
            try:
                if self._owns_run and not run.result["ending"]:
                    await run.finish("completed" if error is None else "error")
            finally:
                await run._http.aclose()
