/* A virtio-iommu driver that sends exactly what a test says. Requests return their status. */
#pragma once

#include <linux/virtio_iommu.h>
#include <ringfence_protocol.h>

#include "machine.h"

#define READ VIRTIO_IOMMU_MAP_F_READ
#define WRITE VIRTIO_IOMMU_MAP_F_WRITE
#define STATUS(name) VIRTIO_IOMMU_S_##name
#define NO_REPLY (-1)

extern volatile struct virtio_iommu_config *iommu_config;
/* What preceded the last reply's tail. */
extern uint8_t iommu_reply[];

/* Resets the device, accepts its standard features and `more`, and sends requests on `queue`. */
void iommu_start(uint32_t more, uint16_t queue);
void iommu_reset(void);

int iommu_request(const void *request, size_t size, size_t reply_size);
int iommu_attach(uint32_t domain, uint32_t endpoint, uint32_t flags);
int iommu_detach(uint32_t domain, uint32_t endpoint);
int iommu_map(uint32_t domain, uint64_t address, uint64_t size, uint64_t phys, uint32_t flags);
int iommu_unmap(uint32_t domain, uint64_t address, uint64_t size);
int iommu_probe(uint32_t endpoint);
