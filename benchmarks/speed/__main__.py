import argparse
import sys

from benchmarks.speed import measures
from benchmarks.speed.agents import Crowd, agents
from benchmarks.speed.rig import private_rig
from benchmarks.speed.wal import wal
from statewatch.core.errors import StatewatchError
from statewatch.demo.stack import own_the_process


def main() -> None:
    known = {measure.__name__: measure for measure in [*measures.ALL, wal]}
    known["agents"] = lambda rig, effort: agents(
        rig, Crowd(options.agents, options.workers, seconds=10 * effort.seconds)
    )
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed", description="What the gate costs."
    )
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(known)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--seconds", type=int, default=3, help="of each pgbench run; ten times that for agents"
    )
    parser.add_argument("--samples", type=int, default=500, help="of each latency, in each round")
    parser.add_argument("--runs", type=int, default=100_000, help="before memory is read again")
    parser.add_argument("--agents", type=int, default=200, help="at once, in the part agents")
    parser.add_argument("--workers", type=int, default=16, help="of the pool that serves them")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"there is no part {unknown.pop()}")
    effort = measures.Effort(options.rounds, options.seconds, options.samples, options.runs)
    own_the_process()
    with private_rig() as rig:
        for name in options.parts or known:
            for work, figure in known[name](rig, effort):
                print(f"{work:40} {figure}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except StatewatchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
