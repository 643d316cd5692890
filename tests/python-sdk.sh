#!/bin/bash
# Usage: python-sdk.sh FOLDER
# Installs the SDK, as a user would get it, beside the harnesses that its adapters are for and its checkers.
set -euo pipefail
folder=$1 recipe=$(sha256sum < "$0")
install() { "$folder/python/bin/uv" pip install --quiet --python "$folder/env/bin/python" "$@"; }
if [ "$(cat "$folder/recipe" 2> /dev/null)" != "$recipe" ]; then
    rm -rf "$folder"
    micromamba create --yes --quiet --prefix "$folder/python" --override-channels --channel conda-forge python=3.12 uv
    "$folder/python/bin/python" -m venv --without-pip "$folder/env"
    install inspect-ai==0.3.298 harbor==0.26.0 mini-swe-agent==2.4.6 mcp pytest mypy
    echo "$recipe" > "$folder/recipe"
fi
install --reinstall-package coppice-sdk "$(dirname "$0")/../sdk/python"
