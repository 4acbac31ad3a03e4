# SPDX-License-Identifier: GPL-2.0
KDIR ?= /lib/modules/$(shell uname -r)/build

modules clean:
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@

install: modules
	$(MAKE) -C $(KDIR) M=$(CURDIR) modules_install
	install -D -m 644 ringfence.conf $(INSTALL_MOD_PATH)/etc/modprobe.d/ringfence.conf
	install -D -m 644 -t $(INSTALL_MOD_PATH)/usr/lib/udev/rules.d 79-ringfence.rules

# KDIR is a configured source tree here. Beside the virtio drivers, the frontend starts ahead of
# Linux's own virtio-iommu driver, and of every driver of a NIC or a disk.
VIRTIO = $(KDIR)/drivers/virtio
add_line = grep -qxF '$1' $(VIRTIO)/$2 || echo '$1' >>$(VIRTIO)/$2

built-in:
	@test -e $(VIRTIO)/virtio.c || { echo "KDIR must name a tree of Linux's source"; false; }
	rm -rf $(VIRTIO)/ringfence
	mkdir $(VIRTIO)/ringfence
	cp --parents Kbuild Kconfig $$(find core include kernel -name '*.[ch]') $(VIRTIO)/ringfence
	cp ringfence.config $(KDIR)/kernel/configs
	$(call add_line,source "drivers/virtio/ringfence/Kconfig",Kconfig)
	$(call add_line,obj-$$(CONFIG_RINGFENCE) += ringfence/,Makefile)
	$(MAKE) -C $(KDIR) ringfence.config
	@grep -qx CONFIG_RINGFENCE=y $(or $(O),$(KDIR))/.config || { echo "this kernel does not meet the needs in Kconfig"; false; }

.PHONY: modules clean install built-in
