"""An agent for the trial tests. Its task's `does` lists what it does on each attempt, in turn."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

psql, gate, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
task = json.loads(os.environ["STATEWATCH_TASK_JSON"])
number = int(os.environ["STATEWATCH_ATTEMPT"])
action = task["does"][(number - 1) % len(task["does"])]
given = {name: text for name, text in os.environ.items() if name.startswith("STATEWATCH_")}
(folder / "variables.json").write_text(json.dumps(given))
print(f"about to {action}", flush=True)

if action in ("add 1", "add 2", "hang", "forget the run"):
    if action != "forget the run":
        os.environ["PGOPTIONS"] = f"-c statewatch.run={given['STATEWATCH_RUN']}"
    update = f"update counters set n = n + {2 if action == 'add 2' else 1}"
    subprocess.run([psql, "-X", "-c", update, gate], check=True)
if action == "mail":
    from statewatch import Client

    with Client().join(given["STATEWATCH_RUN"]) as run:
        with run.call("send_mail", uses_database=False):
            (folder / "mail").touch()
        run.finish(cost_usd=0.25)
if action in ("give up", "finish and crash"):
    from statewatch import Client

    with Client().join(given["STATEWATCH_RUN"]) as run:
        run.finish("truncated" if action == "give up" else "completed")
if action == "hang":
    child = subprocess.Popen(["sleep", "120"])
    (folder / "child").write_text(str(child.pid))
    time.sleep(120)
if action in ("crash", "finish and crash"):
    sys.exit("no API key")
