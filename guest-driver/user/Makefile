# SPDX-License-Identifier: GPL-2.0
# Builds the module's core/ in user space, and tests it under sanitizers.
OUT ?= ../../target/guest-user
FIRST_SEED ?= 1
SEEDS ?= 32

CFLAGS := -std=gnu11 -g -pthread -Wall -Werror
CORE := $(wildcard ../core/*.c ../core/*/*.c) port.c tokens.c
COMMON := $(CORE) model_host.c
HEADERS := $(wildcard *.h ../core/*.h ../core/*/*.h ../include/*.h)
SANITIZE_asan-ubsan := address,undefined
SANITIZE_tsan := thread

test: $(foreach program,pages bytes sockets,test-$(program)-asan-ubsan test-$(program)-tsan)

# Older sanitizers crash at random where the kernel randomizes addresses widely.
test-%: $(OUT)/%
	ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1 \
		TSAN_OPTIONS=halt_on_error=1:abort_on_error=1 setarch -R $< $(FIRST_SEED) $(SEEDS)

SANITIZED = $(CC) $(CFLAGS) -O1 -fsanitize=$(SANITIZE_$*) -fno-sanitize-recover=all -o $@ $(filter %.c,$^)

$(OUT)/pages-%: page_properties.c seeds.c $(COMMON) $(HEADERS) | $(OUT)
	$(SANITIZED)

$(OUT)/bytes-%: byte_properties.c seeds.c $(COMMON) $(HEADERS) | $(OUT)
	$(SANITIZED)

$(OUT)/sockets-%: socket_properties.c seeds.c $(COMMON) $(HEADERS) | $(OUT)
	$(SANITIZED)

$(OUT):
	mkdir -p $@

.PHONY: test
.SECONDARY:
