"""The demo's scenes. Every verdict, refusal and metric on the screen comes from the sidecar."""

import json
import os
import secrets
import shlex
import shutil
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psycopg

from statewatch.client import Client
from statewatch.demo.agent import SCRIPTS, Desk, attempt
from statewatch.demo.screen import Screen
from statewatch.demo.stack import ANY_PORT, DemoProcess, Stack, own_the_process, private_stack
from statewatch.ledger.approvals import get_approval

FILES = Path(__file__).parent
REHEARSALS = 4  # of each task, to fill the console's reliability page


def run_demo(story: type["Demo"], keep: bool) -> None:
    own_the_process()
    screen = Screen()
    screen.say("statewatch demo", "bold")
    screen.say("A support desk on a private PostgreSQL, with an ordinary MCP tool server.")
    screen.say("The agent is scripted: no model is called, and its slips are planned.\n")
    screen.say(f"   {story.data_path}", "dim")
    with private_stack(story.capture) as stack:
        demo = story(stack, screen)
        demo.observe()
        demo.conclude()
        screen.part("What Prometheus scrapes from /metrics")
        screen.metrics(demo.sidecar.scrape())
        if keep:
            demo.keep()
        else:
            screen.say(f"\nNext: `{story.command} --keep` leaves this running, with the console.")


class Demo:
    capture = "gate"
    command = "statewatch demo"
    data_path = "agent > statewatch > tool server > statewatch > PostgreSQL"

    def __init__(self, stack: Stack, screen: Screen) -> None:
        self._stack, self._screen = stack, screen
        self._policies = stack.folder / "policies"
        shutil.copytree(FILES / "policies", self._policies, copy_function=shutil.copyfile)
        self._policies.chmod(0o700)  # the package's own folder may be read-only
        self._adapt_policies()
        self._database = stack.create_database(
            "desk", (FILES / "desk.sql").read_text(), self.capture
        )
        # Each needs the other's address, so the tool server's socket is opened first.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            tools = {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"}
            self.sidecar = stack.serve(
                self._database,
                agent="desk",
                policies=[self._policies],
                workflows=["chat"],
                mcp={"desk": tools},
            )
            stack.spawn(
                "tool-server",
                *("-P", str(FILES / "tool_server.py"), str(listener.fileno())),
                env={"DATABASE_URL": self.sidecar.gate_url or self._database.owner_url},
                keep_open=[listener.fileno()],
            )
        self._client = Client(self.sidecar.url)

    def _adapt_policies(self) -> None:
        """For a variant of the story."""

    def observe(self) -> None:
        self._screen.part("Observe mode: every call succeeds. Is the database right?")
        self._screen.scene("1. A parcel is stuck. The agent puts the ticket on hold.")
        self._play("late-lamp", "delayed_delivery", None, ticket_id=11)
        self._screen.scene("2. Another parcel is stuck. The agent closes the ticket.")
        self._play("late-kettle", "delayed_delivery", "closes", ticket_id=12)
        self._screen.scene("3. A customer cancels. The agent forgets the refund.")
        self._play("cancel-headphones", "cancellation", "forgets", order_id=103)
        self._screen.scene("4. Sam Reed moves house. The agent also moves another Sam Reed.")
        self._play(
            "move-sam", "address_change", "goes by name", customer_id=2, address="9 Mill Lane"
        )
        self._screen.scene("5. A chat. The agent looks the order up, and says that it is done.")
        self._chat()

    def conclude(self) -> None:
        self._screen.part("Enforce mode: the same policies, now with `mode: enforce`")
        for path in self._policies.glob("*.yaml"):
            edited = self._stack.folder / path.name
            edited.write_text(path.read_text().replace("mode: observe", "mode: enforce"))
            edited.replace(path)
        self.sidecar.process.wait_for(
            "policies loaded", lambda entry: "observe" not in entry["policies"].values()
        )
        self._screen.scene("6. The slip of scene 2 again. Its commit is blocked, and it retries.")
        self._play("late-rucksack", "delayed_delivery", "closes", ticket_id=13)

    def keep(self) -> None:
        token = secrets.token_urlsafe(18)
        console = self._start_console(STATEWATCH_CONSOLE_APPROVERS=f"demo={token}")
        self._rehearse()
        self._screen.part("Approvals: a refund over 500 needs a person's yes")
        self._screen.scene("7. A customer cancels an order worth 840.")
        params = {"order_id": 105}
        opening = self._client.run("cancellation", params=params, task="cancel-espresso")
        with opening as run:
            SCRIPTS["cancellation"](
                Desk(self.sidecar.url, run.headers, self._screen.call), None, **params
            )
            [approval] = run.finish("handoff")["decisions"][-1]["approvals"]
        agent = shlex.join([sys.executable, "-m", "statewatch.demo.agent"])
        trial = f"trial {shlex.quote(str(FILES / 'tasks.jsonl'))} -k 20 -- {agent}"
        self._show_ways_in(console, {"approver token": token, "SQL gate": self.sidecar.gate_url})
        self._screen.say("\nApprove the refund in the console, or try these in another terminal:")
        self._show_commands("runs list", f"approvals approve {approval}", "audit verify", trial)
        try:
            if self._wait_for_answer(approval) == "approved":
                self._screen.scene("8. The refund is approved. The agent tries again.")
                self._play("cancel-espresso", "cancellation", None, **params)
            while True:
                self._idle()
        except KeyboardInterrupt:
            self._screen.say("\nStopping, and removing the database.")

    def _start_console(self, **env: str) -> DemoProcess:
        return self._stack.spawn(
            "console",
            *("-m", "statewatch", "console", "--anonymous", "--listen", ANY_PORT),
            env={"STATEWATCH_LEDGER": self._database.ledger_url, **env},
        )

    def _play(self, task: str, workflow: str, slip: str | None, **params: Any) -> None:
        with self._client.run(workflow, params=params, task=task, model="scripted") as run:
            desk = Desk(self.sidecar.url, run.headers, self._screen.call)
            run.finish(SCRIPTS[workflow](desk, slip, **params))
        self._screen.verdict(run.result)

    def _chat(self) -> None:
        """The run opens before anyone knows what it is for."""
        screen, order_id, reply = self._screen, 107, "All done!"
        with self._client.run("chat", metadata={"conversation": "c-41"}, model="scripted") as run:
            screen.remark("customer", f"Please cancel order {order_id}.")
            run.set_intents([{"workflow": "cancellation", "params": {"order_id": order_id}}])
            screen.remark("intent", f"cancellation(order_id={order_id}), says the app's router")
            Desk(self.sidecar.url, run.headers, screen.call).call("get_order", order_id=order_id)
            screen.remark("agent", reply)
            run.finish(reply=reply)
        screen.verdict(run.result)

    def _rehearse(self) -> None:
        for entry in map(json.loads, (FILES / "tasks.jsonl").read_text().splitlines()):
            workflow, params, task = entry["workflow"], entry["params"], entry["task"]
            for number in range(1, REHEARSALS + 1):
                with self._client.run(**entry, model="scripted", rehearse=True) as run:
                    desk = Desk(self.sidecar.url, run.headers)
                    run.finish(attempt(desk, workflow, params, task, number))

    def _show_ways_in(self, console: DemoProcess, more: Mapping[str, str | None]) -> None:
        screen, url = self._screen, self.sidecar.url
        screen.part("Still serving. Ctrl-C stops it and removes everything")
        for name, where in {
            "console": console.wait_for("ready")["url"],
            **more,
            "run API": f"{url}/openapi.json",
            "MCP": f"{url}/mcp/desk",
            "metrics": self.sidecar.metrics_url,
            "policies": f"{self._policies} (edits take effect at once)",
        }.items():
            screen.verbatim(f"  {name:<15} {where}")

    def _show_commands(self, *commands: str) -> None:
        screen, url = self._screen, self.sidecar.url
        script = Path(sys.executable).with_name("statewatch")
        on_path = shutil.which("statewatch") == str(script) and "VIRTUAL_ENV" not in os.environ
        command = "statewatch" if on_path or not script.exists() else shlex.quote(str(script))
        screen.verbatim(f"  export STATEWATCH_LEDGER={self._database.ledger_url}")
        screen.verbatim(f"  export STATEWATCH_URL={url}")
        for arguments in commands:
            screen.verbatim(f"  {command} {arguments}")

    def _wait_for_answer(self, approval: str) -> str:
        with psycopg.connect(self._database.ledger_url, autocommit=True) as ledger:
            while (state := get_approval(ledger, approval).state) == "pending":
                self._idle()
        return state

    def _idle(self) -> None:
        for process in self._stack.processes:
            process.check()
        time.sleep(0.5)
