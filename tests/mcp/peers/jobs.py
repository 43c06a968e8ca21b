"""A stdio server with no SDK, whose one tool works in a thread that nothing can stop.

It answers with a task, in either form, if the request allows one. Its database is its argument.
"""

import contextlib
import json
import os
import sys
import threading
import time
import uuid
from pathlib import Path

import psycopg

RESERVED = "io.modelcontextprotocol/"
states, results, ended, lock = {}, {}, {}, threading.Lock()
running = set()  # ids of the requests that are no task
value = {"id": 1, "text": "first"}  # state that is in no database


def send(**message):
    with lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def work(sql=None, after=None, fails=False, dies=False, text=None):
    """`after` is a file to wait for."""
    if after:
        Path(f"{after}.begun").touch()
    while after and not Path(after).exists():
        time.sleep(0.01)
    if dies:
        os._exit(7)
    if text:
        value["text"] = text
    if sql:
        with contextlib.suppress(psycopg.Error), psycopg.connect(sys.argv[1]) as connection:
            connection.execute(sql)
    return {"content": [{"type": "text", "text": "broke" if fails else "done"}], "isError": fails}


def work_as_task(id, arguments, extension):
    results[id] = result = work(**arguments)
    if states[id]["status"] == "working":
        if not result["isError"]:
            states[id] |= {"status": "completed", **({"result": result} if extension else {})}
        else:
            error = {"error": {"code": -32602, "message": "broke"}} if extension else {}
            states[id] |= {"status": "failed", **error}
        send(method="notifications/tasks" + ("" if extension else "/status"), params=states[id])
    ended[id].set()


def work_plainly(id, arguments):
    running.add(id)
    result = work(**arguments)
    if id in running:
        send(id=id, result=result)


def send_result(id, task):
    ended[task].wait()
    send(id=id, result=results[task])


def call(id, params):
    arguments = params.get("arguments", {})
    extension = RESERVED + "protocolVersion" in params.get("_meta", {})
    if params["name"] == "get_value":
        send(id=id, result={"content": [], "structuredContent": value})
    elif extension or "task" in params:
        task = uuid.uuid4().hex
        times = dict.fromkeys(("createdAt", "lastUpdatedAt"), "2026-01-01T00:00:00Z")
        states[task] = state = {"taskId": task, "status": "working", **times}
        state["ttlMs" if extension else "ttl"] = None
        ended[task] = threading.Event()
        send(id=id, result={**state, "resultType": "task"} if extension else {"task": state})
        threading.Thread(target=work_as_task, args=(task, arguments, extension)).start()
    else:
        threading.Thread(target=work_plainly, args=(id, arguments)).start()


for line in sys.stdin:
    message = json.loads(line)
    id, method, params = message.get("id"), message.get("method"), message.get("params", {})
    task = params.get("taskId")
    if method == "notifications/cancelled" and params["requestId"] in running:
        if "--answers-cancellations" in sys.argv:  # as the Python SDK 1.x does
            running.remove(params["requestId"])
            send(id=params["requestId"], error={"code": 0, "message": "Request cancelled"})
    elif id is None:
        continue
    elif method == "initialize":
        about = {"serverInfo": {"name": "jobs", "version": "1"}, "capabilities": {"tools": {}}}
        send(id=id, result={"protocolVersion": params["protocolVersion"], **about})
    elif method == "server/discover":
        offered = {"tools": {}, "extensions": {RESERVED + "tasks": {}}}
        about = {"supportedVersions": ["2026-07-28"], "capabilities": offered}
        send(id=id, result={**about, "resultType": "complete", "ttlMs": 0, "cacheScope": "private"})
    elif method == "tools/call":
        call(id, params)
    elif method == "tasks/list":
        send(id=id, result={"tasks": list(states.values())})
    elif task not in states:
        send(id=id, error={"code": -32602, "message": "no such task"})
    elif method == "tasks/result":
        threading.Thread(target=send_result, args=(id, task)).start()
    else:
        if method == "tasks/cancel":
            states[task]["status"] = "cancelled"
        send(id=id, result={**states[task], "resultType": "complete"})
os._exit(0)
