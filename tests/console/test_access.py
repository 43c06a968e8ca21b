import socket
import time

import httpx
import pytest

from statewatch.config.settings import Address
from statewatch.console.access import SESSION_COOKIE, Access, AccessOptions, Person
from statewatch.core.errors import BadInput
from statewatch.ledger import approvals, reading
from tests.support.sidecar import statewatch

ANN, VIC = "ann-token-0123456789", "vic-token-0123456789"
LOOPBACK = Address("127.0.0.1", 0)
PROXY = "127.0.0.2"
PAGES = ["/", "/runs", "/runs/r", "/blocked", "/decisions/d", "/approvals", "/approvals/a"]
YES = {"answer": "approve", "reason": "The customer showed a receipt."}


@pytest.fixture(scope="module")
def url(store, start_console):
    return start_console(
        store.app,
        *("--approver", f"ann={ANN}", "--trusted-proxy", PROXY, "--proxy-approver", "*@ops.test"),
        STATEWATCH_CONSOLE_VIEWERS=f"vic={VIC},val=val-token-0123456789",
    )


@pytest.fixture
def recorded(store, pending):
    def read():
        with reading.connect(store.app.ledger_url) as connection:
            request = approvals.get_approval(connection, pending.rpartition("/")[2])
        return request.state, request.decided_by, request.reason

    return read


def through_proxy(visit, url, *names):
    transport = httpx.HTTPTransport(local_address=PROXY, verify=False)
    return visit(url, transport=transport, headers=[("X-Forwarded-User", n) for n in names])


def test_every_page_asks_a_stranger_to_sign_in(visit, url):
    stranger = visit(url)
    for page in [*PAGES, "/reliability", "/chain"]:
        assert stranger.get(page).headers["location"].startswith("/sign-in?next=")
    assert stranger.get("/healthz").status_code == 200
    assert stranger.submit("/sign-in", token=ANN[:-1] + "é").status_code == 403
    assert stranger.get("/").status_code == 303


def test_signing_in_and_out(visit, url):
    vic = visit(url)
    answer = vic.submit("/sign-in", token=VIC, next="/runs?silent=1")
    assert answer.headers["location"] == "/runs?silent=1"
    assert "HttpOnly" in answer.headers["set-cookie"]
    assert VIC not in answer.headers["set-cookie"]
    assert vic.get("/").status_code == 200
    vic.submit("/sign-out")
    assert vic.get("/").status_code == 303
    assert vic.get("/", headers={"Authorization": f"Bearer {VIC}"}).status_code == 200


@pytest.mark.parametrize("target", ["//other.test", "/\\other.test", "https://other.test", "/\tx"])
def test_signing_in_leads_to_no_other_site(visit, url, target):
    assert visit(url).submit("/sign-in", token=VIC, next=target).headers["location"] == "/"


def test_cookies_need_https_off_loopback(visit, url):
    assert "Secure" not in visit(url).get("/sign-in").headers["set-cookie"]
    outside = visit(url).get("/sign-in", headers={"Host": "console.test"})
    assert "Secure" in outside.headers["set-cookie"]


def test_a_session_holds_on_another_replica_until_it_expires_or_the_token_changes(visit, url):
    def status(token, seconds):
        replica = Access(AccessOptions(approvers=[f"ann={token}"]), LOOPBACK)
        cookie = replica.session(Person("ann", True), int(time.time()) + seconds)
        return visit(url, cookies={SESSION_COOKIE: cookie}).get("/chain").status_code

    assert (status(ANN, 60), status(ANN, -1), status(ANN + "x", 60)) == (200, 303, 303)


@pytest.mark.parametrize(("answer", "state"), [("approve", "approved"), ("deny", "denied")])
def test_an_approver_answers_once_with_name_and_reason(
    visit, url, pending, recorded, answer, state
):
    ann = visit(url).sign_in(ANN)
    assert ann.submit(pending, answer=answer, reason=" ").status_code == 400
    assert ann.submit(pending, answer=answer, reason="Seen.", by="vic").status_code == 303
    assert ann.submit(pending, **YES).status_code == 409
    assert recorded() == (state, "ann", "Seen.")
    assert f"{state} support/large-refund A refund of 600. ann Seen." in ann.read("/approvals")


def test_a_viewer_or_a_stranger_cannot_answer(visit, url, pending, recorded):
    vic = visit(url).sign_in(VIC)
    assert "Only an approver can answer" in vic.read(pending)
    assert vic.submit(pending, **YES).status_code == 403
    assert visit(url).submit(pending, **YES).status_code == 403
    assert recorded()[0] == "pending"


def test_a_forged_form_does_nothing(visit, url, pending, recorded):
    ann = visit(url).sign_in(ANN)
    answers = [
        ann.post(pending, data=YES),
        ann.post(pending, data={**YES, "csrf": "0" * 32}),
        ann.submit(pending, {"Origin": "http://127.0.0.1:1"}, **YES),
        ann.submit(pending, {"Origin": "null"}, **YES),
        ann.submit(pending, {"Sec-Fetch-Site": "same-site"}, **YES),
        visit(url).post("/sign-in", data={"token": ANN}),
    ]
    assert [answer.status_code for answer in answers] == [403] * len(answers)
    assert ann.submit(pending, answer="approve", reason="x" * 40_000).status_code == 413
    ann.get(pending, params=YES)
    assert recorded()[0] == "pending"
    assert ann.submit(pending, {"Origin": url}, **YES).status_code == 303


def test_only_the_trusted_proxy_is_believed(visit, url, pending, recorded):
    claims = {"X-Forwarded-User": "bo@ops.test", "X-Forwarded-For": PROXY}
    assert visit(url, headers=claims).get("/").status_code == 303
    assert through_proxy(visit, url).get("/").status_code == 303
    assert through_proxy(visit, url, "bo@ops.test", "cy@sales.test").get("/").status_code == 303
    viewer = through_proxy(visit, url, "cy@sales.test")
    assert viewer.get("/").status_code == 200
    assert viewer.submit(pending, **YES).status_code == 403
    assert through_proxy(visit, url, "Bo@ops.test").submit(pending, **YES).status_code == 303
    assert recorded()[:2] == ("approved", "Bo@ops.test")


def test_anonymous_readers_are_local_and_cannot_answer(store, start_console, visit, pending):
    anyone = visit(start_console(store.app, "--anonymous", "--approver", f"ann={ANN}"))
    assert "A refund of 600." in anyone.read(pending)
    assert anyone.get(pending, headers={"Host": "rebound.test"}).status_code == 303
    assert anyone.submit(pending, **YES).status_code == 403
    assert anyone.sign_in(ANN).submit(pending, **YES).status_code == 303


@pytest.mark.parametrize(
    ("options", "host", "message"),
    [
        ({}, "0.0.0.0", "everyone must sign in"),
        ({"anonymous": True, "viewers": [f"vic={VIC}"]}, "::", "everyone must sign in"),
        ({"viewers": ["vic=short"]}, "127.0.0.1", "at least 16"),
        ({"approvers": [ANN]}, "127.0.0.1", "NAME=TOKEN"),
        ({"approvers": [f"ann={ANN}"], "viewers": [f"vic={ANN}"]}, "127.0.0.1", "their own"),
        ({"trusted_proxies": ["0.0.0.0/0"]}, "127.0.0.1", "anyone claim any name"),
        ({"trusted_proxies": ["proxy.test"]}, "127.0.0.1", "no address or network"),
        ({"proxy_approvers": ["*"]}, "127.0.0.1", "needs --trusted-proxy"),
    ],
)
def test_unsafe_settings_are_refused(options, host, message):
    with pytest.raises(BadInput, match=message) as raised:
        Access(AccessOptions(**options), Address(host, 0))
    assert "-token-" not in str(raised.value)


def test_a_port_in_use_is_one_message(store):
    with socket.create_server(LOOPBACK) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        result = statewatch("console", "--ledger", store.app.ledger_url, "--listen", listen)
    assert result.returncode == 2
    assert result.stderr.startswith(
        f"statewatch: Cannot listen on {listen}: Address already in use"
    )
