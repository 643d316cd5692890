#!/bin/bash
# Makes a git repository, and one package for each of pip, npm and apt, in the working directory.
set -eu
git init -q --bare --initial-branch main repository
git init -q --initial-branch main work
head -c 300K /dev/urandom > work/data
git -C work add data
git -C work -c user.name=t -c user.email=t@test commit -qm first
git -C work push -q ../repository main

mkdir -p simple wheel/greet-1.0.dist-info
echo 'print("from pip")' > wheel/greet.py
printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n' > wheel/greet-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > wheel/greet-1.0.dist-info/WHEEL
touch wheel/greet-1.0.dist-info/RECORD
(cd wheel && python3 -m zipfile --create ../greet-1.0-py3-none-any.whl ./*)
echo '<a href="/files/greet-1.0-py3-none-any.whl">greet-1.0-py3-none-any.whl</a>' > simple/greet

mkdir package
echo '{"name": "@acme/greet", "version": "1.0.0"}' > package/package.json
echo 'console.log("from npm")' > package/index.js
tar -czf greet.tgz package
cat > @acme%2fgreet << JSON
{"name": "@acme/greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "@acme/greet", "version": "1.0.0",
 "dist": {"tarball": "https://npm.test/files/greet.tgz", "shasum": "$(sha1sum < greet.tgz | cut -d' ' -f1)"}}}}
JSON
cp @acme%2fgreet @acme%2Fgreet

mkdir -p deb/DEBIAN deb/usr/share
echo 'from apt' > deb/usr/share/greet
printf 'Package: greet\nVersion: 1.0\nArchitecture: all\nMaintainer: t <t@test>\nDescription: greets\n' > deb/DEBIAN/control
dpkg-deb --root-owner-group --build deb greet.deb > /dev/null
dpkg-scanpackages . 2> /dev/null | sed 's|^Filename: \./|Filename: |' > Packages
