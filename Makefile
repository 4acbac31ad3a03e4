# Each target installs what it needs. docs/testing.md describes them.
SCRIPTS = $(shell grep -rlE '^.(!.*sh$$| shellcheck shell)' .ci ci bench/scripts tests/seventh-policy tests/lab)
BACKENDS = type1 iommufd type1 iommufd type1 iommufd
# Tests that need what only their own targets make.
APART = --skip ::own_kernels:: --skip ::selftests::
CLIPPY = cargo clippy --locked --workspace --features ringfence-fuzz/entry

demo:
	@ci/lab/lab demo

demo-density:
	@ci/lab/lab run standard bench density --chart density.svg
	@echo "The chart is target/lab/density.svg"

# Making the lab's root is mostly waiting, and its tests leave a core idle. So other work goes on beside both.
test:
	@ci/install-tools --prometheus
	@ci/lab/make-root & ci/lab/stage --programs-only; built=$$?; wait $$! && exit $$built
	@nice $(MAKE) checks-without-deadlines >target/checks.log 2>&1 & $(MAKE) test-lab; tested=$$?; \
		wait $$!; checked=$$?; cat target/checks.log; exit $$((tested || checked))
	@$(MAKE) test-meter
	cargo test --locked --workspace

checks-without-deadlines: lint test-frontend
	cargo test --locked --workspace --no-run

lint: tools
	cargo fmt --all --check
	@# A macro declares these modules, so cargo does not find them.
	rustfmt --edition 2024 --check policies/src/catalog/*.rs
	$(CLIPPY) --all-targets -- -D warnings
	@# --all-targets leaves out a test that plain `cargo test` does not run.
	$(CLIPPY) --test lab -- -D warnings
	shellcheck -x $(SCRIPTS)
	ci/check-layers
	ci/lab/checkpatch

test-unit: test-frontend
	@ci/install-tools --prometheus
	cargo test --locked --workspace

test-frontend: tools
	$(MAKE) -s -j$$(nproc) -C guest-driver/user test

test-lab: target/lab/released
	@ci/lab/lab test $(TEST) --skip ::long:: $(APART)

# The frontend of the last release, which guests may still have.
target/lab/released:
	mkdir -p $(@D)
	git archive --prefix=$(@F)/ 665d712:guest-driver | tar -x -C $(@D)

test-long: tools target/lab/released
	$(MAKE) -s -j$$(nproc) -C guest-driver/user test SEEDS=128
	@LAB_DEADLINE=10800 ci/lab/lab test ::long::

test-seventh-policy:
	@tests/seventh-policy/run $(TEST)

test-external: target/lab/released
	$(if $(CLOUD_HYPERVISOR),,$(error set CLOUD_HYPERVISOR to a cloud-hypervisor binary))
	$(if $(KVM_UNIT_TESTS),,$(error set KVM_UNIT_TESTS to a built checkout of kvm-unit-tests))
	$(if $(CLOUDHV_FIRMWARE),,$(error set CLOUDHV_FIRMWARE to the file CLOUDHV.fd of edk2))
	@ci/lab/lab test external:: failing_calls::long::hot_add:: ::on_cloud_hypervisor wide_host:: fleet_host:: cluster_host::
	@LAB_ENGINE=cloud-hypervisor LAB_DEADLINE=14400 ci/lab/lab test any_engine:: $(APART)

test-guest-kernels:
	@LAB_KERNEL=monolithic ci/lab/kernel/make-kernel
	@LAB_KERNEL=stock-built-in ci/lab/lab test ::own_kernels::

test-selftests:
	@ci/lab/make-newest-root
	@ci/lab/stage-newest
	@LAB_DEADLINE=28800 ci/lab/lab test ::selftests::$(TEST)

test-installed: deb
	@ci/lab/lab prepare
	@ci/lab/install-debs
	@ci/lab/prepare-first-guest
	@[ "$(TEST)" = coming-back ] || LAB_DEADLINE=3600 ci/lab/lab run standard installed $(TEST)
	@[ "$(or $(TEST),coming-back)" != coming-back ] || ci/lab/lab run narrow installed coming-back

test-debug-kernel: target/lab/released
	@LAB_KERNEL=debug LAB_DEADLINE=28800 ci/lab/lab test $(or $(TEST),any_engine:: bare_metal:: probing:: stock_driver::) \
		$(APART)

soak:
	@LAB_DEADLINE=$$((60 * $(or $(MINUTES),30) + 1800)) ci/lab/lab run standard \
		env LAB_ENGINE=$(or $(LAB_ENGINE),embedded) soak --minutes $(or $(MINUTES),30) $(if $(SEED),--seed $(SEED))

fuzz: tools
	@ci/fuzz $(or $(DURATION),1200) $(TARGET)

deb: tools
	@ci/packaging/make-debs

shell:
	@ci/lab/lab shell $(LAB_HOST)

meter:
	@bench/scripts/run meter

test-meter:
	@NICS=igb FLAGS='--only direct-map,ballast --workloads rr-1' QUICK= BASE= RESULTS=target/meter-proof LAB_DEADLINE=900 \
		bench/scripts/run meter
	@target/lab/bin/bench prove target/meter-proof/igb.json

bench:
	@bench/scripts/run time

bench-operating:
	@ci/lab/lab run standard bench operating

bench-moving:
	@LAB_DEADLINE=7200 ci/lab/lab run moving bench moving $(FLAGS)

bench-copies: tools
	@cargo run --release --locked -q -p ringfence-bench copies

bench-host-iommu:
	@LAB_KERNEL=plain ci/lab/lab run standard bash -c 'for backend in $(BACKENDS); do \
		ringfence host probe 00:05.0 --host-iommu $$backend; done'

bench-allocators bench-frontend: tools
	@$(MAKE) -s -C bench/native $(@:bench-%=%)

tools:
	@ci/install-tools

.PHONY: demo demo-density test checks-without-deadlines lint test-unit test-frontend test-lab test-long test-seventh-policy test-external test-installed test-debug-kernel
.PHONY: test-guest-kernels test-selftests soak fuzz deb shell meter test-meter bench bench-operating bench-moving bench-copies bench-host-iommu bench-allocators bench-frontend tools
.NOTPARALLEL:
