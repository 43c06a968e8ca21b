import html
import re
import uuid

import httpx
import pytest

from statewatch.demo.stack import DemoProcess
from tests.ledger.recording import Recorder, decide, need, new_run


def words_of(response):
    page = re.sub(r"</?(mark|bdi)>", "", response.text.partition("<main>")[2])
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


class Visitor(httpx.Client):
    """Keeps cookies and fills in forms, as a browser does."""

    def __init__(self, url, **options):
        super().__init__(base_url=url, trust_env=False, timeout=60, **{"verify": False, **options})

    def submit(self, action, headers=None, **fields):
        [csrf, *_] = re.findall(r'name="csrf" value="(\w+)"', self.get("/sign-in").text)
        return self.post(action, data={"csrf": csrf, **fields}, headers=headers)

    def sign_in(self, token):
        assert self.submit("/sign-in", token=token).status_code == 303
        return self

    def read(self, path):
        """The words of a page."""
        return words_of(self.get(path).raise_for_status())

    def pages(self, path):
        """The addresses of all pages of a list, by its first `next` link."""
        while path:
            yield path
            found = re.search(r'rel="next" href="([^"]+)"', self.get(path).text)
            path = found and html.unescape(found[1])

    def links(self, path, start):
        found = re.findall(r'href="([^"]+)"', self.get(path).raise_for_status().text)
        return [link for link in map(html.unescape, found) if link.startswith(start)]


@pytest.fixture(scope="module")
def start_console(make_module_app, tmp_path_factory):
    """start_console(app, *flags, **env) starts `statewatch console`, and gives its URL."""
    started = []

    def start(app, *flags, **env):
        log = tmp_path_factory.mktemp("console") / "console.log"
        arguments = ["-m", "statewatch", "console", "--listen", "127.0.0.1:0", *flags]
        process = DemoProcess(log, arguments, {"STATEWATCH_LEDGER": app.ledger_url, **env}, ())
        started.append((process, log))
        return process.wait_for("ready")["url"]

    yield start
    for process, _ in started:
        process.stop()
    for _, log in started:
        assert "Traceback" not in log.read_text(), log.read_text()
        assert "-token-" not in log.read_text()


@pytest.fixture
def visit():
    """visit(url) gives a new Visitor."""
    visitors = []

    def new(url, **options):
        visitors.append(Visitor(url, **options))
        return visitors[-1]

    yield new
    for visitor in visitors:
        visitor.close()


@pytest.fixture(scope="module")
def url(app, start_console):
    """Of a read-only console over the module's `app`."""
    return start_console(app)


@pytest.fixture
def reader(visit, url):
    return visit(url)


@pytest.fixture(scope="module")
def store(make_module_app):
    recorder = Recorder(make_module_app())
    recorder.start()
    yield recorder
    recorder.stop()


@pytest.fixture
def pending(store):
    """The address of a new request."""
    run = new_run()
    store.open_run(run)
    [asked] = store.claim_approvals(run, decide(run, "held"), [need(uuid.uuid4().hex)])
    return f"/approvals/{asked.id}"
