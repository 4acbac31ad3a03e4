# What the benchmark's guests boot. Runs in the lab's root, from the top of the repository.
include ci/lab/images.mk

TOOLS := /cache/bench-tools/usr
FRONTEND ?= guest-driver/ringfence.ko

# The meter reads the modules' symbols from the unpacked copy.
$(SHARE)/bench.cpio: ci/lab/guest-init $(FRONTEND) bench/ballast/ballast.ko always
	LD_LIBRARY_PATH=$(TOOLS)/lib/x86_64-linux-gnu ci/lab/make-initramfs $@ $< $(filter %.ko,$^) \
		igb e1000e nvme $(DRIVER) virtio_iommu vfio_pci vfio_iommu_type1 \
		$(addprefix $(CURDIR)/,ci/lab/guest-net-up bench/scripts/guest-serve $(SHARE)/bin/bench) /usr/sbin/ethtool /usr/bin/chrt /usr/bin/socat \
		$(addprefix $(TOOLS)/,bin/netserver bin/memcached sbin/nginx sbin/kamailio)
	rm -rf $(SHARE)/bench-guest
	mkdir $(SHARE)/bench-guest
	cpio --quiet -id -D $(SHARE)/bench-guest '*.ko' <$@
