#!/bin/bash
# Usage: package.sh COPPICE OUTPUT
# Makes the Debian package of that binary and the agent host beside it. VERSION replaces the default, which grows with each commit.
set -euo pipefail
umask 022
binary=$(realpath "$1") output=$(realpath --canonicalize-missing "$2")
cd "$(dirname "$0")/.."
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2> /dev/null || date +%s)}
version=${VERSION:-$("$binary" --version | cut -d' ' -f2)+$(date --utc --date "@$SOURCE_DATE_EPOCH" +%Y%m%d.%H%M%S)}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/coppice
put() { install -D --mode "$1" --target-directory "$root/$2" "${@:3}"; }
install -D "$binary" "$root/usr/bin/coppice"
install "$(dirname "$binary")/coppice-agent-host" "$root/usr/bin"
install -D --mode 644 deploy/debian/sysusers "$root/usr/lib/sysusers.d/coppice.conf"
install -D --mode 644 LICENSE "$root/usr/share/doc/coppice/copyright"
put 644 lib/systemd/system deploy/systemd/*.service
put 640 etc/coppice deploy/etc/*.toml
put 644 usr/share/coppice deploy/monitoring/{alerts.yml,dashboard.json}
put 644 usr/share/coppice agent-host/wit/agent.wit
put 644 usr/share/doc/coppice README.md
cp -r --no-preserve=mode docs "$root/usr/share/doc/coppice"
"$binary" man "$root/usr/share/man/man1"
gzip -9n "$root"/usr/share/man/man1/*
complete_in() { "$binary" completions "$1" | install -D --mode 644 /dev/stdin "$root/usr/share/$2"; }
complete_in bash bash-completion/completions/coppice
complete_in zsh zsh/vendor-completions/_coppice
complete_in fish fish/vendor_completions.d/coppice.fish
put 755 DEBIAN deploy/debian/{postinst,prerm,postrm}

# dpkg-shlibdeps wants to be in a source package.
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root"/usr/bin/* | sed -n 's/^shlibs:Depends=//p')
sed -e "s/@VERSION@/$version/" -e "s/@LIBRARIES@/$libraries/" -e "s/@SIZE@/$(du -sk --apparent-size "$root" | cut -f1)/" \
    deploy/debian/control > "$root/DEBIAN/control"
(cd "$root" && find usr lib -type f -print0 | sort -z | xargs -0 md5sum) > "$root/DEBIAN/md5sums"
find "$root/etc" -type f -printf '/etc/%P\n' | sort > "$root/DEBIAN/conffiles"
mkdir -p "$(dirname "$output")"
dpkg-deb --root-owner-group -Zzstd -z9 --build "$root" "$output"
