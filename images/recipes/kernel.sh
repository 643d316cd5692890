# The guest kernel, from a Debian kernel package that is unpacked and not installed.
# Argument: the package file. Leaves vmlinuz, modules.ext4 and boot/ in the working directory.
set -eu
dpkg-deb --extract "$1" package
[ -e package/lib ] || ln -s usr/lib package/lib
release=$(ls package/lib/modules)
cp package/boot/vmlinuz-* vmlinuz
echo "$release" > release

depmod --basedir package "$release"
mke2fs -q -t ext4 -b 4096 -O ^has_journal -d "package/lib/modules/$release" modules.ext4 256M

# What guest-init needs to find its disks and its link, numbered in the order of loading.
modprobe --config /dev/null --dirname package --set-version "$release" --show-depends --all \
    virtio_mmio virtio_blk vmw_vsock_virtio_transport virtio_balloon virtio-rng > needed
mkdir boot
awk '$1 == "insmod" && !seen[$2]++ { print 10 + n++, $2 }' needed | while read -r number path; do
    cp "$path" "boot/$number-$(basename "$path")"
done
rm -r package needed
