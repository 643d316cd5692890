#!/bin/bash
# Runs a command in namespaces of its own: a network with only loopback, and processes, mounts and
# temporary files that all end with it.
set -eu
if [ "${1:-}" = --inside ]; then
    shift
    ip link set lo up
    # Not `exec`: as PID 1, this shell reaps the VMs that killed servers leave.
    "$@"
    exit
fi
TMPDIR=$(mktemp -d)
export TMPDIR PATH=$PATH:/usr/sbin:/sbin
trap 'chmod -R u+w "$TMPDIR"; rm -rf "$TMPDIR"' EXIT
user=()
[ "$(id -u)" = 0 ] || user=(--map-root-user)
unshare "${user[@]}" --net --pid --mount-proc --kill-child "$0" --inside "$@"
