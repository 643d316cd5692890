#!/bin/bash
# Usage: e2b-clients.sh FOLDER TOOLS
# Installs the published clients of E2B's API that the tests run. TOOLS is the folder that tools.sh filled.
set -euo pipefail
folder=$1 tools=$2 recipe=$(sha256sum < "$0")
[ "$(cat "$folder/recipe" 2> /dev/null)" != "$recipe" ] || exit 0
rm -rf "$folder"
micromamba create --yes --quiet --prefix "$folder/python" --override-channels --channel conda-forge python=3.12 pip
client() {
    "$folder/python/bin/python" -m venv --without-pip "$folder/$1"
    "$folder/python/bin/python" -m pip --python "$folder/$1/bin/python" install --quiet --root-user-action ignore "${@:2}"
}
client old e2b==2.31.0 pytest
client new e2b==2.68.0 e2b-code-interpreter==2.11.15 inspect-ai==0.3.298 inspect-sandboxes==0.6.1 pytest
PATH=$tools/root/bin:$PATH npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$folder/js" \
    e2b@2.62.1 @e2b/code-interpreter@2.9.1
echo "$recipe" > "$folder/recipe"
