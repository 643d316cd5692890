#!/bin/bash
# Usage: agents.sh FOLDER
# Builds the example component from its source, and leaves its bindings beside it for the type checker.
set -euo pipefail
folder=$1 host=$(realpath "$(dirname "$0")/../agent-host")
recipe=$(cat "$0" "$host/wit/agent.wit" "$host/examples/watcher/watcher.py" | sha256sum)
[ "$(cat "$folder/recipe" 2> /dev/null)" != "$recipe" ] || exit 0
rm -rf "$folder"
/usr/bin/python3 -m pip install --quiet --root-user-action ignore --only-binary :all: --target "$folder/tool" componentize-py==0.25.1
cp "$host/examples/watcher/watcher.py" "$folder"
cd "$folder"
componentize() { PYTHONPATH=tool tool/bin/componentize-py --quiet --wit-path "$host/wit" --world agent "$@"; }
componentize componentize --stub-wasi watcher --output watcher.wasm
componentize bindings bindings
echo "$recipe" > recipe
