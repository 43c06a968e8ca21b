#!/usr/bin/env bash
# Other people's MCP clients and servers, for the relay's tests. They need mcp 1.x or Node.js, so
# they live apart from the project's venv, in .tools/mcp-peers.
set -euo pipefail
source tools/packages.sh
target=$PWD/.tools/mcp-peers
wanted=$(cksum <"$0")
[ "$(cat "$target/installed" 2>/dev/null)" = "$wanted" ] && exit 0
rm -rf "$target"
mkdir -p "$target/node"

bash tools/install/pythons.sh
python=.tools/pythons/python3.12 # postgres-mcp needs it
"$python" -m venv --without-pip "$target/agents"
"$python" -m venv --without-pip "$target/postgres-mcp"

install() {
  .venv/bin/uv pip install --quiet --python "$target/$1/bin/python" "${@:2}"
}
install agents mcp==1.30.0 openai-agents==0.28.0 'pydantic-ai-slim[mcp]==2.82.0' \
  langchain-mcp-adapters==0.3.2 langchain==1.7.1 orjson==3.13.0
# postgres-mcp pins a pglast that is not to be had everywhere; any 7.x serves.
install postgres-mcp --no-deps postgres-mcp==0.3.0
install postgres-mcp mcp==1.30.0 pglast==7.25 'psycopg[binary,pool]==3.3.11' \
  attrs==26.1.0 humanize==4.17.0 instructor==1.18.0

if ! command -v npm >/dev/null; then
  conda_install "$PWD/.tools/nodejs" nodejs=22
  PATH=$PWD/.tools/nodejs/bin:$PATH
fi
ln -s "$(command -v node)" "$target/node/node"
npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$target/node" \
  @modelcontextprotocol/sdk@1.32.3 @modelcontextprotocol/client@2.6.0

echo "$wanted" >"$target/installed"
