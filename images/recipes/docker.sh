# The `docker` template. This comes before base.sh, and adds to it.
export more_packages=docker.io,docker-compose,iptables,fuse-overlayfs
export more_setup='
    chroot "$1" usermod --append --groups docker user
    # Where Compose is a program of its own, this makes it `docker compose` too.
    plugin=$1/usr/libexec/docker/cli-plugins/docker-compose
    [ -e "$plugin" ] || install -D /dev/stdin "$plugin" << "PLUGIN"
#!/bin/sh
[ "$1" != docker-cli-plugin-metadata ] || exec echo "{\"SchemaVersion\": \"0.1.0\", \"Vendor\": \"Debian\", \"Version\": \"1\"}"
shift
exec docker-compose "$@"
PLUGIN'
