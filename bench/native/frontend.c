// SPDX-License-Identifier: GPL-2.0
/*
 * What a map and its unmap cost the frontend under each policy, with a host that does nothing.
 * Built with RF_COUNT_SHARING, it prints what CPUs share in place of times.
 */
#include <time.h>

#include "user/start.h"

#define CPUS 2
#define RING 256
#define BUFFER_SIZE 1500
#define TURNS 1000000
#define TRIALS 7
#define LINES 65521

static struct rf_link link;
static struct rf_domain domain;
static struct rf_segment rings[CPUS][RING];
static u64 shared_locks, moved_lines;

void rf_host_submit(struct rf_lane *lane)
{
	lane->reply.body.done = lane->count;
	lane->reply.tail.status = VIRTIO_IOMMU_S_OK;
}

#ifdef RF_COUNT_SHARING
void rf_note_write(const volatile void *address)
{
	static struct { uintptr_t line; unsigned int cpu; } last_writes[LINES];
	uintptr_t line = (uintptr_t)address / 64;
	typeof(&last_writes[0]) last = &last_writes[line % LINES];

	moved_lines += last->line == line && last->cpu != rf_cpu;
	last->line = line;
	last->cpu = rf_cpu;
}

void rf_note_lock(const void *lock)
{
	shared_locks += lock != &link.lanes[rf_cpu]->lock;
}
#endif

static void unmap(struct rf_segment *segment)
{
	if (segment->address)
		rf_unmap_one(&domain, segment->address, segment->size, false);
	segment->address = 0;
}

/* The CPUs take turns, each with a ring of its own pages. A page's last user has gone when it is mapped again. */
static double nanoseconds_per_turn(void)
{
	struct timespec start, end;

	shared_locks = moved_lines = 0;
	rf_cpu_is_in_interrupt = true;
	clock_gettime(CLOCK_MONOTONIC, &start);
	for (unsigned int turn = 0; turn < TURNS; turn++) {
		struct rf_segment *ring = rings[rf_cpu = turn % CPUS];
		struct rf_map_request request = {
			.segments = &ring[turn / CPUS % RING],
			.count = 1,
			.access = VIRTIO_IOMMU_MAP_F_READ,
			.dma_mask = U64_MAX,
			.traits = RF_COPIED(RINGFENCE_KIND_TRANSMIT),
		};

		unmap(&ring[(turn / CPUS + RING - 16) % RING]);
		check(!map_as_kernel(&domain, &request));
	}
	clock_gettime(CLOCK_MONOTONIC, &end);
	return ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / TURNS;
}

static int compare(const void *left, const void *right)
{
	return (*(const double *)left > *(const double *)right) -
	       (*(const double *)left < *(const double *)right);
}

static void measure(const char *name, u8 id, bool deferred)
{
	struct ringfence_policy policy = {
		.id = id, .deferred = deferred, .flush_batch = 250, .cache_granules = 32768,
		.most_granules = 32768, .ram_end = BIT_ULL(32),
	};
	struct rf_geometry geometry = { .last = BIT_ULL(48 - PAGE_SHIFT) - 1 };
	/* Only bounce touches a buffer. */
	u64 first_pfn = id == RINGFENCE_POLICY_BOUNCE ? rf_pages_alloc(9, GFP_KERNEL) : 1024;
	double times[TRIALS];

	memset(&link, 0, sizeof(link));
	start_domain(&domain, &link, CPUS, &geometry, &policy);
	for (unsigned int i = 0; i < CPUS * RING; i++)
		rings[i / RING][i % RING] = (struct rf_segment) { (first_pfn + i) << PAGE_SHIFT, BUFFER_SIZE };
	for (unsigned int i = 0; i < TRIALS; i++)
		times[i] = nanoseconds_per_turn();
	qsort(times, TRIALS, sizeof(*times), compare);
#ifdef RF_COUNT_SHARING
	printf("| `%s` | %.3f | %.3f |\n", name, (double)shared_locks / TURNS, (double)moved_lines / TURNS);
#else
	printf("| `%s` | %.0f |\n", name, times[TRIALS / 2]);
#endif
	for (unsigned int i = 0; i < CPUS * RING; i++)
		unmap(&rings[i / RING][i % RING]);
	rf_domain_destroy(&domain);
	rf_link_destroy(&link);
}

int main(void)
{
#ifdef RF_COUNT_SHARING
	puts("\n| for a map and its unmap | shared locks taken | cache lines moved |\n| --- | --- | --- |");
#else
	puts("\n| for a map and its unmap | ns |\n| --- | --- |");
#endif
	measure("direct-map", RINGFENCE_POLICY_DIRECT_MAP, false);
	measure("persistent", RINGFENCE_POLICY_PERSISTENT, false);
	measure("bounce", RINGFENCE_POLICY_BOUNCE, false);
	measure("software", RINGFENCE_POLICY_SOFTWARE, false);
	measure("shared,invalidation=deferred", RINGFENCE_POLICY_SHARED, true);
	measure("shared", RINGFENCE_POLICY_SHARED, false);
	measure("single-use,invalidation=deferred", RINGFENCE_POLICY_SINGLE_USE, true);
	measure("single-use", RINGFENCE_POLICY_SINGLE_USE, false);
	return 0;
}
