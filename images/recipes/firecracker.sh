# Upstream's Firecracker release, checked by digest. Leaves firecracker and jailer in the working directory.
set -eu
version=v1.16.2
digest=32e3cdcd4081f91fe2b024a266f57dcb3b4e5fec5033e0cb22467ad7f7820bda

curl --fail --silent --show-error --location --output release.tgz \
    "https://github.com/firecracker-microvm/firecracker/releases/download/$version/firecracker-$version-x86_64.tgz"
echo "$digest  release.tgz" | sha256sum --check --quiet
tar --extract --no-same-owner --file release.tgz
for program in firecracker jailer; do
    mv "release-$version-x86_64/$program-$version-x86_64" "$program"
done
rm -r release.tgz "release-$version-x86_64"
