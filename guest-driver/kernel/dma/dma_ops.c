// SPDX-License-Identifier: GPL-2.0
/* The DMA API of a protected device, for the buffers that its driver brings. */
#include <linux/scatterlist.h>

#include "mapping.h"

#define SEGMENTS_ON_STACK 16
#define PLAIN_ATTRIBUTES (DMA_ATTR_SKIP_CPU_SYNC | DMA_ATTR_WEAK_ORDERING | DMA_ATTR_NO_WARN)
/* 16 MiB. Below that the arena has too few addresses to be of use. */
#define MIN_DMA_MASK DMA_BIT_MASK(24)

void rf_log_failure(struct device *dev)
{
	static const char *const causes[] = {
		[RF_LACKS_POLICY] = "no policy is in force for it",
		[RF_LACKS_ADDRESSES] = "the addresses within its DMA mask are used up",
		[RF_LACKS_MEMORY] = "the guest's memory is short",
		[RF_LACKS_ROOM] = "the host's limits leave no room; raise its max_pinned, memlock or dma_entry_limit",
		[RF_LACKS_CONSENT] = "the host refused it, and the tenant's log says why",
	};

	dev_err_ratelimited(dev, "ringfence cannot map a buffer: %s\n",
			    causes[READ_ONCE(domain_of(dev)->lack)]);
}

static noinline dma_addr_t refuse_device_memory(struct device *dev)
{
	dev_err_ratelimited(dev, "ringfence cannot map a buffer: it is a device's memory, and the host maps only RAM\n");
	return DMA_MAPPING_ERROR;
}

#ifdef RF_HAS_MAP_RESOURCE
static dma_addr_t rf_map_resource(struct device *dev, phys_addr_t phys, size_t size,
				  enum dma_data_direction direction, unsigned long attrs)
{
	return refuse_device_memory(dev);
}

#define RESOURCE_MEMBER .map_resource = rf_map_resource,
#else
#define RESOURCE_MEMBER
#endif

/* A section of RCU without the two calls of rcu_read_lock(), unless locks sleep on this kernel. */
static __always_inline void begin_brief_read(void)
{
	if (IS_ENABLED(CONFIG_PREEMPT_RT))
		rcu_read_lock();
	else
		rcu_read_lock_sched();
}

static __always_inline void end_brief_read(void)
{
	if (IS_ENABLED(CONFIG_PREEMPT_RT))
		rcu_read_unlock();
	else
		rcu_read_unlock_sched();
}

static __always_inline void sync(struct device *dev, u64 address, u64 size, bool for_cpu)
{
	struct rf_domain *domain = domain_of(dev);

	/* A newer Linux has seen to that. */
	if (!IS_ENABLED(CONFIG_DMA_NEED_SYNC) && !READ_ONCE(domain->needs_sync))
		return;
	begin_brief_read();
	if (for_cpu)
		rf_sync_for_cpu(domain, address, size);
	else
		rf_sync_for_device(domain, address, size);
	end_brief_read();
}

static noinline dma_addr_t map_by_request(struct device *dev, u64 phys, size_t size,
					  enum dma_data_direction direction, unsigned long attrs)
{
	struct rf_segment segment = { .phys = phys, .size = size };
	struct rf_map_request request = request_for(dev, &segment, 1, direction, attrs);

	if (rf_is_device_memory(attrs))
		return refuse_device_memory(dev);
	return map(dev, &request) ? DMA_MAPPING_ERROR : segment.address;
}

static bool is_plain(struct device *dev, unsigned long attrs)
{
	return !(attrs & ~PLAIN_ATTRIBUTES) && !dma_get_min_align_mask(dev) && !dev->bus_dma_limit;
}

dma_addr_t rf_map_page(struct device *dev, RF_BUFFER, size_t size,
		       enum dma_data_direction direction, unsigned long attrs)
{
	const struct rf_setup *setup;
	u64 address;

	begin_brief_read();
	setup = smp_load_acquire(&domain_of(dev)->setup);
	if (unlikely(!setup || !is_plain(dev, attrs) || rf_must_wake_syncs(dev, access_for(direction)))) {
		end_brief_read();
		return map_by_request(dev, rf_buffer_phys(), size, direction, attrs);
	}
	address = setup->map_plain(setup->stores, rf_buffer_phys(), size, access_for(direction),
				   to_pci_dev(dev)->dma_mask, traits_for(dev, attrs));
	end_brief_read();
	if (likely(address))
		return address;
	rf_log_failure(dev);
	return DMA_MAPPING_ERROR;
}

void rf_unmap_page(struct device *dev, dma_addr_t address, size_t size,
		   enum dma_data_direction direction, unsigned long attrs)
{
	/* e1000e and igbvf unmap a receive buffer even if its map failed. */
	if (unlikely(address == DMA_MAPPING_ERROR))
		return;
	begin_brief_read();
	rf_unmap_one(domain_of(dev), address, size, attrs & DMA_ATTR_SKIP_CPU_SYNC);
	end_brief_read();
}

/* Interrupts are off for one batch at a time. */
static void rf_unmap_sg(struct device *dev, struct scatterlist *list, int count,
			enum dma_data_direction direction, unsigned long attrs)
{
	struct rf_txn txn = { .domain = domain_of(dev) };

	while (count) {
		rcu_read_lock();
		for (int i = 0; i < RINGFENCE_BATCH_MAX && count; i++, count--, list = sg_next(list))
			rf_unmap(&txn, sg_dma_address(list), sg_dma_len(list),
				 attrs & DMA_ATTR_SKIP_CPU_SYNC);
		rf_txn_end(&txn);
		rcu_read_unlock();
	}
}

/* Maps as many entries as the request has segments, and moves past them. */
static int map_entries(struct device *dev, struct scatterlist **next, struct rf_map_request *request)
{
	struct rf_segment *segments = request->segments;
	struct scatterlist *sg;
	int i, error;

	for_each_sg(*next, sg, request->count, i)
		segments[i] = (struct rf_segment) { .phys = sg_phys(sg), .size = sg->length };
	error = map(dev, request);
	if (error)
		return error;
	for_each_sg(*next, sg, request->count, i) {
		sg_dma_address(sg) = segments[i].address;
		sg_dma_len(sg) = sg->length;
	}
	*next = sg;
	return 0;
}

/* A registration has millions of entries, so a list is mapped a batch at a time. */
static int rf_map_sg(struct device *dev, struct scatterlist *list, int count,
		     enum dma_data_direction direction, unsigned long attrs)
{
	struct rf_segment on_stack[SEGMENTS_ON_STACK], *allocated = NULL;
	int room = min(count, RINGFENCE_BATCH_MAX), done, error = 0;
	struct scatterlist *next = list;
	struct rf_map_request request;

	if (room > SEGMENTS_ON_STACK)
		allocated = kmalloc_array(room, sizeof(*allocated), GFP_ATOMIC | __GFP_NOWARN);
	room = allocated ? room : SEGMENTS_ON_STACK;
	request = request_for(dev, allocated ?: on_stack, 0, direction, attrs);
	request.is_list = true;
	for (done = 0; done < count; done += request.count) {
		request.count = min(count - done, room);
		error = map_entries(dev, &next, &request);
		if (error)
			break;
	}
	if (error)
		rf_unmap_sg(dev, list, done, direction, attrs | DMA_ATTR_SKIP_CPU_SYNC);
	kfree(allocated);
	return error ?: count;
}

static void rf_sync_single_for_cpu(struct device *dev, dma_addr_t address, size_t size,
				   enum dma_data_direction direction)
{
	sync(dev, address, size, true);
}

static void rf_sync_single_for_device(struct device *dev, dma_addr_t address, size_t size,
				      enum dma_data_direction direction)
{
	if (direction != DMA_FROM_DEVICE || READ_ONCE(domain_of(dev)->syncs_reposts))
		sync(dev, address, size, false);
}

static void rf_sync_sg_for_cpu(struct device *dev, struct scatterlist *list, int count,
			       enum dma_data_direction direction)
{
	struct scatterlist *sg;
	int i;

	for_each_sg(list, sg, count, i)
		sync(dev, sg_dma_address(sg), sg_dma_len(sg), true);
}

static void rf_sync_sg_for_device(struct device *dev, struct scatterlist *list, int count,
				  enum dma_data_direction direction)
{
	struct scatterlist *sg;
	int i;

	for_each_sg(list, sg, count, i)
		sync(dev, sg_dma_address(sg), sg_dma_len(sg), false);
}

static int rf_dma_supported(struct device *dev, u64 mask)
{
	return mask >= MIN_DMA_MASK;
}

/* Drivers ask once, so these two hold under every policy. */
static size_t rf_opt_mapping_size(void)
{
	return RF_DISK_SEGMENT_BYTES;
}

static size_t rf_max_mapping_size(struct device *dev)
{
	/* NVMe asks only for this in 6.1. It is the one disk whose segments can outgrow the spares. */
	if (rf_copied_kinds(device_of(dev)->traits) & RINGFENCE_KIND_READS && dma_get_min_align_mask(dev))
		return RF_DISK_SEGMENT_BYTES;
	/* The arena's ranges are aligned, its first page is withheld, and MSIs take some of its last. */
	return min_t(u64, mask_of(dev), U32_MAX) / 4 + 1;
}

#define DMA_OPS(map_one, unmap_one) { \
	.rf_map_op = map_one, \
	.rf_unmap_op = unmap_one, \
	RESOURCE_MEMBER \
	.map_sg = rf_map_sg, \
	.unmap_sg = rf_unmap_sg, \
	.alloc = rf_alloc, \
	.free = rf_free, \
	.alloc_pages_op = rf_alloc_pages, \
	.free_pages = rf_free_pages, \
	.mmap = rf_mmap, \
	.get_sgtable = rf_get_sgtable, \
	.sync_single_for_cpu = rf_sync_single_for_cpu, \
	.sync_single_for_device = rf_sync_single_for_device, \
	.sync_sg_for_cpu = rf_sync_sg_for_cpu, \
	.sync_sg_for_device = rf_sync_sg_for_device, \
	.dma_supported = rf_dma_supported, \
	.opt_mapping_size = rf_opt_mapping_size, \
	.max_mapping_size = rf_max_mapping_size, \
}

const struct dma_map_ops rf_dma_ops = DMA_OPS(rf_map_page, rf_unmap_page);
const struct dma_map_ops rf_forgetful_ops = DMA_OPS(rf_map_and_tag, rf_unmap_tagged);
