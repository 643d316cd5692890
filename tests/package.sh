#!/bin/bash
# Usage: package.sh PACKAGE GIT_SERVER
# Installs the package on a throwaway overlay of this machine, runs the main job there with the checkout
# hidden, then upgrades and purges it. Only root can mount that overlay.
set -euo pipefail
trap 'echo "package.sh: line $LINENO failed: $BASH_COMMAND" >&2' ERR

enter_overlay() {
    local package=$1 git_server=$2 cache=$3 checkout root=$TMPDIR/root layers=$TMPDIR/layers
    checkout=$(realpath "$(dirname "$0")/..")
    mkdir -p "$root" "$layers" "$TMPDIR"/tmp/job/{examples,cache/coppice}
    chmod 1777 "$TMPDIR/tmp"
    mount -t tmpfs layers "$layers"
    overlay() {
        local layer
        layer=$(mktemp -d -p "$layers")
        mkdir -m 755 "$layer"/{upper,work}
        mount -t overlay overlay -o "lowerdir=$1,upperdir=$layer/upper,workdir=$layer/work" "$root$2"
    }
    for folder in / /usr /var; do
        if mountpoint -q $folder; then overlay $folder $folder; fi
    done
    [ ! -d "$root$checkout" ] || mount -t tmpfs hidden "$root$checkout"
    mount --rbind /dev "$root/dev"
    mount -t proc proc "$root/proc"
    mount -t sysfs -o ro sys "$root/sys"
    # An empty /run keeps the package's scripts away from this machine's systemd.
    mount -t tmpfs run "$root/run"
    mount --bind "$TMPDIR/tmp" "$root/tmp"
    overlay "$cache" /tmp/job/cache/coppice

    cp "$package" "$root/tmp/job/coppice.deb"
    cp "$git_server" "$root/tmp/job/examples"
    cp "$checkout"/tests/{demo,package}.sh "$root/tmp/job"
    git -c safe.directory="$checkout/.git" clone --quiet --bare --no-local "$checkout/.git" "$root/tmp/job/repository.git"
    # Unlike a chroot, this leaves no path to the real root.
    cd "$root"
    pivot_root . mnt
    umount --lazy /mnt
    cd /tmp/job
    exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/tmp/job XDG_CACHE_HOME=/tmp/job/cache COPPICE_NODE_VMM=qemu ./package.sh --installed
}

case $1 in
    --overlay) enter_overlay "${@:2}" ;;
    --installed) ;;
    *)
        root=()
        [ "$(id -u)" = 0 ] || root=(sudo)
        exec "${root[@]}" "$(dirname "$0")/isolate.sh" unshare --mount "$0" --overlay "$1" "$2" "${XDG_CACHE_HOME:-$HOME/.cache}/coppice"
        ;;
esac

step() { printf '\n\033[1m%s\033[0m\n' "$*"; }
# The requests to systemd since the last call.
requests() { paste -sd, /run/requests && : > /run/requests; }

# These stand in for a running systemd, and record what it is asked.
mkdir -p /run/systemd/system
for program in systemctl deb-systemd-invoke; do
    printf '#!/bin/sh\necho "$*" >> /run/requests\n' > "/usr/bin/$program"
done

step 'Install'
dpkg --install coppice.deb
[ "$(requests)" = daemon-reload ]
[ -z "$(dpkg --verify coppice)" ]
[ -z "$(find /etc/systemd -name 'coppice*')" ]
[ -z "$(systemd-analyze verify /lib/systemd/system/coppice-*.service 2>&1)" ]
[ "$(stat -c %U:%G:%a /etc/coppice/server.toml)" = root:coppice:640 ]
setpriv --reuid coppice --regid coppice --clear-groups test -r /etc/coppice/server.toml
[ "$(command -v coppice)" = /usr/bin/coppice ]

step 'The main job'
coppice doctor
# It leaves its servers to end with its namespaces.
(cd repository.git && unshare --pid --mount-proc --kill-child ../demo.sh /tmp/job)

step 'Upgrade under a running sandbox'
export COPPICE_DATA_DIR=$PWD/data
up() {
    rm -f data/url
    coppice up &
    until [ -e data/url ]; do
        kill -0 $!
        sleep 0.1
    done
}
up
coppice create --name work
coppice exec work -- tmux new-session -d -s survivor
echo '# Edited.' >> /etc/coppice/server.toml
dpkg --install coppice.deb
[ "$(requests)" = 'daemon-reload,try-restart coppice-server.service coppice-node.service' ]
grep -q Edited /etc/coppice/server.toml
[ "$(stat -c %U:%G:%a /etc/coppice/server.toml)" = root:coppice:640 ]
kill -KILL $!
wait $! || true
up
coppice exec work -- tmux has-session -t survivor
coppice rm work
kill $!
wait $!

step 'Purge'
echo key > /etc/coppice/master-key
dpkg --purge coppice
[ "$(requests)" = 'stop coppice-server.service coppice-node.service,daemon-reload' ]
[ ! -e /usr/bin/coppice ]
[ "$(ls /etc/coppice)" = master-key ]
echo 'The package passed.'
