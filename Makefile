# Each target installs what it needs. docs/testing.md describes them.
SCRIPTS = $(shell grep -rlE '^.(!.*sh$$| shellcheck shell)' .ci ci)

demo:
	@ci/lab/lab demo

test: lint test-unit test-lab

lint: tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck -x $(SCRIPTS)

test-unit: tools
	cargo test --locked
	$(MAKE) -C guest-driver/user test

test-lab:
	@ci/lab/lab test $(TEST)

shell:
	@ci/lab/lab shell $(LAB_HOST)

bench-allocators: tools
	@$(MAKE) -s -C guest-driver/user bench

tools:
	@ci/install-tools

.PHONY: demo test lint test-unit test-lab shell bench-allocators tools
.NOTPARALLEL:
