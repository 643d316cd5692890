# `make demo` and `make test` install what they need. See docs/testing.md.

CARGO_TARGET_DIR ?= $(CURDIR)/target
export CARGO_TARGET_DIR
DEBUG := $(CARGO_TARGET_DIR)/debug
RELEASE := $(CARGO_TARGET_DIR)/release
# A store that has the base template in it, so that test servers need not import it.
export COPPICE_TEST_STORE := $(CARGO_TARGET_DIR)/seed/store
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/coppice
MINIO := $(CACHE)/test-minio
DOCKER := $(CACHE)/test-docker-$(shell cat images/recipes/docker.sh images/recipes/base.sh | cksum | cut -d" " -f1)
INTERPRETER := $(CACHE)/test-interpreter-$(shell cat images/recipes/interpreter.sh images/recipes/interpreter/*.py images/recipes/base.sh | cksum | cut -d" " -f1)
BROWSER := $(CACHE)/test-browser-$(shell cat images/recipes/browser.sh images/recipes/browser/*.py images/recipes/base.sh | cksum | cut -d" " -f1)
NPM = PATH=$(CACHE)/test-tools/root/bin:$$PATH npm --prefix console
RUN = COPPICE_NODE_VMM=qemu env -u COPPICE_URL -u COPPICE_API_KEY $(DEBUG)/coppice run

# The path of the test or benchmark program of that name, from cargo's build messages.
built = $$(cargo build --locked --workspace $(2) --message-format json \
	| grep '"name":"$(1)"' | grep -o '"executable":"[^"]*' | cut -d'"' -f4)
SHORT := 1
BENCH := --release --bins --bench figures
ON_FIRECRACKER = $(if $(SHORT),COPPICE_TEST_SHORT=1) tests/with-kvm.sh $(DEBUG)/coppice $(call built,e2e,--all-targets)

.PHONY: console console-tools reference demo test test-full package test-package check-deploy lint bench fuzz build seed packages minio tools sdk component clients schemathesis stock bench-firecracker firecracker-lifecycle firecracker-gate

demo: seed
	tests/isolate.sh tests/demo.sh $(DEBUG)

# The short form leaves these out: each takes from half a minute to several, or needs a template that does.
SLOW := under_compose code_interpreter javascript_sdk first_generation inspects_self_check as_a_harness \
	a_published_server whatever_dies eight_rollouts a_racy_test shared_browser \
	real_tools_work thirty_two_forks the_disk_grows layouts_saved_images even_when_larger_than_ram \
	a_node_that_is_killed a_build_uses_an_upload a_counter_goes_on the_other_replica_finishes survive_a_migration \
	restart_one_at_a_time nothing_is_spent an_outage_stalls ten_times_more wrong_settings_are_named \
	schemathesis a_hostile_guest unsynced_writes names_move_at_once a_start_command_is_warm the_first_request_after rewriting_a_file at_work_take_turns

test: seed minio clients console-tools $(if $(SHORT),,stock schemathesis)
	tests/isolate.sh cargo test --locked --offline --workspace --lib --bins --tests -- $(if $(SHORT),$(addprefix --skip ,$(SLOW)))
	$(MAKE) --jobs 2 --output-sync firecracker-lifecycle firecracker-gate

# An emulated host has one CPU, so two of them share the cases.
firecracker-lifecycle:
	$(ON_FIRECRACKER) store::a_disk_only \
		$(if $(SHORT),lifecycle::the_first_command lifecycle::forks_carry lifecycle::rewind_brings restart::after_kill_9,lifecycle:: restart:: idling::the_ a_reproducible)

firecracker-gate:
	$(ON_FIRECRACKER) leaks:: volumes::forks diff::diff_lists gate::the_gate_adds gate::with_no_grant gate::a_granted_host gate::rewind_reports \
		$(if $(SHORT),,gate:: ingress::forward builds::equal self_test volumes:: store::rewriting pools::a_warm)

test-full:
	PROPTEST_CASES=2048 COPPICE_TEST_KILLS=200 COPPICE_TEST_SOAK_SECONDS=1800 COPPICE_TEST_GROUPS=64 COPPICE_TEST_DOWNLOAD_MIB=1024 $(MAKE) lint check-deploy demo test test-package SHORT=

# `make package BINARY=FILE` packages that program and the agent host beside it, and builds nothing.
BINARY :=
PACKAGE := $(CARGO_TARGET_DIR)/coppice.deb

package: packages
	$(if $(BINARY),,cargo build --locked --release --bin coppice --bin coppice-agent-host)
	deploy/package.sh $(or $(BINARY),$(RELEASE)/coppice) $(PACKAGE)

test-package: seed
	tests/packages.sh systemd
	$(MAKE) package BINARY=$(DEBUG)/coppice PACKAGE=$(DEBUG)/coppice.deb
	tests/package.sh $(DEBUG)/coppice.deb $(DEBUG)/examples/git-server

check-deploy:
	@tests/packages.sh systemd
	@deploy/tools.sh $(CACHE)/test-deploy
	tests/isolate.sh deploy/check.sh $(CACHE)/test-deploy

lint: tools sdk component console-tools
	cargo fmt --all --check
	$(NPM) run --silent check
	cargo clippy --locked --workspace --all-targets --features coppice-fuzz/libfuzzer-sys -- -D warnings
	$(CACHE)/test-tools/lint/bin/ruff check --no-cache tests bench images sdk agent-host
	cd sdk/python && $(CACHE)/test-sdk/env/bin/mypy --cache-dir $(CARGO_TARGET_DIR)/mypy
	PYTHONPATH=$(CACHE)/test-tools/lint /usr/bin/python3 -m mypy --strict --ignore-missing-imports --cache-dir /dev/null images/recipes/interpreter
	PYTHONPATH=$(CACHE)/test-tools/lint MYPYPATH=$(CACHE)/test-agents/bindings /usr/bin/python3 -m mypy --strict --follow-imports silent \
		--cache-dir /dev/null images/recipes/browser agent-host/examples
	shellcheck .ci/run tests/*.sh tests/tests/e2e/*/*.sh deploy/*.sh deploy/debian/p*
	shellcheck --shell=sh --exclude=SC2016 images/recipes/*.sh control-plane/src/api/e2b/*.sh

# The parts of the benchmark that have guests, and so run on both VMMs.
WITH_GUESTS := operations pools snapshots throughput memory neighbours
figures = $(call built,figures,$(BENCH))

bench: bench-firecracker minio tools component
	tests/packages.sh nginx-light mitmproxy wrk
	for part in $(WITH_GUESTS) gate sizes idling agents storage fleet; do tests/isolate.sh $(figures) $$part || exit; done

bench-firecracker: seed
	cargo build --locked --workspace $(BENCH)
	for part in $(WITH_GUESTS); do tests/with-kvm.sh $(RELEASE)/coppice $(figures) $$part || exit; done

# These flags are libFuzzer's coverage, which needs no nightly compiler.
COVERAGE := -Cpasses=sancov-module $(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
FUZZ := $(CARGO_TARGET_DIR)/fuzz
FUZZ_SECONDS := 60

fuzz: packages
	RUSTFLAGS='$(COVERAGE)' cargo build --locked --package coppice-fuzz --example libfuzzer --features libfuzzer-sys \
		--target x86_64-unknown-linux-gnu --target-dir $(FUZZ) --config 'profile.dev.package."*".opt-level=1'
	for name in link dns hello; do \
		mkdir -p $(FUZZ)/$$name && cd $(FUZZ)/$$name && FUZZ_TARGET=$$name \
			$(FUZZ)/x86_64-unknown-linux-gnu/debug/examples/libfuzzer -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_final_stats=1 . || exit; \
	done

build: packages
	cargo build --locked --workspace --all-targets

# Also fills the artefact cache, which takes the network that the tests themselves do not have.
seed: build
	rm -rf $(CARGO_TARGET_DIR)/seed
	$(RUN) --data-dir $(CARGO_TARGET_DIR)/seed -- true
	$(RUN) --data-dir $(CARGO_TARGET_DIR)/seed --memory 2g -- true

stock: $(DOCKER) $(INTERPRETER) $(BROWSER)

# These put a template's disk in the artefact cache, and keep it out of the store that every test server copies.
$(DOCKER): | build
	$(RUN) --data-dir $@.data --template docker -- docker version
	rm -rf $@.data && touch $@

$(INTERPRETER): | build
	$(RUN) --data-dir $@.data --template code-interpreter-v1 -- true
	rm -rf $@.data && touch $@

$(BROWSER): | build
	$(RUN) --data-dir $@.data --template browser -- true
	rm -rf $@.data && touch $@

# console/dist is committed, so only a change to the console needs these two.
console: console-tools
	$(NPM) run --silent build

console-tools: console/node_modules/.package-lock.json
	@tests/packages.sh chromium-headless-shell fonts-dejavu-core

console/node_modules/.package-lock.json: console/package-lock.json | tools
	$(NPM) ci --silent --no-audit --no-fund --ignore-scripts

reference: seed
	COPPICE_TEST_WRITE=1 tests/isolate.sh cargo test --locked --offline --workspace --bins --tests -- reference

component: packages
	@tests/agents.sh $(CACHE)/test-agents

sdk:
	@tests/python-sdk.sh $(CACHE)/test-sdk

schemathesis: sdk
	@[ -e $(CACHE)/test-schema ] || $(CACHE)/test-sdk/python/bin/python -m venv --without-pip $(CACHE)/test-schema
	@$(CACHE)/test-sdk/python/bin/uv pip install --quiet --python $(CACHE)/test-schema/bin/python schemathesis==4.32.5

clients: tools sdk component
	@tests/e2b-clients.sh $(CACHE)/test-e2b $(CACHE)/test-tools

packages:
	@tests/packages.sh

tools: packages
	@tests/tools.sh $(CACHE)/test-tools

minio: $(MINIO)/bin/minio

$(MINIO)/bin/minio:
	@command -v micromamba > /dev/null || { echo "the tests get MinIO from conda-forge; install micromamba"; exit 1; }
	micromamba create --yes --quiet --prefix $(MINIO) --override-channels --channel conda-forge minio-server
