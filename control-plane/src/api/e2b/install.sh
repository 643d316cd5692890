# Installs the programs that E2B's clients count on, where an image lacks them.
# shellcheck disable=SC2086 # `missing` is a list of packages.
set -eu
missing=
for wanted in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
    command -v "${wanted%:*}" > /dev/null || missing="$missing ${wanted#*:}"
done
[ -n "$missing" ] || exit 0
echo "the image lacks these:$missing"
if command -v apt-get > /dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends ca-certificates $missing
elif command -v apk > /dev/null; then
    apk add --quiet --no-cache ca-certificates $missing
else
    echo "it has neither apt nor apk, so install those that you need in a step of your own"
fi
