# Gives an image the account that E2B's clients count on: `user`, with a home and sudo.
set -eu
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
[ ! -d /usr/local ] || chmod -R a+rwX /usr/local
# Commands run in a login shell, where Debian's and Alpine's profiles would drop the image's PATH.
[ ! -f /etc/profile ] || ! command -v sed > /dev/null || sed -i -E 's|^( *)((export )?PATH="?/usr/local/s?bin:)|\1: \2|' /etc/profile
