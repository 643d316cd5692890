# The `base` template, from the host distribution's packages.
# Arguments: the size, the suite, then its apt source lines. Leaves disk.ext4 in the working directory.
set -eu
size=$1 suite=$2
shift 2

# The profile is kept from setting PATH, so that a login shell has the sandbox's.
mmdebstrap --quiet --variant=minbase --format=tar \
    --include="bash,coreutils,procps,tar,git,curl,python3,python-is-python3,sudo,tmux,ca-certificates,iproute2,fuse3,${more_packages:-}" \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --customize-hook='chroot "$1" useradd --create-home --uid 1000 --shell /bin/bash user' \
    --customize-hook='echo "user ALL=(ALL) NOPASSWD: ALL" > "$1/etc/sudoers.d/user"' \
    --customize-hook='chmod 440 "$1/etc/sudoers.d/user"' \
    --customize-hook='rm -f "$1/etc/hostname" "$1/etc/resolv.conf"' \
    --customize-hook='sed -i "s/^ *PATH=/  : PATH=/" "$1/etc/profile"' \
    --customize-hook="${more_setup:-true}" \
    "$suite" - "$@" > root.tar

# fakeroot keeps the owners for a user who could not set them. Inode tables are written now, or every
# clone would write them. The ratio of inodes stays as the filesystem grows.
mkdir root
fakeroot sh -ec '
    tar --extract --preserve-permissions --numeric-owner --file root.tar --directory root
    mke2fs -q -t ext4 -b 4096 -i 16384 -m 1 -E lazy_itable_init=0,lazy_journal_init=0 -d root disk.ext4 "$0"' "$size"
chmod -R u+w root
rm -r root root.tar
