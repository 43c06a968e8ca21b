"""What keeps a browser safe here: response headers, cookies, and forms that cannot be forged."""

import hashlib
import hmac
import re
import secrets
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response

from statewatch.console.access import asks_for_loopback
from statewatch.core.errors import LimitExceeded, StatewatchError

Form = dict[str, str]

CSRF_COOKIE = "statewatch_csrf"
HEADERS = {
    # No script runs, from anywhere.
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_LARGEST_FORM = 32 << 10


class Forbidden(StatewatchError):
    status = 403


class StaleForm(Forbidden):
    """It came from this site, so its text may be offered again."""

    def __init__(self, form: Form) -> None:
        super().__init__(
            "The form's CSRF token is missing or stale, so nothing was done. Try again. Off "
            "loopback, the console's cookies need HTTPS."
        )
        self.form = form


class FormTooLarge(LimitExceeded):
    status = 413


def csrf_token(request: Request) -> str:
    """The browser's token, or a new one for the response to set."""
    known = request.cookies.get(CSRF_COOKIE, "")
    return known if re.fullmatch(r"[0-9a-f]{32}", known) else secrets.token_hex(16)


def form_token(browser_token: str, name: str | None) -> str:
    """What a page puts in its forms: the browser's token, and for whom the page was made."""
    return browser_token + hashlib.sha256((name or "").encode(errors="replace")).hexdigest()[:16]


def set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    secure = not asks_for_loopback(request)
    response.set_cookie(name, value, httponly=True, samesite="lax", secure=secure)


async def read_form(request: Request) -> Form:
    """The fields of a form that one of our own pages sent."""
    if not _is_same_origin(request):
        raise Forbidden("This form was sent from another site, so nothing was done.")
    body = b""
    async for piece in request.stream():
        body += piece
        if len(body) > _LARGEST_FORM:
            raise FormTooLarge(f"The form is larger than {_LARGEST_FORM >> 10} KiB.")
    form = dict(parse_qsl(body.decode(errors="replace")))
    expected = csrf_token(request).encode()
    if not hmac.compare_digest(form.get("csrf", "").encode()[: len(expected)], expected):
        raise StaleForm(form)
    return form


def check_made_for(request: Request, form: Form, name: str) -> None:
    """Tabs share their cookies, so one of them may still show another person's name."""
    if form["csrf"] != form_token(csrf_token(request), name):
        raise Forbidden(
            f"That page was opened under another name, and you are now {name}, so nothing was "
            f"done. Send the form again if you mean to act as {name}."
        )


def local_path(text: str) -> str:
    """Where to go after signing in: never another site."""
    return text if re.fullmatch(r"/(?![/\\])[!-~]*", text) else "/"


def _is_same_origin(request: Request) -> bool:
    """The token alone would not do: a sibling host or port can plant a cookie."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    return "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")
