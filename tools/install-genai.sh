#!/usr/bin/env bash
# The model providers' SDKs and their instrumentation, for the dialogue's tests, in .tools/genai.
set -euo pipefail
target=$PWD/.tools/genai
wanted=$(cksum <"$0")
[ "$(cat "$target/installed" 2>/dev/null)" = "$wanted" ] && exit 0
rm -rf "$target"
.venv/bin/python -m venv --without-pip "$target"

# openai-v2 is the instrumentation that emits an event for each message. It needs wrapt 1 and httpx.
.venv/bin/uv pip install --quiet --python "$target/bin/python" \
  openai==3.76.1 anthropic==2.25.0 \
  opentelemetry-sdk==1.46.1 opentelemetry-exporter-otlp-proto-http==1.46.1 \
  opentelemetry-instrumentation-genai-openai==1.3b0 \
  opentelemetry-instrumentation-genai-anthropic==1.3b0 \
  opentelemetry-instrumentation-openai-v2==2.3b0 'wrapt<2' httpx==0.29.0 \
  openinference-instrumentation-openai==0.1.81 openinference-instrumentation-anthropic==3.1.0

echo "$wanted" >"$target/installed"
