#define VIRTIO_RING_NO_LEGACY
#include <linux/virtio_config.h>
#include <linux/virtio_pci.h>
#include <linux/virtio_ring.h>

#include "iommu.h"
#include "pci.h"

#define QUEUE_SIZE 2

volatile struct virtio_iommu_config *iommu_config;
uint8_t iommu_reply[PAGE];

static volatile struct virtio_pci_common_cfg *common;
static uint16_t doorbell_port, queue_index;

static volatile struct vring_desc descriptors[QUEUE_SIZE] PAGE_ALIGNED;
static volatile struct {
	uint16_t flags, index, ring[QUEUE_SIZE];
} available;
static volatile struct {
	uint16_t flags, index;
	struct vring_used_elem ring[QUEUE_SIZE];
} used;

/* The offset of the virtio capability of this kind. */
static uint32_t capability(uint32_t function, uint8_t kind)
{
	uint32_t at = pci_read(function, PCI_CAPABILITY_LIST) & 0xfc, head;

	while (head = pci_read(function, at), (uint8_t)head != PCI_CAP_ID_VNDR || head >> 24 != kind)
		at = head >> 8 & 0xfc;
	return at;
}

static void *structure(uint32_t function, uint8_t kind)
{
	uint32_t at = capability(function, kind);

	return (void *)(pci_bar(function, pci_read(function, at + VIRTIO_PCI_CAP_BAR) & 0xff) +
			pci_read(function, at + VIRTIO_PCI_CAP_OFFSET));
}

void iommu_reset(void)
{
	common->device_status = 0;
}

void iommu_start(uint32_t more, uint16_t queue)
{
	uint32_t function = pci_find(0x1af4, 0x1040 + 23, 0);
	uint32_t stride = pci_read(function, capability(function, VIRTIO_PCI_CAP_NOTIFY_CFG) +
					     VIRTIO_PCI_NOTIFY_CAP_MULT);

	pci_enable(function);
	common = structure(function, VIRTIO_PCI_CAP_COMMON_CFG);
	iommu_config = structure(function, VIRTIO_PCI_CAP_DEVICE_CFG);
	iommu_reset();
	common->device_status = VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER;
	common->guest_feature = (common->device_feature & 0xff) | more;
	common->guest_feature_select = 1;
	common->guest_feature = 1U << (VIRTIO_F_VERSION_1 - 32);
	common->device_status |= VIRTIO_CONFIG_S_FEATURES_OK;

	available.index = used.index = 0;
	common->queue_select = queue_index = queue;
	common->queue_size = QUEUE_SIZE;
	common->queue_desc_lo = PHYS(descriptors);
	common->queue_avail_lo = PHYS(&available);
	common->queue_used_lo = PHYS(&used);
	common->queue_enable = 1;
	doorbell_port = PHYS(structure(function, VIRTIO_PCI_CAP_NOTIFY_CFG)) +
			common->queue_notify_off * stride;
	common->device_status |= VIRTIO_CONFIG_S_DRIVER_OK;
}

int iommu_request(const void *request, size_t size, size_t reply_size)
{
	uint16_t turn = available.index;

	descriptors[0] = (struct vring_desc) { PHYS(request), size, VRING_DESC_F_NEXT, 1 };
	descriptors[1] = (struct vring_desc) {
		PHYS(iommu_reply), reply_size + sizeof(struct virtio_iommu_req_tail),
		VRING_DESC_F_WRITE, 0
	};
	barrier();
	available.index = turn + 1;
	outw(doorbell_port, queue_index);
	while (used.index == turn)
		;
	barrier();
	return used.ring[turn % QUEUE_SIZE].len ? iommu_reply[reply_size] : NO_REPLY;
}

#define SEND(request) iommu_request(&request, offsetof(typeof(request), tail), 0)

int iommu_attach(uint32_t domain, uint32_t endpoint, uint32_t flags)
{
	struct virtio_iommu_req_attach request = {
		.head.type = VIRTIO_IOMMU_T_ATTACH,
		.domain = domain, .endpoint = endpoint, .flags = flags,
	};

	return SEND(request);
}

int iommu_detach(uint32_t domain, uint32_t endpoint)
{
	struct virtio_iommu_req_detach request = {
		.head.type = VIRTIO_IOMMU_T_DETACH, .domain = domain, .endpoint = endpoint,
	};

	return SEND(request);
}

int iommu_map(uint32_t domain, uint64_t address, uint64_t size, uint64_t phys, uint32_t flags)
{
	struct virtio_iommu_req_map request = {
		.head.type = VIRTIO_IOMMU_T_MAP, .domain = domain, .virt_start = address,
		.virt_end = address + size - 1, .phys_start = phys, .flags = flags,
	};

	return SEND(request);
}

int iommu_unmap(uint32_t domain, uint64_t address, uint64_t size)
{
	struct virtio_iommu_req_unmap request = {
		.head.type = VIRTIO_IOMMU_T_UNMAP, .domain = domain,
		.virt_start = address, .virt_end = address + size - 1,
	};

	return SEND(request);
}

int iommu_probe(uint32_t endpoint)
{
	struct virtio_iommu_req_probe request = {
		.head.type = VIRTIO_IOMMU_T_PROBE, .endpoint = endpoint,
	};

	return iommu_request(&request, sizeof(request), iommu_config->probe_size);
}
