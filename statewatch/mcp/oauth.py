"""Letting a client log in to a tool server that is behind OAuth, though it knows only the relay.

A client refuses metadata (RFC 9728) whose `resource` is not the URL that it connects to. So the
relay serves the server's metadata with its own URL there, and points the server's challenges at
that. The login itself is between the client and the authorization server.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

import orjson

from statewatch.config.servers import RESOURCE_METADATA_PATH
from statewatch.mcp.messages import Headers, Message
from statewatch.mcp.peers import ServerFailed
from statewatch.mcp.remote import RemoteServer

_ISSUER_METADATA_PATH = "/.well-known/oauth-authorization-server"
_FETCH_SECONDS = 10
# Anyone may ask for the metadata, so the server is asked at most this often.
_FRESH_SECONDS = 10
_POINTER = re.compile(rb'(?<![\w-])resource_metadata\s*=\s*(?:"([^"]*)"|([^\s,]+))', re.IGNORECASE)
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?", re.ASCII | re.IGNORECASE)


def origin_of(scheme: str, headers: Mapping[str, str]) -> str | None:
    """The relay's, as this client knows it. It is told to nobody but that client."""
    host = headers.get("x-forwarded-host", headers.get("host", "")).partition(",")[0].strip()
    if headers.get("x-forwarded-proto", "").lower().startswith("https"):
        scheme = "https"
    return f"{scheme}://{host}" if _HOST.fullmatch(host) else None


class ProtectedResource:
    def __init__(self, name: str, server: RemoteServer) -> None:
        self._server, self._path = server, f"/mcp/{quote(name, safe='')}"
        self._pointed_at: str | None = None  # the path in the server's latest challenge
        self._metadata: Message | None = None
        self._fresh_until = 0.0
        self._fetching = asyncio.Lock()

    def redirect_challenges(self, headers: Headers, origin: str) -> Headers:
        own = f'resource_metadata="{origin}{RESOURCE_METADATA_PATH}{self._path}"'.encode()

        def redirect(pointer: re.Match[bytes]) -> bytes:
            with contextlib.suppress(ValueError):
                path = urlsplit((pointer[1] or pointer[2] or b"").decode()).path
                if path != self._pointed_at:
                    self._pointed_at, self._fresh_until = path, 0.0
            return own

        return [
            (name, _POINTER.sub(redirect, value) if name == b"www-authenticate" else value)
            for name, value in headers
        ]

    async def metadata(self, origin: str) -> Message | None:
        """None if the server has none. Raises ServerFailed."""
        async with self._fetching:
            if time.monotonic() > self._fresh_until:
                try:
                    self._metadata = await asyncio.wait_for(self._fetch(), _FETCH_SECONDS)
                except TimeoutError:
                    raise ServerFailed("the tool server did not answer in time") from None
                self._fresh_until = time.monotonic() + _FRESH_SECONDS
        if self._metadata is None:
            return None
        shown = {**self._metadata, "resource": origin + self._path}
        shown.pop("signed_metadata", None)  # it would overrule `resource`
        return shown

    async def _fetch(self) -> Message | None:
        """From the server's own address alone, whatever host its challenge has named."""
        suffixes = (self._server.path.rstrip("/"), self._path, "")
        paths = [self._pointed_at, *(RESOURCE_METADATA_PATH + suffix for suffix in suffixes)]
        for path in dict.fromkeys(filter(None, paths)):
            if "authorization_servers" in (document := await self._document(path)):
                return document
        # In revision 2025-03-26 a server has no such metadata, and is its own issuer.
        issuer = (await self._document(_ISSUER_METADATA_PATH)).get("issuer")
        return {"authorization_servers": [issuer]} if isinstance(issuer, str) else None

    async def _document(self, path: str) -> Message:
        reply = await self._server.get(path)
        if reply.status >= 500 and reply.status != 501:
            raise ServerFailed(f"the tool server answered with HTTP {reply.status}")
        with contextlib.suppress(orjson.JSONDecodeError):
            if reply.status == 200 and isinstance(document := orjson.loads(reply.body), dict):
                return document
        return {}
