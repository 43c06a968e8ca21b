"""Time each console page on a large ledger. Exits 1 if a page's median is over 300 ms.

python -m benchmarks.console [--entries 1000000]
"""

import argparse
import html
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator

import httpx

from benchmarks.ledger import fill
from statewatch.demo.stack import ANY_PORT, own_the_process, private_stack
from statewatch.ledger import reading

TARGET_MS = 300
ROUNDS = 7
QUEUE_PAGES = ("/", "/runs?unresolved=1")
PAGES = (
    *QUEUE_PAGES,
    *(
        "/overview",
        "/overview?window=30d",
        "/runs",
        "/runs?silent=1",
        "/runs?rule=rule-3",
        "/runs?task=task-7",
    ),
    *("/runs?workflow=refund&verdict=fail", "/runs?until=29d", "/runs?agent=nobody"),
    *("/runs?verdict=unchecked", "/runs?rule=no-such-rule", "/runs?workflow=no-such-workflow"),
    *("/blocked", "/blocked?rule=stuck-orders-stay-open", "/blocked?decision=error"),
    *("/approvals", "/reliability", "/reliability?by=both", "/reliability?model=no-such-model"),
    "/chain",
)
# A list, and how the address of one of its items begins.
ITEMS = (("/runs?silent=1", "/runs/"), ("/blocked", "/decisions/"), ("/approvals", "/approvals/"))
# All but the oldest hundred, which are then the hardest to find. A seventh were false alarms.
RESOLVE = """
    select statewatch.extend_chain(array_agg(statewatch.entry('resolution', jsonb_build_object(
        'run', run, 'agent', agent, 'resolution', outcome, 'raised_by', raised_by,
        'mistaken', case when outcome = 'fixed' then '{}' else raised_by end
    ), json_build_object('resolution', json_build_object(
        'outcome', outcome, 'by', 'benchmark', 'reason', 'Seen to.', 'at', now()
    ))::text)))
    from (
        select *, case when seq % 7 = 0 then 'false-alarm' else 'fixed' end as outcome
        from statewatch.alarms order by seq offset 100
    ) as chosen
    having count(*) > 0
"""


def addresses(http: httpx.Client) -> Iterator[str]:
    yield from PAGES
    for page, start in ITEMS:
        yield html.unescape(re.findall(f'href="({start}[^"]+)"', http.get(page).text)[0])


def measure(url: str, pages: Callable[[httpx.Client], Iterable[str]]) -> bool:
    quick = True
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        print(f"{'page':<44} {'median':>9} {'slowest':>9}")
        for address in pages(http):
            times = []
            for _ in range(ROUNDS):
                start = time.perf_counter()
                http.get(address).raise_for_status()
                times.append((time.perf_counter() - start) * 1000)
            median = statistics.median(times)
            quick &= median < TARGET_MS
            print(f"{address[:44]:<44} {median:>6.0f} ms {max(times):>6.0f} ms", flush=True)
    return quick


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000)
    entries = parser.parse_args().entries
    own_the_process()
    with private_stack() as stack:
        database = stack.create_database("desk", "select")
        fill(database.owner_url, entries)
        console = stack.spawn(
            *("console", "-m", "statewatch", "console", "--listen", ANY_PORT),
            env={"STATEWATCH_LEDGER": database.ledger_url},
        )
        url = console.wait_for("ready")["url"]
        quick = measure(url, addresses)
        with reading.connect(database.owner_url) as connection:
            connection.execute(RESOLVE)
            connection.execute("vacuum analyze statewatch.alarms")
        print("With nearly every failure resolved:")
        if not (measure(url, lambda _: [*QUEUE_PAGES, "/runs?silent=1"]) and quick):
            raise SystemExit(f"A page took more than {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
