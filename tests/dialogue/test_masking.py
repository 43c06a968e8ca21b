"""`redact.dialogue: masked`: a dialogue that can be read, without the redacted values."""

import json
import re
from decimal import Decimal

import pytest

from statewatch.core.model import Call, IntentList, Run, Utterance
from statewatch.core.redaction import Redaction
from statewatch.dialogue.masking import CannotMask, masked, stored_reply
from tests.dialogue.support import (
    POLICY,
    SCHEMA,
    assistant,
    export,
    open_in_trace,
    recorded,
    span,
    user,
)
from tests.review.model import Model
from tests.support.sidecar import eventually, statewatch

REDACTION = Redaction(b"k", ["customers.email"], ["pay.card"], ["secret"])
REDACT = {"key": "k" * 32, "columns": ["customers.email"]}


def starred(text):
    return re.sub("redacted:[0-9a-f]{32}", "*", text)


def shown(*said, **fields):
    messages = [Utterance(seq, role, text) for seq, (role, text) in enumerate(said, 1)]
    run = Run("r", "desk", "support", messages=messages, **fields)
    return [starred(each.mask.text) for each in masked(run, REDACTION)]


@pytest.mark.parametrize(
    ("secret", "said", "expected"),
    [
        ("ada@example.org", "I am ADA@Example.org.", "I am *."),
        ("4111-1111", "It is 4111 1111, or 41111111", "It is *, or *"),
        ("Zoë\nStraße", json.dumps("Zoë\nStraße") + " ZOË STRASSE!", '"*" *!'),
        (123, "cvv123, not 51234", "cvv*, not 51234"),
        ("Al", r"Also Al, and\nAl", r"Also *, and\n*"),
        ("李明", "我是李明啊", "我是*啊"),
        (Decimal("1200.50"), "$1,200.5 or 1200.50", "$* or *"),
        ({"a": ["abcdef", "defghi", "cdef"]}, "(abcdefghi)", "(**)"),
        ([True, None, "", "-"], "True - None", "True - None"),
        ("x", "Hello " + "x " * 201, "*"),
    ],
)
def test_a_value_is_found_however_it_is_spaced_or_cased(secret, said, expected):
    assert shown(("user", said), params={"secret": secret}) == [expected]


def test_a_reply_is_masked_on_request_and_else_hashed():
    run = Run("r", "desk", "support", params={"secret": "4111"}, reply="Your card is 4111.")
    masking = Redaction(b"k", params=["secret"], masks=True)
    assert starred(stored_reply(run, masking)) == "Your card is *."
    assert starred(stored_reply(run, REDACTION)) == "*"
    run.params = masking.params(run.params)  # as the ledger has it, where the value is unknown
    assert starred(stored_reply(run, masking)) == "*"


def test_values_come_from_wherever_the_run_has_them():
    expect = [{"table": "customers", "values": {"email": "four"}}]
    call = Call("c-1", 1, "pay", {"card": "five", "note": "kept"}, result=[{"email": "six"}])
    assert shown(
        ("user", "one two three four five six seven eight kept"),
        ("assistant", '[call pay] {"card":"seven"}'),
        ("tool", '{"found": [{"email": "eight", "note": "kept"}]}'),
        params={"secret": "one"},
        metadata={"secret": "two"},
        intent_lists=[IntentList([{"workflow": "w", "params": {"secret": "three"}}])],
        request={"expect": expect},
        calls=[call],
    ) == [
        "* * * * * * * * kept",
        '[call pay] {"card":"*"}',
        '{"found": [{"email": "*", "note": "kept"}]}',
    ]


def test_what_cannot_be_masked_stays_hashed():
    said = [("user", "Hello"), ("user", "I am ada@exa")]
    assert shown(*said, params={"secret": "ada@example.org"}, dialogue_cut=True) == ["Hello", "*"]
    for secret in (REDACTION.digest("ada"), list(range(20_001))):
        with pytest.raises(CannotMask):
            shown(*said, params={"secret": secret})
    with pytest.raises(CannotMask):
        shown(("user", "a" * 100_001), params={"secret": "a"})


@pytest.fixture(scope="module")
def model():
    with Model() as started:
        yield started
        started.shutdown()


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def masking(app, serve_module, model):
    review = {"url": model.url, "model": "judge", "span_wait_seconds": "1h"}
    return serve_module(app, POLICY, redact=REDACT | {"dialogue": "masked"}, review=review)


@pytest.fixture(scope="module")
def hashing(app, serve_module, model):
    review = {"url": model.url, "model": "judge"}
    return serve_module(app, POLICY, agent="hashing", redact=REDACT, review=review)


def touch(sidecar, run):
    """Makes a customer's email known, and breaks no rule."""
    with sidecar.connect(run) as tool:
        tool.execute("delete from customers where id = (select min(id) from customers)")


def stored(app, run):
    return [starred(each.text) for each in recorded(app, run).messages]


HELD = {"expect": [{"table": "customers", "op": "delete"}], "mode": "enforce", "commit": "per_run"}


@pytest.mark.parametrize("held", [{}, HELD])
def test_a_value_that_is_said_before_it_is_known_is_masked(masking, model, app, held):
    run = masking.open(**held)
    masking.post(f"/v1/runs/{run}/messages", messages=[user(f"{run}: forget OLD@example.org")])
    assert masking.post(f"/v1/runs/{run}/review")["review"]["dialogue_hidden"]
    touch(masking, run)
    ended = masking.finish(run, messages=[assistant("Done.")])
    review = masking.post(f"/v1/runs/{run}/review")["review"]
    assert (review["verdict"], review["dialogue_hidden"]) == ("ok", False)
    assert stored(app, run) == [f"{run}: forget *", "Done."]
    assert ended["committed"]
    assert ended["changes"][0]["before"]["email"] in ended["messages"][0]["text"]
    assert model.asked(f"{run}: forget redacted:")
    seen = [ended, app.sql("select body from statewatch.entries"), model.requests, masking.log()]
    assert "example.org" not in str(seen)


def test_late_spans_are_masked_only_where_the_values_are_known(masking, hashing, app):
    run, trace = open_in_trace(masking)
    history = [user("I am old@example.org"), assistant("Hello.")]
    export(masking, span(trace, 1, history[:1], history[1:]))
    touch(masking, run)
    masking.finish(run)
    history += [user("Forget old@example.org"), assistant("Done.")]
    export(masking, span(trace, 2, history[:3], history[3:]))
    eventually(lambda: stored(app, run) == ["I am *", "Hello.", "Forget *", "Done."])
    more = [*history, user("Is old@example.org gone?")]
    export(hashing, span(trace, 3, more, [assistant("Yes.")], {"statewatch.run": run}))
    eventually(lambda: len(stored(app, run)) > 4)
    assert stored(app, run) == ["I am *", "Hello.", "Forget *", "Done.", "*", "*"]


def test_a_backtest_does_not_pass_a_rule_on_what_it_cannot_read(masking, hashing, app):
    def play(sidecar, text):
        run = sidecar.open()
        touch(sidecar, run)
        assert sidecar.finish(run, messages=[assistant(text)])["verdict"] == "fail"
        eventually(lambda: recorded(app, run).ending)
        return run

    runs = [
        play(masking, "You get $5."),
        play(masking, "old@example.org gets $5."),
        play(hashing, "You get $5."),
    ]
    ledger = ("--ledger", app.ledger_url)
    done = statewatch("policy", "backtest", masking.policy_folder, *ledger, "--json")
    verdicts = {each["id"]: each["verdict"] for each in json.loads(done.stdout)["runs"]}
    assert [verdicts[run] for run in runs] == ["fail", "error", "error"]


def test_the_log_and_doctor_warn_of_a_review_that_cannot_read(masking, hashing):
    for sidecar, warned in ((masking, False), (hashing, True)):
        done = statewatch("doctor", "--config", sidecar.config_file, check=True)
        told = ["redact.dialogue: masked" in text for text in (done.stdout, sidecar.log())]
        assert told == [warned, warned]
