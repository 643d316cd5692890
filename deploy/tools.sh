#!/bin/bash
# Usage: tools.sh FOLDER
# Gathers the programs that check.sh runs.
set -euo pipefail
folder=$1 recipe=$(sha256sum < "$0")
[ "$(cat "$folder/recipe" 2> /dev/null)" != "$recipe" ] || exit 0
command -v micromamba > /dev/null || { echo "the checks get their tools from conda-forge; install micromamba"; exit 1; }
rm -rf "$folder"
micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
    opentofu=1.11 terraform-provider-aws=6.46 ansible-core=2.20

# Debian's package is unpacked, since installing it would start a server.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir partial
apt=(apt-get -qq -o "Dir::State::Lists=$work" -o "Dir::Cache=$work")
"${apt[@]}" update
"${apt[@]}" download prometheus
dpkg-deb --extract prometheus_*.deb package
install package/usr/bin/promtool "$folder/bin"
echo "$recipe" > "$folder/recipe"
