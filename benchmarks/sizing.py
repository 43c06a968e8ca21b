"""What one sidecar asks of PostgreSQL and Prometheus: the figures behind docs/performance.md.

python -m benchmarks.sizing
"""

import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import psycopg

from statewatch import Client
from statewatch.demo.stack import own_the_process, private_stack

RUNS, AT_ONCE, IDLE_SECONDS = 2000, 4, 30
STATISTICS_DELAY = 11  # an idle backend reports its counts within 10 s
DEMO = files("statewatch.demo")
CONNECTIONS = """
    select count(*) from pg_stat_activity where usename in ('desk_agent', 'statewatch_ledger')
"""
TRANSACTIONS = "select xact_commit + xact_rollback from pg_stat_database where datname = 'desk'"
LEDGER_BYTES = "select pg_total_relation_size('statewatch.entries')"


def play(client, gate_url, number):
    """The demo's delayed delivery: two calls, of which one commits one row."""
    with client.run("delayed_delivery", params={"ticket_id": number}) as run:
        with run.call("get_ticket", {"ticket_id": number}):
            pass
        with (
            run.call("update_ticket", {"ticket_id": number, "status": "hold"}),
            psycopg.connect(gate_url) as connection,
        ):
            connection.execute("update tickets set status = 'hold' where id = %s", [number])


def main():
    own_the_process()
    with private_stack() as stack:
        tickets = f"""insert into tickets (id, order_id, subject, status)
            select 100 + n, 101, 'Where is my lamp?', 'open' from generate_series(1, {RUNS}) n"""
        database = stack.create_database("desk", (DEMO / "desk.sql").read_text() + tickets)
        sidecar = stack.serve(database, policies=[DEMO / "policies"])
        with psycopg.connect(database.superuser_url, autocommit=True) as admin:

            def ask(query):
                return admin.execute(query).fetchone()[0]

            time.sleep(STATISTICS_DELAY)
            transactions = ask(TRANSACTIONS)
            time.sleep(IDLE_SECONDS)
            rate = (ask(TRANSACTIONS) - transactions) / IDLE_SECONDS
            print(f"idle: {ask(CONNECTIONS)} connections, {rate:.1f} transactions a second")

            before, client = ask(LEDGER_BYTES), Client(sidecar.url)
            with ThreadPoolExecutor(AT_ONCE) as pool:
                list(pool.map(lambda n: play(client, sidecar.gate_url, 101 + n), range(RUNS)))
            while ask("select count(*) from statewatch.inbox"):
                time.sleep(0.5)
            time.sleep(1)
            print(f"after {RUNS} runs, {AT_ONCE} at once: {ask(CONNECTIONS)} connections")
            entries = ask("select count(*) from statewatch.entries where run is not null")
            size = (ask(LEDGER_BYTES) - before) / RUNS
            print(f"ledger: {entries / RUNS:.1f} entries and {size:.0f} bytes a run, with indexes")

        series = [line for line in sidecar.scrape().splitlines() if not line.startswith("#")]
        workflow = sum('workflow="cancellation"' in line for line in series)
        rule = sum('rule="ticket-waits"' in line for line in series)
        print(f"series: {len(series)}, of which {workflow} for each workflow and {rule} each rule")


if __name__ == "__main__":
    main()
