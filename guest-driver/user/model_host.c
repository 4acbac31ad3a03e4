// SPDX-License-Identifier: GPL-2.0
#include <pthread.h>

#include "../core/link.h"
#include "model_host.h"

#define BUCKETS 4093

struct entry {
	struct entry *next;
	u64 io_page, pfn;
	u32 access;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
	struct rf_space space;
	u64 ram_pages, pages, max_pages, all_ram_page;
	u32 (*aliases)[RF_ACCESS_KINDS];
	struct entry *buckets[BUCKETS];
} host;

static struct entry **find(u64 io_page)
{
	struct entry **slot = &host.buckets[io_page % BUCKETS];

	while (*slot && (*slot)->io_page != io_page)
		slot = &(*slot)->next;
	return slot;
}

static bool map(u64 io_page, u64 pfn, u32 pages, u32 access)
{
	check(rf_space_usable(&host.space, io_page, io_page + pages - 1));
	check(pfn + pages <= host.ram_pages);
	if (host.pages + pages > host.max_pages)
		return false;
	for (u32 i = 0; i < pages; i++) {
		struct entry **slot = find(io_page + i);
		bool reused_before_its_flush = *slot;

		check(!reused_before_its_flush);
		*slot = kzalloc(sizeof(**slot), GFP_KERNEL);
		**slot = (struct entry) { .io_page = io_page + i, .pfn = pfn + i, .access = access };
		host.aliases[pfn + i][access - 1]++;
		host.pages++;
	}
	return true;
}

static void unmap(u64 io_page, u32 pages)
{
	while (pages--) {
		struct entry **slot = find(io_page + pages), *entry = *slot;

		if (!entry)
			continue;
		*slot = entry->next;
		host.aliases[entry->pfn][entry->access - 1]--;
		host.pages--;
		free(entry);
	}
}

void rf_host_submit(struct rf_lane *lane)
{
	u32 done;

	lockdep_assert_held(&lane->lock);
	/* An exit takes time, in which other CPUs run. */
	sched_yield();
	pthread_mutex_lock(&lock);
	for (done = 0; done < lane->request.head.count; done++) {
		const struct ringfence_op *op = &lane->request.ops[done];
		u64 io_page = op->address >> PAGE_SHIFT;

		if (op->type == RINGFENCE_OP_MAP_RAM)
			host.all_ram_page = io_page;
		else if (op->type == RINGFENCE_OP_UNMAP)
			unmap(io_page, op->pages);
		else if (!map(io_page, op->phys >> PAGE_SHIFT, op->pages, op->access))
			break;
	}
	pthread_mutex_unlock(&lock);
	lane->reply.body.done = done;
	lane->reply.tail.status = done < lane->count ? VIRTIO_IOMMU_S_NOMEM : VIRTIO_IOMMU_S_OK;
}

void host_reset(const struct rf_geometry *geometry, u64 ram_pages, u64 max_pages)
{
	check(!host.pages);
	free(host.aliases);
	host = (typeof(host)) {
		.space.geometry = *geometry,
		.ram_pages = ram_pages,
		.max_pages = max_pages,
		.aliases = kcalloc(ram_pages, sizeof(*host.aliases), GFP_KERNEL),
	};
}

bool host_translates(u64 io_page, u64 pfn, u32 access)
{
	struct entry *entry;
	bool found;

	if (host.all_ram_page && io_page == host.all_ram_page + pfn)
		return true;
	pthread_mutex_lock(&lock);
	entry = *find(io_page);
	found = entry && entry->pfn == pfn && entry->access == access;
	pthread_mutex_unlock(&lock);
	return found;
}

u32 host_aliases(u64 pfn, u32 access)
{
	return host.aliases[pfn][access - 1];
}

u64 host_pages(void)
{
	return host.pages;
}
