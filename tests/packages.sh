#!/bin/bash
# Installs the Debian packages that building and testing need, and any that it is given, where they are missing.
set -eu
wanted=(
    build-essential ca-certificates curl git
    qemu-system-x86 fuse3 mmdebstrap fakeroot uidmap e2fsprogs kmod xz-utils
    iproute2 busybox-static python3-pip unzip strace shellcheck
    squashfs-tools tinyproxy-bin dbus-daemon gnome-keyring libsecret-tools
    docker-registry umoci skopeo attr libcap2-bin openssl zstd bzip2 tzdata
    "$@"
)
missing=()
for package in "${wanted[@]}"; do
    [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2> /dev/null)" = installed ] || missing+=("$package")
done
root=()
[ "$(id -u)" = 0 ] || root=(sudo)
if [ ${#missing[@]} -gt 0 ]; then
    "${root[@]}" apt-get update
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "${missing[@]}"
fi
[ -w /dev/fuse ] || "${root[@]}" sh -c '[ -e /dev/fuse ] || modprobe fuse; chmod 666 /dev/fuse'
