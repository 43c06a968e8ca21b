"""Who may use the HTTP listener. Every request passes here before it is dispatched."""

import hmac
import re

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from statewatch.api.answers import refusal
from statewatch.config.servers import RESOURCE_METADATA_PATH
from statewatch.config.settings import Settings

_LOOPBACK = rb"(?:localhost\.?|127(?:\.\d{1,3}){3}|\[::1\])(?::\d{1,5})?"
_LOOPBACK_HOST = re.compile(_LOOPBACK, re.IGNORECASE)
_LOOPBACK_ORIGIN = re.compile(rb"https?://" + _LOOPBACK, re.IGNORECASE)

_BAD_ORIGIN = "Pages of this origin may not call statewatch. Add it to `allowed_origins`."
_BAD_HOST = (
    "Without a token statewatch answers only to a loopback Host. Call it as 127.0.0.1 or "
    "localhost, or set `http_token`."
)
_BAD_TOKEN = (
    "The token is missing or wrong. Send `http_token` as `Authorization: Bearer TOKEN` or as "
    "`Statewatch-Token: TOKEN`."
)


def asks_how_to_log_in(scope: Scope) -> bool:
    """MCP clients send none of their headers with this request, so it needs no token."""
    return bool(scope["method"] == "GET" and scope["path"].startswith(RESOURCE_METADATA_PATH))


class Guard:
    def __init__(self, application: ASGIApp, settings: Settings) -> None:
        self._application = application
        token = settings.http_token.get_secret_value() if settings.http_token else ""
        self._token = token.strip().encode()
        origins = [origin.rstrip("/").lower() for origin in settings.allowed_origins]
        self._origins = {origin.encode() for origin in origins}
        # A browser's preflight carries no token, so it is answered before the token is checked.
        self._for_browsers = CORSMiddleware(
            self._admit, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        following: ASGIApp = self._admit
        for name, value in scope["headers"]:
            if name == b"origin":
                if value.lower() in self._origins:
                    following = self._for_browsers
                elif not _LOOPBACK_ORIGIN.fullmatch(value):
                    following = refusal(403, "forbidden", _BAD_ORIGIN)
                    break
            # A page that rebinds its own name to 127.0.0.1 still sends that name.
            elif name == b"host" and not self._token and not _LOOPBACK_HOST.fullmatch(value):
                following = refusal(403, "forbidden", _BAD_HOST)
                break
        await following(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Check the token and drop it, so that it never reaches a tool server."""
        admitted, kept = not self._token or asks_how_to_log_in(scope), []
        for name, value in scope["headers"]:
            if name == b"statewatch-token":
                admitted |= hmac.compare_digest(value, self._token)
            elif name == b"authorization" and self._is_our_bearer(value):
                admitted = True
            else:
                kept.append((name, value))
        if admitted:
            await self._application({**scope, "headers": kept}, receive, send)
        else:
            challenge = {"WWW-Authenticate": 'Bearer realm="statewatch"'}
            await refusal(401, "unauthorized", _BAD_TOKEN, challenge)(scope, receive, send)

    def _is_our_bearer(self, value: bytes) -> bool:
        scheme, _, token = value.partition(b" ")
        return (
            bool(self._token)
            and scheme.lower() == b"bearer"
            and hmac.compare_digest(token.strip(), self._token)
        )
