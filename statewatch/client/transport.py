"""Requests to the sidecar, and what their failures mean."""

import os
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from statewatch.core import errors, jsontext

Document = dict[str, Any]
_ERRORS = {kind.code: kind for kind in errors.StatewatchError.__subclasses__()}


def send(
    http: httpx.Client,
    method: str,
    path: str,
    body: Any = None,
    timeout: httpx.Timeout | None = None,
) -> Document:
    with _reaching(http.base_url):
        return _read(http.request(method, path, timeout=timeout or http.timeout, **_content(body)))


async def send_async(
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


def trust(tls: ssl.SSLContext, ca_file: str | os.PathLike[str] | None) -> None:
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
def not_hiding(original: BaseException | None) -> Iterator[None]:
    """While the caller's own exception is on its way, a failure to report it is only a note."""
    try:
        yield
    except errors.StatewatchError as error:
        if original is None:
            raise
        original.add_note(f"statewatch was not told of this: {error}")
