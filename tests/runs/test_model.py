"""Runs of every kind, an outside writer, timeouts and cancellations act on the same accounts.

A seed picks the steps. The model is what each writer was told: a transfer's two legs are separate
transactions, and a leg counts if it was confirmed and its run did not roll back.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

import psycopg
import pytest

from tests.runs.bank import finish_call, start_call
from tests.support.release import SEED, examples

ACCOUNTS, START, CAP = range(1, 5), 100, 160
SCHEMA = f"""
create table accounts (id int primary key, balance int not null);
create table legs (id serial primary key, run text, account int, amount int);
insert into accounts select n, {START} from generate_series(1, {len(ACCOUNTS)}) n;
"""
RULES = f"""
require:
  - {{name: cap, table: accounts, check: new.balance <= {CAP} or new.balance < old.balance}}
  - {{name: own, table: legs, check: "new.run = :me"}}
  - name: even
    at: end
    check: (select coalesce(sum(amount), 0) from legs where run = :me) = 0
params: {{me: text}}
"""
POLICIES = "---".join(
    f"\nname: {name}\nworkflows: [{name}]\n{settings}{RULES}"
    for name, settings in [
        ("observed", ""),
        ("enforced", "mode: enforce"),
        ("held", "mode: enforce\ncommit: per_run"),
    ]
)
LEG = """
with moved as (update accounts set balance = balance + %(amount)s where id = %(account)s)
insert into legs (run, account, amount) values (%(run)s, %(account)s, %(amount)s) returning id
"""
LIMITS = {"grace_seconds": 0.01, "held_wait_seconds": 0.3}


@dataclass(eq=False)
class Agent:
    id: str
    kind: str  # a workflow, or `rehearsed`
    confirmed: dict = field(default_factory=dict)  # by the id of a leg: its account and amount
    late: set = field(default_factory=set)  # the legs that came after the run had ended
    judged: dict | None = None

    @property
    def is_held(self):
        return self.kind in ("held", "rehearsed")


class World:
    def __init__(self, sidecar, seed):
        self.sidecar, self.seed, self.random = sidecar, seed, random.Random(seed)
        self.agents, self.stragglers = [], []
        self.outside = Counter()
        self.pool = [sidecar.connect(options="-c lock_timeout=30") for _ in range(2)]
        self.outsider = psycopg.connect(
            sidecar.app.owner_url, autocommit=True, options="-c lock_timeout=30"
        )

    def play(self, steps):
        moves = [self.open, self.transfer, self.time_out, self.finish, self.arrive, self.interfere]
        for move in self.random.choices(moves, weights=[4, 8, 1, 3, 3, 3], k=steps):
            move()
        while self.stragglers:
            self.arrive()
        while self.open_agents():
            self.finish()
        for connection in (*self.pool, self.outsider):
            connection.close()

    def open_agents(self):
        return [agent for agent in self.agents if not agent.judged]

    def open(self):
        kind = self.random.choice(["observed", "enforced", "held", "rehearsed"])
        name, rehearse = f"s{self.seed}-{len(self.agents)}", kind == "rehearsed"
        workflow = "observed" if rehearse else kind
        self.sidecar.open(workflow, id=name, params={"me": name}, rehearse=rehearse)
        self.agents.append(Agent(name, kind))

    def transfer(self):
        if begun := self._debit():
            agent, call, amount = begun
            self._leg(agent, amount)
            finish_call(self.sidecar, agent.id, call)

    def time_out(self):
        """The agent gives up on a call between its two legs, and ends its run."""
        if begun := self._debit():
            self._finish(begun[0])
            self.stragglers.append(begun)

    def arrive(self):
        """A call that was given up on goes on, in nobody's turn or in another run's."""
        if not self.stragglers:
            return
        agent, call, amount = self.stragglers.pop(self.random.randrange(len(self.stragglers)))
        other = self.random.choice([None, *self.open_agents()])
        others_call = other and start_call(self.sidecar, other.id)
        self._leg(agent, amount)
        if other:
            finish_call(self.sidecar, other.id, others_call)
        finish_call(self.sidecar, agent.id, call)

    def finish(self):
        if agents := self.open_agents():
            self._finish(self.random.choice(agents))

    def interfere(self):
        account, amount = self.random.choice(ACCOUNTS), self.random.randint(-20, 20)
        try:
            self.outsider.execute(
                "update accounts set balance = balance + %s where id = %s", [amount, account]
            )
            self.outside[account] += amount
        except psycopg.errors.LockNotAvailable:
            assert any(agent.is_held for agent in self.open_agents())

    def _debit(self):
        if not (agents := self.open_agents()):
            return None
        agent, amount = self.random.choice(agents), self.random.randint(1, 70)
        call = start_call(self.sidecar, agent.id)
        if self._leg(agent, -amount):
            return agent, call, amount
        finish_call(self.sidecar, agent.id, call)
        return None

    def _leg(self, agent, amount):
        account = self.random.choice(ACCOUNTS)
        values = {"run": agent.id, "account": account, "amount": amount}
        try:
            [(leg,)] = self.random.choice(self.pool).execute(LEG, values)
        except (psycopg.errors.CheckViolation, psycopg.errors.LockNotAvailable):
            return False
        agent.confirmed[leg] = account, amount
        if agent.judged:
            agent.late.add(leg)
        return True

    def _finish(self, agent):
        ending = self.random.choice(["completed"] * 4 + ["truncated"])
        agent.judged = self.sidecar.finish(agent.id, ending)


def own_steps(judged):
    """By account, the net change that the run is said to have made."""
    changes = [change for change in judged["changes"] if change["table"] == "accounts"]
    return {c["key"]["id"]: c["after"]["balance"] - c["before"]["balance"] for c in changes}


def totals(legs):
    summed = Counter()
    for account, amount in legs:
        summed[account] += amount
    return {account: amount for account, amount in summed.items() if amount}


@pytest.fixture(scope="module")
def bank(make_module_app, serve_module):
    return serve_module(make_module_app(SCHEMA), POLICIES, limits=LIMITS)


@pytest.mark.parametrize("seed", range(SEED, SEED + examples(3)))
def test_the_balances_add_up(bank, seed):
    bank.app.sql(f"delete from legs; update accounts set balance = {START}")
    world = World(bank, seed)
    world.play(steps=120)
    saved = {leg: rest for leg, *rest in bank.app.sql("select id, run, account, amount from legs")}

    due = {}
    for agent in world.agents:
        judged = agent.judged
        in_time = {leg: agent.confirmed[leg] for leg in agent.confirmed.keys() - agent.late}
        is_even = sum(amount for _, amount in in_time.values()) == 0
        stands = not agent.is_held or judged["committed"]
        if stands:
            due |= {leg: [agent.id, *what] for leg, what in agent.confirmed.items()}
        if agent.is_held:  # whole or nothing
            assert not agent.late
            assert not stands or (agent.kind == "held" and is_even)
        assert is_even or judged["verdict"] != "pass", agent
        legs = [change["after"] for change in judged["changes"] if change["table"] == "legs"]
        assert {leg["run"] for leg in legs} <= {agent.id}
        if judged["verdict"] != "error":
            assert {leg["id"] for leg in legs} == in_time.keys()
            assert own_steps(judged) == totals(in_time.values())
        if judged["verdict"] == "fail":
            assert not is_even or {finding["rule"] for finding in judged["findings"]} == {"cap"}

    assert saved == due
    moved = totals((account, amount) for _, account, amount in saved.values())
    assert dict(bank.app.sql("table accounts")) == {
        account: START + world.outside[account] + moved.get(account, 0) for account in ACCOUNTS
    }
    assert saved and len({agent.judged["verdict"] for agent in world.agents}) > 1
