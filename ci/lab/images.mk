# What the lab's machines boot. Runs in the lab's root, from the top of the repository.
KDIR := $(wildcard /lib/modules/*/build)
SHARE := target/lab
MODULES := guest-driver/ringfence.ko tests/edu-driver/edu.ko
RELEASED := $(SHARE)/released/ringfence.ko

NETWORK := igb $(CURDIR)/ci/lab/guest-net-up /usr/bin/socat /usr/sbin/ethtool
GUEST := $(MODULES) $(NETWORK) igbvf e1000e vmxnet3 virtio_iommu virtio_balloon virtio_blk virtio_net nvme netconsole pvpanic_mmio pvpanic_pci
TUNNELS := tls wireguard esp4 xfrm_user gcm ctr ghash_generic seqiv sch_ingress cls_u32 act_mirred
DPDK := /usr/bin/dpdk-testpmd $(foreach driver,net_e1000 mempool_ring, \
	$(wildcard /usr/lib/*/dpdk/pmds-*/librte_$(driver).so.*.*))

all: $(SHARE)/host.cpio $(SHARE)/guest.cpio $(SHARE)/disk-root.cpio $(SHARE)/user-drivers.cpio
all: $(SHARE)/devices.cpio $(SHARE)/life.cpio $(SHARE)/tunnels.cpio $(SHARE)/deliver-once.so $(SHARE)/edu.ko
	$(MAKE) -C tests/bare-metal OUT=$(CURDIR)/$(SHARE)/bare-metal

all: $(if $(wildcard $(SHARE)/released),$(SHARE)/released.cpio)
all: $(SHARE)/false-version.checked

$(SHARE)/host.cpio: ci/lab/host-init always
	ci/lab/make-initramfs $@ $< virtio_blk crc32c_generic ext4 9pnet_virtio 9p virtio_console overlay

$(SHARE)/guest.cpio: ci/lab/guest-init $(MODULES)
	ci/lab/make-initramfs $@ $< $(GUEST)

$(SHARE)/disk-root.cpio: ci/lab/guest-init guest-driver/ringfence.ko
	ci/lab/make-initramfs $@ $< guest-driver/ringfence.ko virtio_blk nvme crc32c_generic ext4 button evdev

$(SHARE)/released.cpio: ci/lab/guest-init $(RELEASED) tests/edu-driver/edu.ko always
	ci/lab/make-initramfs $@ $< $(RELEASED) tests/edu-driver/edu.ko $(NETWORK)

$(SHARE)/user-drivers.cpio: ci/lab/guest-init $(MODULES) always
	ci/lab/make-initramfs $@ $< $(GUEST) $(DPDK) vfio_pci vfio_iommu_type1 uio_pci_generic \
		$(CURDIR)/$(SHARE)/bin/ringfence $(CURDIR)/$(SHARE)/bin/user-edu

$(SHARE)/devices.cpio: ci/lab/guest-init $(MODULES)
	ci/lab/make-initramfs $@ $< $(GUEST) e1000 8139cp pcnet32 ahci sd_mod xhci_pci usb_storage megaraid_sas

# With a kernel and an initramfs for kexec.
$(SHARE)/life.cpio: ci/lab/guest-init $(SHARE)/guest.cpio $(SHARE)/reflect.o
	ci/lab/make-initramfs $@ $< $(GUEST) ahci sd_mod bonding 8021q /usr/sbin/kexec /usr/sbin/ip /usr/sbin/blkdiscard \
		/boot/bzImage $(addprefix $(CURDIR)/,$(wordlist 2,3,$^))

$(SHARE)/tunnels.cpio: ci/lab/guest-init $(MODULES) always
	ci/lab/make-initramfs $@ $< $(GUEST) $(TUNNELS) /usr/sbin/ip /usr/sbin/tc /usr/bin/wg $(CURDIR)/$(SHARE)/bin/guest-sockets

$(SHARE)/reflect.o: tests/xdp/reflect.c
	bpf-gcc -O2 -Wall -Werror -mcpu=v1 -c -o $@ $<

$(SHARE)/edu.ko: tests/edu-driver/edu.ko
	strip --strip-debug -o $@ $<

$(SHARE)/deliver-once.so: ci/lab/deliver-once.c
	gcc -O2 -Wall -Wextra -Werror -shared -fPIC -o $@ $<

$(SHARE)/false-version.checked: ci/lab/check-false-version $(addprefix guest-driver/,Kbuild kernel/compat.h kernel/memory/compat_balloon.h kernel/probes.c) \
		| guest-driver/ringfence.ko
	+$< $(KDIR)
	touch $@

# Every build is checked, by sparse too, and any warning fails it.
%.ko: always
	$(MAKE) -C $(KDIR) M=$(CURDIR)/$(@D) W=1 C=1 KCFLAGS=-Werror CF=-Wsparse-error modules

.PHONY: all always
.DELETE_ON_ERROR:
.SECONDARY:
