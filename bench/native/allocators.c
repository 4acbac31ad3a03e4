// SPDX-License-Identifier: GPL-2.0
/* Compares the allocators, and prints Markdown tables. docs/figures.md has the method. */
#include <pthread.h>
#include <x86intrin.h>

#include "core/setup.h"
#include "cached_tree.h"
#include "user/random.h"

/* 4 GiB. */
#define RAM_PAGES BIT_ULL(20)
#define TRIALS 7
#define CYCLES_PER_TRIAL 60000000
#define FLUSH_BATCH 250
#define TABLE_ORDER 9

struct workload {
	const char *title;
	unsigned int cpus, rings;
	/* Buffers that each ring frees before it allocates again. */
	unsigned int burst;
};

struct ring {
	u64 *io_pages;
	u32 size, next;
};

struct worker {
	pthread_t thread;
	unsigned int cpu;
	struct ring rings[2];
	u64 next_pfn, operations, cycles;
} ____cacheline_aligned;

struct result {
	double cycles, misses_per_thousand;
	u64 table_kib;
};

static const struct workload *workload;
static struct rf_allocator *allocator;
static pthread_barrier_t start_line;

static u64 allocate(struct worker *worker)
{
	/* An odd stride visits all of RAM, as a page allocator does in time. */
	struct rf_span span = {
		.pfn = (worker->next_pfn += 40503) % RAM_PAGES,
		.pages = 1,
		.access = VIRTIO_IOMMU_MAP_F_WRITE,
		.limit = U64_MAX,
	};
	u64 io_page = rf_allocator_alloc(allocator, worker->cpu, &span);

	check(io_page);
	return io_page;
}

/* Every ring frees its oldest buffers, and then every ring refills. */
static void turn(struct worker *worker)
{
	for (unsigned int refill = 0; refill < 2; refill++) {
		for (unsigned int r = 0; r < workload->rings; r++) {
			struct ring *ring = &worker->rings[r];
			u32 at = ring->next, burst = min_t(u32, workload->burst, ring->size);

			for (u32 i = 0; i < burst; i++, at = at + 1 == ring->size ? 0 : at + 1) {
				if (refill)
					ring->io_pages[at] = allocate(worker);
				else
					rf_allocator_free(allocator, worker->cpu, ring->io_pages[at], 1);
			}
			ring->next = refill ? at : ring->next;
			worker->operations += burst;
		}
	}
}

static void *work(void *argument)
{
	struct worker *worker = argument;
	u64 start;

	rf_cpu = worker->cpu;
	pthread_barrier_wait(&start_line);
	start = __rdtsc();
	do {
		for (unsigned int i = 0; i < 64; i++)
			turn(worker);
		worker->cycles = __rdtsc() - start;
	} while (worker->cycles < CYCLES_PER_TRIAL);
	return NULL;
}

static int compare_pages(const void *left, const void *right)
{
	return (*(const u64 *)left > *(const u64 *)right) - (*(const u64 *)left < *(const u64 *)right);
}

/* What four levels of 4 KiB tables need for these addresses. */
static u64 table_kib(u64 *io_pages, u32 count)
{
	u64 tables = 1;

	qsort(io_pages, count, sizeof(*io_pages), compare_pages);
	for (unsigned int shift = TABLE_ORDER; shift <= 3 * TABLE_ORDER; shift += TABLE_ORDER)
		for (u32 i = 0; i < count; i++)
			tables += !i || io_pages[i] >> shift != io_pages[i - 1] >> shift;
	return tables * 4;
}

static void fill_rings(struct worker *worker, u64 *io_pages, u32 live)
{
	u32 size = live / workload->rings;

	rf_cpu = worker->cpu;
	for (unsigned int r = 0; r < workload->rings; r++)
		worker->rings[r] = (struct ring) { io_pages + r * size, size };
	for (u32 i = 0; i < live; i++)
		io_pages[i] = allocate(worker);
}

static struct result trial(const struct rf_allocator_ops *ops, u32 live)
{
	struct rf_geometry geometry = { .last = BIT_ULL(48 - PAGE_SHIFT) - 1 };
	u64 *io_pages = kcalloc(live, sizeof(u64), GFP_KERNEL), operations = 0, cycles = 0, misses = 0;
	u32 share = live / workload->cpus;
	struct worker workers[RF_CPUS];
	struct rf_link link = {};
	struct rf_domain domain;
	struct rf_owner owner;
	struct result result;

	check(!rf_link_init(&link, RF_CPUS));
	check(!rf_domain_init(&domain, &link, 1, &geometry,
			      &(struct rf_settings) { .ram_pages = RAM_PAGES }));
	rf_arena_join(&domain.arena, &owner);
	allocator = ops->create(&owner);
	rf_tokens_reset(RAM_PAGES);
	pthread_barrier_init(&start_line, NULL, workload->cpus);

	for (unsigned int cpu = 0; cpu < workload->cpus; cpu++) {
		workers[cpu] = (struct worker) { .cpu = cpu, .next_pfn = random_below(RAM_PAGES) };
		fill_rings(&workers[cpu], io_pages + cpu * share, share);
		per_cpu_ptr(link.counters, cpu)->pool_misses = 0;
	}
	for (unsigned int cpu = 0; cpu < workload->cpus; cpu++)
		check(!pthread_create(&workers[cpu].thread, NULL, work, &workers[cpu]));
	for (unsigned int cpu = 0; cpu < workload->cpus; cpu++) {
		check(!pthread_join(workers[cpu].thread, NULL));
		operations += workers[cpu].operations;
		cycles += workers[cpu].cycles;
		misses += per_cpu_ptr(link.counters, cpu)->pool_misses;
	}
	result = (struct result) {
		(double)cycles / operations, 1000.0 * misses / operations, table_kib(io_pages, live),
	};

	pthread_barrier_destroy(&start_line);
	rf_flush_and_drain(&domain, allocator);
	rf_allocator_destroy(allocator);
	rf_domain_destroy(&domain);
	rf_link_destroy(&link);
	free(io_pages);
	return result;
}

static int compare_cycles(const void *left, const void *right)
{
	const struct result *a = left, *b = right;

	return (a->cycles > b->cycles) - (a->cycles < b->cycles);
}

static struct result median(const struct rf_allocator_ops *ops, u32 live)
{
	struct result results[TRIALS];

	for (unsigned int i = 0; i < TRIALS; i++)
		results[i] = trial(ops, live);
	qsort(results, TRIALS, sizeof(*results), compare_cycles);
	return results[TRIALS / 2];
}

int main(void)
{
	static const struct workload workloads[] = {
		{ "One ring", 1, 1, 1 },
		{ "Two rings", 1, 2, 1 },
		{ "Two CPUs, two rings each, in bursts of 250", 2, 2, FLUSH_BATCH },
	};
	const struct rf_allocator_ops *allocators[] = {
		&cached_tree, &rf_magazines, &rf_eiovar, &rf_identity, &rf_kmalloc,
	};

	for (workload = workloads; workload < workloads + ARRAY_SIZE(workloads); workload++) {
		printf("\n%s:\n\n| cycles at live addresses | 100 | 1,000 | 10,000 | 100,000 "
		       "| shared-pool visits in 1,000 | page tables, KiB |\n"
		       "| --- | --- | --- | --- | --- | --- | --- |\n", workload->title);
		for (unsigned int i = 0; i < ARRAY_SIZE(allocators); i++) {
			struct result result;

			printf("| %s |", allocators[i]->name);
			for (u32 live = 100; live <= 100000; live *= 10) {
				result = median(allocators[i], live);
				printf(" %.0f |", result.cycles);
			}
			printf(" %.1f | %llu |\n", result.misses_per_thousand, result.table_kib);
		}
	}
	return 0;
}
