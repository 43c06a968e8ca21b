"""The demo with `--capture wal`. The tool server owns its tables, and people write to them too."""

import psycopg
from ruamel.yaml import YAML

from statewatch.demo.agent import SCRIPTS, Desk
from statewatch.demo.story import Demo

# An `expect` rule's selector is scope already. This one also claims the wrong customer's move.
_SCOPES = {"address-change": [{"table": "customers", "where": "new.address = :address"}]}


class WalDemo(Demo):
    capture = "wal"
    command = "statewatch demo --capture wal"
    data_path = "agent > statewatch > tool server > PostgreSQL, whose WAL statewatch reads"

    def _adapt_policies(self) -> None:
        yaml = YAML()
        yaml.preserve_quotes = True
        for path in self._policies.glob("*.yaml"):
            policy = yaml.load(path)
            policy.pop("approve", None)  # a commit that has happened cannot wait for anybody
            if scope := _SCOPES.get(policy["name"]):
                policy["scope"] = scope
            yaml.dump(policy, path)

    def conclude(self) -> None:
        screen, ticket_id = self._screen, 13
        screen.part("People write to the same tables. A run gets just what is in its scope")
        screen.scene("6. While the agent works on one ticket, a person closes another.")
        params = {"ticket_id": ticket_id}
        opening = self._client.run("delayed_delivery", params=params, model="scripted")
        with opening as run, psycopg.connect(self._database.owner_url, autocommit=True) as person:
            statement = "update tickets set status = 'solved' where id = 14"
            person.execute(statement)
            screen.remark("person", statement)
            desk = Desk(self.sidecar.url, run.headers, screen.call)
            run.finish(SCRIPTS["delayed_delivery"](desk, None, ticket_id))
        screen.verdict(run.result)

    def keep(self) -> None:
        self._show_ways_in(self._start_console(), {"database": self._database.owner_url})
        self._screen.say("\nTry these in another terminal:")
        try:
            self._show_commands("runs list", "audit verify")
            while True:
                self._idle()
        except KeyboardInterrupt:
            self._screen.say("\nStopping, and removing the database.")
