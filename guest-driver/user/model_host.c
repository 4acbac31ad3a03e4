// SPDX-License-Identifier: GPL-2.0
#include <pthread.h>

#include "../core/link.h"
#include "model_host.h"

#define BUCKETS 4093
#define CREDIT 12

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
	unsigned int nr_queues;
	/* That of the maps whose doorbells trap. */
	u32 queued_access;
	struct ringfence_map_queue *queues[RF_CPUS];
	/* For each queue, and in all: credit that no map has used yet. */
	u64 unspent[RF_CPUS], promised;
} host;

_Thread_local u64 host_recalls;

/* Pages of the heap have no count. */
static void count_alias(u64 pfn, u32 access, int change)
{
	if (pfn < host.ram_pages)
		host.aliases[pfn][access - 1] += change;
}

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
	check(pfn >= host.ram_pages || pfn + pages <= host.ram_pages);
	if (host.pages + host.promised + pages > host.max_pages)
		return false;
	for (u32 i = 0; i < pages; i++) {
		struct entry **slot = find(io_page + i);
		bool reused_before_its_flush = *slot;

		check(!reused_before_its_flush);
		*slot = kzalloc(sizeof(**slot), GFP_KERNEL);
		**slot = (struct entry) { .io_page = io_page + i, .pfn = pfn + i, .access = access };
		count_alias(pfn + i, access, 1);
		host.pages++;
	}
	return true;
}

static void remove_entry(struct entry **slot)
{
	struct entry *entry = *slot;

	*slot = entry->next;
	count_alias(entry->pfn, entry->access, -1);
	host.pages--;
	free(entry);
}

static void unmap(u64 io_page, u32 pages)
{
	for (u32 i = 0; i < pages && i < BUCKETS; i++) {
		struct entry **slot = &host.buckets[(io_page + i) % BUCKETS];

		while (*slot) {
			if ((*slot)->io_page - io_page < pages)
				remove_entry(slot);
			else
				slot = &(*slot)->next;
		}
	}
}

static void apply_queued(void)
{
	for (unsigned int i = 0; i < host.nr_queues; i++) {
		struct ringfence_map_queue *queue = host.queues[i];
		u32 produced = smp_load_acquire(&queue->produced);
		u64 more;

		for (u32 at = queue->consumed; at != produced; at++) {
			const struct ringfence_op *op = &queue->ops[at % RINGFENCE_MAP_QUEUE_OPS];

			check(op->type == RINGFENCE_OP_MAP && op->pages <= host.unspent[i]);
			host.unspent[i] -= op->pages;
			host.promised -= op->pages;
			check(map(op->address >> PAGE_SHIFT, op->phys >> PAGE_SHIFT, op->pages,
				  op->access));
		}
		more = min_t(u64, CREDIT - host.unspent[i],
			     (host.max_pages - host.pages - host.promised) / 8);
		host.unspent[i] += more;
		host.promised += more;
		smp_store_release(&queue->consumed, produced);
		WRITE_ONCE(queue->credit, queue->credit + more);
	}
}

static void add_queue(struct ringfence_map_queue *queue)
{
	host.queues[host.nr_queues++] = queue;
	queue->access = host.queued_access;
}

void host_trap(u32 access)
{
	pthread_mutex_lock(&lock);
	for (unsigned int i = 0; i < host.nr_queues; i++)
		xchg(&host.queues[i]->access, access);
	apply_queued();
	host.queued_access = access;
	pthread_mutex_unlock(&lock);
}

static void drop_queues(void)
{
	host.nr_queues = host.promised = 0;
	memset(host.unspent, 0, sizeof(host.unspent));
}

void rf_host_submit(struct rf_lane *lane)
{
	u32 done;

	lockdep_assert_held(&lane->lock);
	/* An exit takes time, in which other CPUs run. */
	sched_yield();
	pthread_mutex_lock(&lock);
	apply_queued();
	for (done = 0; done < lane->request.head.count; done++) {
		const struct ringfence_op *op = &lane->request.ops[done];
		u64 io_page = op->address >> PAGE_SHIFT;

		if (op->type == RINGFENCE_OP_MAP_RAM)
			host.all_ram_page = io_page;
		else if (op->type == RINGFENCE_OP_UNMAP && io_page == host.all_ram_page)
			host.all_ram_page = 0;
		else if (op->type == RINGFENCE_OP_UNMAP)
			unmap(io_page, op->pages);
		else if (op->type == RINGFENCE_OP_MAP_QUEUE && op->pages)
			add_queue(phys_to_virt(op->phys));
		else if (op->type == RINGFENCE_OP_MAP_QUEUE)
			drop_queues();
		else if (op->type == RINGFENCE_OP_REVOKE)
			host_recalls++;
		else if (op->type == RINGFENCE_OP_GRANT_TABLE)
			continue;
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

	pthread_mutex_lock(&lock);
	if (!(access & ~host.queued_access))
		apply_queued();
	entry = *find(io_page);
	found = entry ? entry->pfn == pfn && entry->access == access :
			host.all_ram_page && io_page == host.all_ram_page + pfn;
	pthread_mutex_unlock(&lock);
	return found;
}

u8 *host_memory(u64 address, u32 access)
{
	struct entry *entry;
	u8 *memory;

	pthread_mutex_lock(&lock);
	apply_queued();
	entry = *find(address >> PAGE_SHIFT);
	check(entry && (entry->access & access) == access);
	memory = phys_to_virt((entry->pfn << PAGE_SHIFT) + address % PAGE_SIZE);
	pthread_mutex_unlock(&lock);
	return memory;
}

u32 host_aliases(u64 pfn, u32 access)
{
	return host.aliases[pfn][access - 1];
}

u64 host_pages(void)
{
	return host.pages;
}

bool host_has_all_ram(void)
{
	return host.all_ram_page;
}
