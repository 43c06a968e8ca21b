#!/usr/bin/env bash
# Web frameworks, servers and clients for the tests of `statewatch instrument`, in .tools/web-peers.
# That environment has another Python and no statewatch, as a company's backend would.
set -euo pipefail
target=$PWD/.tools/web-peers
wanted=$(cksum <"$0")
[ "$(cat "$target/installed" 2>/dev/null)" = "$wanted" ] && exit 0
rm -rf "$target"

bash tools/install/pythons.sh
.tools/pythons/python3.12 -m venv --without-pip "$target"
.venv/bin/uv pip install --quiet --python "$target/bin/python" \
  django==6.1.4 flask==3.1.3 fastapi==0.168.4 gunicorn==27.0.1 gevent==26.9.0 uvicorn==0.58.0 \
  uvloop==0.24.0 aiohttp==3.14.5 httpx==0.29.0 requests==2.34.2 'psycopg[binary]==3.3.11' \
  psycopg2-binary==2.9.13 opentelemetry-distro==0.66b2 \
  opentelemetry-instrumentation-psycopg==0.66b2 opentelemetry-instrumentation-psycopg2==0.66b2

echo "$wanted" >"$target/installed"
