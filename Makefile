# `make demo` and `make test` install what they need. See docs/testing.md.

CARGO_TARGET_DIR ?= $(CURDIR)/target
export CARGO_TARGET_DIR
DEBUG := $(CARGO_TARGET_DIR)/debug
RELEASE := $(CARGO_TARGET_DIR)/release
# A store that has the base template in it, so that test servers need not import it.
export COPPICE_TEST_STORE := $(CARGO_TARGET_DIR)/seed/store
MINIO := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/coppice/test-minio

# The path of the test or benchmark program of that name, from cargo's build messages.
built = $$(cargo build --locked --workspace $(2) --message-format json \
	| grep '"name":"$(1)"' | grep -o '"executable":"[^"]*' | cut -d'"' -f4)
SHORT := 1
BENCH := --release --bins --bench figures
ON_FIRECRACKER = $(if $(SHORT),COPPICE_TEST_SHORT=1) tests/with-kvm.sh $(DEBUG)/coppice $(call built,e2e,--all-targets)

.PHONY: demo test test-full lint bench build seed packages minio firecracker-lifecycle firecracker-gate

demo: seed
	tests/isolate.sh tests/demo.sh $(DEBUG)

test: seed minio
	tests/isolate.sh cargo test --locked --offline --workspace --lib --bins --tests
	$(MAKE) --jobs 2 --output-sync firecracker-lifecycle firecracker-gate

# An emulated host has one CPU, so two of them share the cases.
firecracker-lifecycle:
	$(ON_FIRECRACKER) lifecycle:: restart:: store::a_disk_only

firecracker-gate:
	$(ON_FIRECRACKER) gate:: leaks:: volumes::forks diff::diff_lists $(if $(SHORT),,self_test volumes:: store::rewriting)

test-full:
	PROPTEST_CASES=2048 COPPICE_TEST_KILLS=200 $(MAKE) lint demo test SHORT=

lint: packages
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck .ci/run tests/*.sh
	shellcheck --shell=sh --exclude=SC2016 images/recipes/*.sh

bench: seed minio
	cargo build --locked --workspace $(BENCH)
	tests/isolate.sh $(call built,figures,$(BENCH)) operations
	tests/isolate.sh $(call built,figures,$(BENCH)) storage
	tests/with-kvm.sh $(RELEASE)/coppice $(call built,figures,$(BENCH)) operations

build: packages
	cargo build --locked --workspace --all-targets

# Also fills the artefact cache, which takes the network that the tests themselves do not have.
seed: build
	rm -rf $(CARGO_TARGET_DIR)/seed
	COPPICE_NODE_VMM=qemu env -u COPPICE_URL -u COPPICE_API_KEY $(DEBUG)/coppice run --data-dir $(CARGO_TARGET_DIR)/seed -- true

packages:
	@tests/packages.sh

minio: $(MINIO)/bin/minio

$(MINIO)/bin/minio:
	@command -v micromamba > /dev/null || { echo "the tests get MinIO from conda-forge; install micromamba"; exit 1; }
	micromamba create --yes --quiet --prefix $(MINIO) --override-channels --channel conda-forge minio-server
