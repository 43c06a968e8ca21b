"""An agent on the real SDKs and instrumentation, whose model is a stand-in on loopback.

    traced_agent.py SIDECAR_URL INSTRUMENTATION API...

For each API it opens a run, has one conversation in it, and prints the run's id.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from urllib.request import Request, urlopen

from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import inject
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

RULES, ASKED, LOOKING, FOUND = "Be brief.", "Refund order 7.", "Let me look.", '{"total": 12.50}'
TOLD, THANKS, BYE = "I refunded $12.50.", "Thanks!", "Bye."
INSTRUMENTORS = {
    "genai": [
        "opentelemetry.instrumentation.genai.openai:OpenAIInstrumentor",
        "opentelemetry.instrumentation.genai.anthropic:AnthropicInstrumentor",
    ],
    "openai-v2": ["opentelemetry.instrumentation.openai_v2:OpenAIInstrumentor"],
    "openinference": [
        "openinference.instrumentation.openai:OpenAIInstrumentor",
        "openinference.instrumentation.anthropic:AnthropicInstrumentor",
    ],
    "none": [],
}


def chat_answer(text, calls):
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}
    message = {"role": "assistant", "content": text, "tool_calls": [call] if calls else None}
    choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop", "message": message}
    return {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}


def responses_answer(text, calls):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {
            "type": "message",
            "id": "m",
            "role": "assistant",
            "status": "completed",
            "content": content,
        },
    ]
    if calls:
        output.append(
            {"type": "function_call", "call_id": "c1", "name": "find", "arguments": '{"id": 7}'}
        )
    settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return {
        "id": "1",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "output": output,
        **settings,
    }


def anthropic_answer(text, calls):
    content = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": text},
    ]
    if calls:
        content.append({"type": "tool_use", "id": "c1", "name": "find", "input": {"id": 7}})
    usage = {"input_tokens": 1, "output_tokens": 1}
    return {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": content,
        "usage": usage,
    }


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
        text = BYE if THANKS in asked else TOLD if "total" in asked else LOOKING
        answers = {
            "completions": chat_answer,
            "responses": responses_answer,
            "messages": anthropic_answer,
        }
        body = json.dumps(answers[self.path.rpartition("/")[2]](text, text == LOOKING)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def chat(url):
    client = import_module("openai").OpenAI(base_url=url, api_key="none")
    history = [{"role": "system", "content": RULES}]
    result = {"role": "tool", "tool_call_id": "c1", "content": FOUND}
    for message in (
        {"role": "user", "content": ASKED},
        result,
        {"role": "user", "content": THANKS},
    ):
        history.append(message)
        history.append(
            client.chat.completions.create(model="m", messages=history).choices[0].message
        )
    return history


def responses(url):
    client = import_module("openai").OpenAI(base_url=url, api_key="none")
    history = []
    result = {"type": "function_call_output", "call_id": "c1", "output": FOUND}
    for item in ({"role": "user", "content": ASKED}, result, {"role": "user", "content": THANKS}):
        history.append(item)
        history += client.responses.create(model="m", instructions=RULES, input=history).output
    return [{"role": "developer", "content": RULES}, *history]


def anthropic(url):
    client = import_module("anthropic").Anthropic(base_url=url, api_key="none")
    history = []
    for content in (
        ASKED,
        [{"type": "tool_result", "tool_use_id": "c1", "content": FOUND}],
        THANKS,
    ):
        history.append({"role": "user", "content": content})
        answer = client.messages.create(model="m", system=RULES, max_tokens=99, messages=history)
        history.append({"role": "assistant", "content": answer.content})
    return [{"role": "system", "content": RULES}, *history]


def post(url, body):
    headers = {"Content-Type": "application/json"}
    inject(headers)
    text = json.dumps(body, default=lambda model: model.model_dump(mode="json"))
    with urlopen(Request(url, text.encode(), headers)) as answer:
        return json.load(answer)


def main(sidecar, instrumentation, *apis):
    model = HTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    traces, logs = TracerProvider(), LoggerProvider()
    exporter = OTLPSpanExporter(f"{sidecar}/v1/traces", compression=Compression.Gzip)
    traces.add_span_processor(BatchSpanProcessor(exporter))
    logs.add_log_record_processor(SimpleLogRecordProcessor(OTLPLogExporter(f"{sidecar}/v1/logs")))
    for name in INSTRUMENTORS[instrumentation]:
        module, _, instrumentor = name.partition(":")
        getattr(import_module(module), instrumentor)().instrument(
            tracer_provider=traces, logger_provider=logs
        )
    for api in apis:
        with traces.get_tracer("agent").start_as_current_span("conversation"):
            run = post(f"{sidecar}/v1/runs", {"workflow": "support"})["id"]
            converse = {"chat": chat, "responses": responses, "anthropic": anthropic}[api]
            history = converse(f"http://127.0.0.1:{model.server_port}")
            traces.force_flush()
            messages = history if instrumentation == "none" else []
            post(f"{sidecar}/v1/runs/{run}/finish", {"ending": "completed", "messages": messages})
        print(run)


if __name__ == "__main__":
    main(*sys.argv[1:])
