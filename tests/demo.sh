#!/bin/bash
# Usage: demo.sh BUILD_FOLDER
# The main job, on this repository: clone it through the gate, fork four ways, break the parent, rewind.
set -euo pipefail
export PATH=$1:$1/examples:$PATH
repository=$(git rev-parse --absolute-git-dir)
cd "$(mktemp -d)"
unset COPPICE_URL COPPICE_API_KEY
export COPPICE_DATA_DIR=$PWD/data

step() { printf '\n\033[1m%s\033[0m\n' "$*"; }
# Shows a command, then runs it.
show() {
    printf '$ %s\n' "$*" >&2
    "$@"
}

step 'A git server that demands a token, and Coppice'
git-server "$repository" . &
until [ -s git-server.pem ]; do kill -0 $!; sleep 0.1; done
cat > config.toml << 'TOML'
[gate]
reachable_private = ["127.0.0.1/32:443"]
extra_ca = "git-server.pem"
hosts = { "git.test" = "127.0.0.1" }
TOML
show coppice up --config config.toml &
server=$!
until [ -e data/url ]; do kill -0 $server; sleep 0.1; done
show coppice secret set git-token --host git.test --as basic:git < token

step 'A sandbox that may fetch one repository, and never holds the token'
tee grant.toml << 'TOML'
[[allow]]
host = "git.test"
ports = [443]
paths = ["/repo.git/info/refs", "/repo.git/git-upload-pack"]
secret = "git-token"
effect = "read"
TOML
show coppice create --name parent --grant grant.toml
show coppice exec parent -- git clone https://git.test/repo.git coppice
coppice exec --user root parent -- tar -C / -cf - etc home run tmp > guest.tar
if grep -qFf token guest.tar; then
    echo 'The guest holds the token.' && exit 1
fi
show coppice exec parent -- curl -sS https://git.test/admin
show coppice exec parent -- curl -sS https://elsewhere.test/ || true

step 'Snapshot it, and fork it four ways'
show coppice snapshot parent --name cloned
forks=$(show coppice fork parent -n 4)
mapfile -t forks <<< "$forks"
jobs=(
    'git ls-files "*.rs" | xargs cat | wc -l | sed "s/$/ lines of Rust/"'
    'git log --oneline | wc -l | sed "s/$/ commits/"'
    'git rm -rq gate && git status --short | wc -l | sed "s/$/ files removed, in this fork only/"'
    'python3 -c "import tomllib; print(*tomllib.load(open(\"Cargo.toml\", \"rb\"))[\"workspace\"][\"members\"])"'
)
for index in "${!forks[@]}"; do
    show coppice exec --workdir coppice "${forks[index]}" -- sh -c "${jobs[index]}"
done

step 'Wreck the parent, and rewind it'
show coppice exec parent -- sudo rm -rf coppice /usr/bin/git /etc
show coppice exec --user root parent -- git status || true
show coppice rewind parent cloned
show coppice exec --workdir coppice parent -- git status

step 'The tree, and what the gate decided'
show coppice tree parent
show coppice audit ls
coppice rm parent "${forks[@]}"
