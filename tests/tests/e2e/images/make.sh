#!/bin/bash
# Functions that make images with umoci, in the layout `oci`, and push them with skopeo to $REGISTRY.
set -euo pipefail
[ -e oci ] || umoci init --layout oci

copy() { skopeo copy --quiet --insecure-policy --src-tls-verify=false --dest-tls-verify=false "$@"; }
push() { copy "oci:oci:$1" "docker://$REGISTRY/$1" "${@:2}"; }
manifest() { skopeo inspect --tls-verify=false --raw "docker://$REGISTRY/$1"; }

# change FROM TO COMMAND...: runs the command in FROM's files, and makes a layer of what it did.
change() {
    rm -rf bundle
    umoci unpack --image "oci:$1" bundle
    (cd bundle/rootfs && "${@:3}")
    umoci repack --image "oci:$2" bundle
}

with_busybox() {
    mkdir bin
    cp /bin/busybox bin
    for program in sh cat; do ln -s busybox "bin/$program"; done
    echo "$1" > name
}

# small NAME: one layer, which no other image has.
small() {
    umoci new --image "oci:$1"
    change "$1" "$1" with_busybox "$1"
}

# index NAME ARCHITECTURE=IMAGE...
index() {
    local entries=() entry type=application/vnd.oci.image
    for entry in "${@:2}"; do
        copy "oci:oci:${entry#*=}" "docker://$REGISTRY/$1:${entry%=*}"
        manifest "$1:${entry%=*}" > entry.json
        entries+=("$(printf '{"mediaType":"%s.manifest.v1+json","digest":"sha256:%s","size":%s,"platform":{"os":"linux","architecture":"%s"}}' \
            $type "$(sha256sum < entry.json | cut -c-64)" "$(wc -c < entry.json)" "${entry%=*}")")
    done
    curl -fsS -X PUT -H "Content-Type: $type.index.v1+json" "http://$REGISTRY/v2/$1/manifests/latest" \
        -d "{\"schemaVersion\":2,\"manifests\":[$(IFS=, && echo "${entries[*]}")]}"
}

first_layer() {
    with_busybox awkward
    { echo /usr/bin/getfattr; ldd /usr/bin/getfattr | grep -o '/[^ ]*'; } | xargs cp --parents --target-directory .
    mkdir -p data/{gone/deep,emptied/old,becomes-file/inside,sticky,"$(printf 'long%.0s' {1..60})"/'a name, é'}
    cd data
    echo linked > one && ln one two && ln one sticky/three
    { head -c 20M /dev/urandom; head -c 9M /dev/zero; echo middle; head -c 1M /dev/zero; } > large
    for file in ping setuid removed changed becomes-directory gone/deep/file emptied/old/file; do echo "$file" > "$file"; done
    chown 1234:5678 setuid sticky && chmod 4751 setuid && chmod 1770 sticky
    # These two capabilities make a byte that is a newline.
    setcap cap_dac_override,cap_fowner,cap_net_raw+ep ping
    setfattr -n user.note -v 0x0a00ff0a large sticky
    mkfifo pipe
    ln -s /data/sticky absolute && ln -s ../../../nowhere dangling && chown -h 7:8 dangling
    touch -d 2001-02-03 one
}

second_layer() {
    cd data
    rm -r gone removed becomes-file becomes-directory
    echo now > becomes-file && mkdir becomes-directory && echo again > changed && chmod 700 sticky
}

# Three layers, with all that unpackers get wrong.
awkward() {
    umoci new --image oci:awkward
    change awkward awkward first_layer
    change awkward awkward second_layer
    mkdir fresh && echo new > fresh/new
    umoci insert --opaque --image oci:awkward fresh /data/emptied
}

bash_alone() {
    with_busybox bash
    for program in $(bin/busybox --list); do [ -e "bin/$program" ] || ln -s busybox "bin/$program"; done
    { echo /bin/bash; ldd /bin/bash | grep -o '/[^ ]*'; } | xargs cp --parents --target-directory .
    mkdir etc root
    echo root:x:0:0::/root:/bin/sh > etc/passwd && echo root:x:0: > etc/group
}

# with_bash NAME: it has no user but root, and no package manager.
with_bash() {
    umoci new --image "oci:$1"
    change "$1" "$1" bash_alone
}
