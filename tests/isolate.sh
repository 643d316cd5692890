#!/bin/bash
# Runs a command in namespaces of its own: a network with only loopback, and processes, mounts and
# temporary files that all end with it.
set -eu
if [ "${1:-}" = --inside ]; then
    shift
    ip link set lo up
    # The tests' own resolver, where one runs.
    echo 'nameserver 127.0.0.53' > "$TMPDIR/resolv.conf"
    mount --bind "$TMPDIR/resolv.conf" /etc/resolv.conf
    # Not `exec`: as PID 1, this shell reaps the VMs that killed servers leave.
    "$@"
    exit
fi
TMPDIR=$(mktemp -d)
export TMPDIR PATH=$PATH:/usr/sbin:/sbin
# For the tests' own S3 server. They also keep the SDK from finding anyone's real credentials.
AWS_SECRET_ACCESS_KEY=$(cat /proc/sys/kernel/random/uuid)
export AWS_ACCESS_KEY_ID=coppice AWS_SECRET_ACCESS_KEY AWS_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true
export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null
unset AWS_SESSION_TOKEN AWS_PROFILE AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
trap 'chmod -R u+w "$TMPDIR"; rm -rf "$TMPDIR"' EXIT
user=()
[ "$(id -u)" = 0 ] || user=(--map-root-user --map-auto)
unshare "${user[@]}" --net --pid --mount-proc --kill-child "$0" --inside "$@"
