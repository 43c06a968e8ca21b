"""The console's routes, signing in, and the way from a page's values to a response."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from importlib import resources
from typing import Any, TypeVar
from urllib.parse import urlencode

import anyio
import structlog
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from statewatch.console import approving, browser, erasing, history, pages, resolving
from statewatch.console.access import SESSION_COOKIE, Access
from statewatch.console.overview import count_silent, overview
from statewatch.console.query import PageQuery
from statewatch.console.rendering import isolate_directions, templates
from statewatch.core.documents import Document
from statewatch.core.errors import StatewatchError
from statewatch.ledger import reading

Returned = TypeVar("Returned")
Page = Callable[[reading.SyncConnection, PageQuery], Document]
Download = Callable[[reading.SyncConnection, PageQuery], Iterable[bytes]]
# Does what a form asks in an approver's name, and returns the address to go on to.
FormAction = Callable[[reading.SyncConnection, PageQuery, browser.Form, str], str]

PAGES: dict[str, tuple[str, Page]] = {
    "/runs": ("runs.html", pages.runs),
    "/runs/{id:path}": ("run.html", pages.run),
    "/history": ("history.html", history.page),
    "/cases/{id:path}": ("case.html", resolving.case),
    "/erase/{id:path}": ("erase.html", erasing.page),
    "/reviews": ("reviews.html", pages.reviewed),
    "/blocked": ("blocked.html", pages.blocked),
    "/decisions/{id}": ("decision.html", pages.decision),
    "/approvals": ("approvals.html", approving.queue),
    "/approvals/{id}": ("approval.html", approving.approval),
    "/reliability": ("reliability.html", pages.reliability),
    "/chain": ("chain.html", pages.chain),
}
# By the page and its parameter `download`, which is also the file's ending.
DOWNLOADS: dict[tuple[str, str | None], Download] = {
    ("/runs", "csv"): history.runs_as_csv,
    ("/runs", "json"): history.runs_as_json,
    ("/history", "csv"): history.as_csv,
    ("/history", "json"): history.as_json,
}
# By the page that has the form, which is sent to that page's own address.
ACTIONS: dict[str, FormAction] = {
    "/approvals/{id}": approving.answer,
    "/runs/{id:path}": resolving.resolve,
    "/erase/{id:path}": erasing.erase,
}
# The overview was the front page once, so its old addresses still show it.
_OVERVIEW_PARAMETERS = frozenset({"window", "rehearsals", "rules"})
_CONNECTIONS = 4  # the ledger lives in the application's own database
_QUERY_SECONDS = 20


def build_app(ledger: str, access: Access) -> Starlette:
    """Raises if the ledger cannot be read, so that a wrong URL is told at once."""
    with reading.connect(ledger) as connection:
        figures = partial(overview, count_silent(connection))
    console = _Console(ledger, access)
    own = resources.files("statewatch.console") / "templates"
    shared = resources.files("statewatch.reliability") / "templates"
    style = (shared / "report.css").read_bytes() + (own / "console.css").read_bytes()
    routes = [
        Route("/", partial(console.front_page, figures)),
        Route("/overview", partial(console.page, "overview.html", figures)),
        *(Route(path, partial(console.page, *page)) for path, page in PAGES.items()),
        *(Route(path, partial(console.act, path), methods=["POST"]) for path in ACTIONS),
        Route("/sign-in", console.sign_in, methods=["GET", "POST"]),
        Route("/sign-out", console.sign_out, methods=["POST"]),
        Route("/console.css", _asset(style, "text/css")),
        Route("/icon.svg", _asset((own / "icon.svg").read_bytes(), "image/svg+xml")),
        Route("/healthz", lambda _: PlainTextResponse("ok\n")),
    ]
    problems = (StatewatchError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(problems, console.problem))


def _asset(content: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def asset(_: Request) -> Response:
        headers = browser.HEADERS | {"Cache-Control": "max-age=300"}
        return Response(content, headers=headers, media_type=media_type)

    return asset


class _Console:
    def __init__(self, ledger: str, access: Access) -> None:
        self._ledger, self._access = ledger, access
        self._templates = templates()
        self._connections = anyio.CapacityLimiter(_CONNECTIONS)

    async def front_page(self, figures: Page, request: Request) -> Response:
        if _OVERVIEW_PARAMETERS.isdisjoint(request.query_params):
            return await self.page("queue.html", resolving.queue, request)
        as_overview = Request({**request.scope, "path": "/overview"})
        return await self.page("overview.html", figures, as_overview)

    async def page(self, template: str, values: Page, request: Request) -> Response:
        query = PageQuery(request)
        if not self._access.identify(request):
            return _redirect("/sign-in?" + urlencode({"next": query.link()}))
        try:
            if download := DOWNLOADS.get((query.path, query.get("download"))):
                return await self._file(query, download)
            return await self._filled(request, template, values)
        except StatewatchError as error:  # its heading and its filters stay
            return self._render(request, template, error.status, problem=error, loaded=False)

    async def _file(self, query: PageQuery, download: Download) -> Response:
        content = await self._with_ledger(lambda ledger: b"".join(download(ledger, query)))
        form = query.get("download")
        disposition = {"Content-Disposition": f'attachment; filename="{query.path[1:]}.{form}"'}
        media_type = "text/csv" if form == "csv" else "application/json"
        return Response(content, headers=browser.HEADERS | disposition, media_type=media_type)

    async def act(self, path: str, request: Request) -> Response:
        query, person = PageQuery(request), self._access.identify(request)
        try:
            form = await browser.read_form(request)
        except browser.StaleForm as error:
            return await self._form_again(request, path, error.form, error)
        try:
            if not (person and person.name and person.approver):
                raise browser.Forbidden("Only an approver can do this. Sign in as one.")
            name = person.name
            browser.check_made_for(request, form, name)
            return _redirect(
                await self._with_ledger(lambda ledger: ACTIONS[path](ledger, query, form, name))
            )
        except StatewatchError as error:
            return await self._form_again(request, path, form, error)

    async def _form_again(
        self, request: Request, path: str, form: browser.Form, error: StatewatchError
    ) -> Response:
        """The form's page with the cause and what was typed; only those if it cannot be read."""
        template, values = PAGES[path]
        kept = {"problem": error, "typed": form}
        if self._access.identify(request):
            with suppress(StatewatchError):
                return await self._filled(request, template, values, error.status, **kept)
        return self._render(request, template, error.status, loaded=False, **kept)

    async def _filled(
        self, request: Request, template: str, values: Page, status: int = 200, **more: Any
    ) -> Response:
        def rendered(connection: reading.SyncConnection) -> Response:
            shown = values(connection, PageQuery(request))
            return self._render(request, template, status, **shown, **more)

        return await self._with_ledger(rendered)

    async def sign_in(self, request: Request) -> Response:
        if request.method != "POST":
            target = request.query_params.get("next", "/")
            return self._render(request, "sign_in.html", target=target, refused=False)
        form = await browser.read_form(request)
        target, person = form.get("next", "/"), self._access.holder_of(form.get("token", ""))
        log = structlog.get_logger().bind(peer=request.client and request.client.host)
        if not person:
            log.warning("sign-in refused")
            return self._render(request, "sign_in.html", 403, target=target, refused=True)
        log.info("signed in", name=person.name)
        response = _redirect(browser.local_path(target))
        browser.set_cookie(request, response, SESSION_COOKIE, self._access.session(person))
        return response

    async def sign_out(self, request: Request) -> Response:
        await browser.read_form(request)
        response = _redirect("/sign-in")
        response.delete_cookie(SESSION_COOKIE)
        return response

    async def problem(self, request: Request, error: Exception) -> Response:
        if isinstance(error, StatewatchError):
            status, message = error.status, str(error)
        else:
            status, message = getattr(error, "status_code", 400), "There is no such page or action."
        phrase = HTTPStatus(status).phrase
        return self._render(request, "problem.html", status, phrase=phrase, message=message)

    async def _with_ledger(self, work: Callable[[reading.SyncConnection], Returned]) -> Returned:
        def connected() -> Returned:
            with reading.connect(self._ledger) as connection:
                connection.execute(f"set statement_timeout = '{_QUERY_SECONDS}s'")
                return work(connection)

        return await anyio.to_thread.run_sync(connected, limiter=self._connections)

    def _render(self, request: Request, name: str, status: int = 200, /, **values: Any) -> Response:
        csrf, person = browser.csrf_token(request), self._access.identify(request)
        text = self._templates.get_template(name).render(
            person=person,
            has_tokens=self._access.has_tokens,
            in_session=SESSION_COOKIE in request.cookies,
            query=PageQuery(request),
            csrf=browser.form_token(csrf, person.name if person else None),
            **{"problem": None, "typed": {}, "loaded": True, **values},
        )
        response = Response(isolate_directions(text), status, browser.HEADERS, "text/html")
        if csrf != request.cookies.get(browser.CSRF_COOKIE):
            browser.set_cookie(request, response, browser.CSRF_COOKIE, csrf)
        return response


def _redirect(path: str) -> Response:
    return RedirectResponse(path, 303, browser.HEADERS)
