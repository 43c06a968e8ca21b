"""An endpoint whose answers a test chooses, and runs to ask it about."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SCHEMA = """
create table orders (id int primary key, status text, card text);
create table refunds (id int primary key, amount numeric);
insert into orders select n, 'pending', '4111-1111' from generate_series(1, 20) as n;
"""
OMISSION = {
    "kind": "missing",
    "table": "orders",
    "message": "The order <b>was not</b> cancelled.",
    "quote": "cancel my order",
}
OK, SUSPECT = {"p_wrong": 0.1, "findings": []}, {"p_wrong": 0.9, "findings": [OMISSION]}


def dialogue(marker=""):
    return [
        {"role": "user", "content": f"Please cancel my order. {marker}"},
        {"role": "assistant", "content": "All done."},
    ]


def completion(answer, finish_reason="stop", **message):
    content = answer if isinstance(answer, str | None) else json.dumps(answer)
    choice = {"finish_reason": finish_reason, "message": {"content": content, **message}}
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    return {"model": "judge-1", "choices": [choice], "usage": usage}


class Model(ThreadingHTTPServer):
    """`script[marker]` lists the replies to requests that hold the marker; the last one repeats.

    A reply is an answer, a (status, headers) or an Event, for which it waits before it says OK.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests = {}, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def asked(self, marker):
        return [request for request in self.requests if marker in request["text"]]

    def handle_error(self, request, client_address):
        """A sidecar that has given up has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        key = self.headers["Authorization"]
        request = {"text": text, "path": self.path, "key": key, "at": time.monotonic()}
        self.server.requests.append(request)
        replies = next((each for mark, each in self.server.script.items() if mark in text), [OK])
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        if isinstance(reply, threading.Event):
            reply.wait(60)
            reply = OK
        if isinstance(reply, tuple):
            (status, headers), body = reply, {"error": {"message": f"You sent {key}."}}
        else:
            status, headers, body = 200, {}, completion(reply)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
