#!/bin/bash
# Usage: tools.sh FOLDER
# Gathers the real clients that the tests run in a guest, as one filesystem image, with a PostgreSQL
# server and Python's checkers beside it. A published MCP server and the official client are a second image.
set -euo pipefail
folder=$1 recipe=$(sha256sum < "$0")
[ "$(cat "$folder/recipe" 2> /dev/null)" != "$recipe" ] || exit 0
command -v micromamba > /dev/null || { echo "the tests get their tools from conda-forge; install micromamba"; exit 1; }
rm -rf "$folder"
micromamba create --yes --quiet --prefix "$folder/root" --override-channels --channel conda-forge nodejs=26 postgresql=18
# The distribution's Python is the guest's too, so what it compiles here is used there.
install() { /usr/bin/python3 -m pip install --quiet --root-user-action ignore --only-binary :all: --target "$@"; }
install "$folder/root/python" pip==26.3.1 openai==3.76.1 anthropic==2.25.0 boto3==1.45.8 websockets==17.4 grpcio==1.86.1
install "$folder/mcp" mcp==2.4.1 mcp-server-git==2026.10.19
install "$folder/lint" ruff mypy
/usr/bin/python3 -m compileall -qf --invalidation-mode unchecked-hash "$folder/root/python" "$folder/mcp" > /dev/null || true
mksquashfs "$folder/root" "$folder/tools.squashfs" -quiet -no-progress -all-root -comp lz4 -Xhc -wildcards \
    -e include share man conda-meta '... *.a'
mksquashfs "$folder/mcp" "$folder/mcp.squashfs" -quiet -no-progress -all-root -comp lz4 -Xhc
echo "$recipe" > "$folder/recipe"
