# Builds each test as OUT/<name>.flat: a 32-bit multiboot ELF file.
OUT ?= ../../target/lab/bare-metal
CFLAGS := -m32 -O1 -Wall -Wextra -Werror -ffreestanding -fno-pic -fno-stack-protector \
	-mgeneral-regs-only -fno-asynchronous-unwind-tables \
	-I/usr/include/x86_64-linux-gnu -I../../guest-driver/include
LDFLAGS := -nostdlib -static -no-pie -Wl,-T,lib/flat.lds,--build-id=none,--no-warn-rwx-segments

all: $(patsubst %.c,$(OUT)/%.flat,$(wildcard *.c)) $(OUT)/unittests.cfg

$(OUT)/%.flat: %.c $(wildcard lib/* ../../guest-driver/include/*) | $(OUT)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $< $(wildcard lib/*.c lib/*.S)

$(OUT)/unittests.cfg: unittests.cfg | $(OUT)
	cp $< $@

$(OUT):
	mkdir -p $@

.PHONY: all
