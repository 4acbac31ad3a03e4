# Each target installs what it needs. docs/testing.md describes them.
SCRIPTS = $(shell grep -rlE '^.(!.*sh$$| shellcheck shell)' .ci ci)

demo:
	@ci/lab/lab demo

test: lint test-unit test-lab

lint: tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck -x $(SCRIPTS)

test-unit:
	@ci/install-tools --prometheus
	cargo test --locked
	$(MAKE) -C guest-driver/user test

test-lab:
	@ci/lab/lab test $(TEST)

test-external:
	$(if $(CLOUD_HYPERVISOR),,$(error set CLOUD_HYPERVISOR to a cloud-hypervisor binary))
	$(if $(KVM_UNIT_TESTS),,$(error set KVM_UNIT_TESTS to a built checkout of kvm-unit-tests))
	@ci/lab/lab test external::
	@LAB_ENGINE=cloud-hypervisor ci/lab/lab test any_engine::

test-installed: deb
	@ci/lab/install-debs
	@ci/lab/lab run standard installed

deb: tools
	@ci/packaging/make-debs

shell:
	@ci/lab/lab shell $(LAB_HOST)

bench-persistent:
	@ci/lab/lab run standard bench-persistent

bench-exits:
	@ci/lab/lab run standard bench-exits $(POLICIES)

bench-operating:
	@ci/lab/lab run standard bench-operating

bench-allocators: tools
	@$(MAKE) -s -C guest-driver/user bench

tools:
	@ci/install-tools

.PHONY: demo test lint test-unit test-lab test-external test-installed deb shell bench-persistent bench-exits bench-operating bench-allocators tools
.NOTPARALLEL:
