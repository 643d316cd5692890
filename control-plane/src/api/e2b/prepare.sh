# Gives an image what E2B's clients count on: `user`, with a home and sudo, and a few programs.
set -eu
missing=
for wanted in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
    command -v "${wanted%:*}" > /dev/null || missing="$missing ${wanted#*:}"
done
# shellcheck disable=SC2086 # It is a list of packages.
if [ -z "$missing" ]; then
    :
elif command -v apt-get > /dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq -o Acquire::Retries=0 && apt-get install -qq --no-install-recommends ca-certificates $missing && missing=
elif command -v apk > /dev/null; then
    apk add --quiet --no-cache ca-certificates $missing && missing=
fi
[ -z "$missing" ] || echo "warning: the image lacks these, and they could not be installed:$missing"
[ -x /bin/bash ] || { echo "E2B's clients run every command with /bin/bash, which the image lacks"; exit 1; }

if ! grep -qs '^user:' /etc/passwd; then
    id=1000
    while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    grep -qs '^user:' /etc/group || echo "user:x:$id:" >> /etc/group
    echo "user:x:$id:$(grep '^user:' /etc/group | cut -d: -f3)::/home/user:/bin/bash" >> /etc/passwd
    [ ! -e /etc/shadow ] || echo 'user:*:::::::' >> /etc/shadow
    mkdir -p /home/user
    [ ! -d /etc/skel ] || cp -R /etc/skel/. /home/user
    chown -R user:user /home/user
fi
[ -d /tmp ] || mkdir -m 1777 /tmp
mkdir -p /etc/sudoers.d /code
echo 'user ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
chmod a+rwx /code
[ ! -d /usr/local ] || find /usr/local -type d -exec chmod a+rwx {} +
# Commands run in a login shell, where Debian's and Alpine's profiles would drop the image's PATH.
[ ! -f /etc/profile ] || sed -i -E 's|^( *)((export )?PATH="?/usr/local/s?bin:)|\1: \2|' /etc/profile
