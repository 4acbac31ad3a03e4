// SPDX-License-Identifier: GPL-2.0
/*
 * Each seed picks bounce or software, and runs random DMA API calls on several threads, which
 * hand buffers to each other. A buffer is exactly one allocation, so ASan sees a byte too many.
 */
#include <pthread.h>

#include "../core/drivers.h"
#include "../core/stores/grants.h"
#include "../core/stores/pool_tables.h"
#include "model_host.h"
#include "random.h"
#include "seeds.h"
#include "start.h"

#define BUFFERS 48
#define STEPS 150
#define READS VIRTIO_IOMMU_MAP_F_READ
#define WRITES VIRTIO_IOMMU_MAP_F_WRITE

struct buffer {
	pthread_mutex_t lock;
	/* What the CPU should find in `memory`, which is NULL while nothing is mapped. */
	u8 *memory, *expected;
	struct rf_segment segment;
	u32 access;
	bool is_in_place, unmaps_late;
};

static struct {
	u64 seed;
	bool scarce;
	struct rf_link link;
	struct rf_domain domain;
	struct ringfence_policy policy;
	/* NULL under bounce. */
	struct rf_grants *grants;
	struct buffer buffers[BUFFERS];
} run;

/* Compares the device's view of these bytes with `bytes`, or writes them there. */
static void device(struct buffer *buffer, u64 offset, u64 size, u8 *bytes, u32 access)
{
	for (u64 end = offset + size, length; offset < end; offset += length) {
		u64 address = buffer->segment.address + offset;
		u8 *memory = host_memory(address, access);

		length = min_t(u64, end - offset, PAGE_SIZE - address % PAGE_SIZE);
		if (access == WRITES)
			memcpy(memory, bytes + offset, length);
		else
			check(!memcmp(memory, bytes + offset, length));
	}
}

/* In each page that the bytes touch, exactly they are granted, or nothing. */
static void check_grants(struct buffer *buffer, u64 offset, u64 size, bool granted)
{
	for (u64 end = offset + size, length; offset < end; offset += length) {
		u64 address = buffer->segment.address + offset, start = address % PAGE_SIZE;
		struct ringfence_grant *grant = &run.grants->table[address >> PAGE_SHIFT];

		length = min_t(u64, end - offset, PAGE_SIZE - start);
		check(grant->phys + start == buffer->segment.phys + offset);
		check((u32)grant->state == (granted ? (start + length) << 16 | start : 0));
		check((grant->state / RINGFENCE_GRANT_F_READ & 3) == buffer->access);
	}
}

/* Does as the host would for a descriptor that the device has not completed. */
static bool sometimes_post(struct buffer *buffer, u64 offset)
{
	struct ringfence_grant *table = run.grants->table;
	u64 *state = &table[(buffer->segment.address + offset) >> PAGE_SHIFT].state;
	bool post = (u32)*state && one_in(4);

	*state |= post ? RINGFENCE_GRANT_F_POSTED : 0;
	return post;
}

/* Between them they have every trait. The test's own is not in the table. */
static const char *const drivers[] = {
	"igb", "e1000", "ena", "vmxnet3", "bnxt_en", "ionic", "nvme", "ahci", "xhci_hcd", "unknown",
};

/* Tells the kinds apart as the manual's table does. Returns 0 for any other buffer. */
static u32 manuals_kind(const struct rf_map_request *request)
{
	u32 kinds = rf_copied_kinds(request->traits) | rf_in_place_kinds(request->traits);
	bool skips = request->traits & RF_SKIPS_SYNC, is_packet = !request->is_list;
	u32 access = request->access, matches = 0;

	if (is_packet && access == READS && rf_cpu_is_in_interrupt)
		matches |= RINGFENCE_KIND_TRANSMIT;
	if (is_packet && !skips &&
	    (access == WRITES || (access != READS && request->traits & RF_RECEIVES_BOTH_WAYS)))
		matches |= RINGFENCE_KIND_RECEIVE_BUFFERS;
	if (is_packet && skips && access != READS)
		matches |= access == WRITES ? RINGFENCE_KIND_RECEIVE_PAGES : RINGFENCE_KIND_XDP_PAGES;
	if (!skips && access == WRITES)
		matches |= RINGFENCE_KIND_READS;
	if (!skips && access == READS)
		matches |= rf_pages_are_user_data ? RINGFENCE_KIND_WRITES : RINGFENCE_KIND_KERNEL_WRITES;
	return kinds & matches;
}

static void clear_by_device(struct buffer *buffer, u64 size)
{
	u8 *zeros = calloc(size, 1);

	device(buffer, 0, size, zeros, WRITES);
	free(zeros);
}

static void check_zeros(struct buffer *buffer, u64 offset, u64 end)
{
	u8 *zeros = calloc(end, 1);

	device(buffer, offset, end - offset, zeros, 0);
	free(zeros);
}

static void check_place(struct buffer *buffer, const struct rf_map_request *request, u8 filler)
{
	u64 size = buffer->segment.size, address = buffer->segment.address, phys = buffer->segment.phys;
	bool is_shared = request->never_syncs || (rf_pages_are_pinned && request->access == (READS | WRITES));
	bool copies_all = run.policy.flags & RINGFENCE_POLICY_F_COPY_ALL;
	u32 kind = is_shared ? 0 : manuals_kind(request), copied = kind & rf_copied_kinds(request->traits);
	bool is_cleared = kind & RF_RECYCLED_KINDS && copied != RINGFENCE_KIND_RECEIVE_PAGES &&
			  rf_is_fresh(phys);

	/* However short of memory or room it is. */
	buffer->is_in_place = host_memory(address, 0) == buffer->memory;
	check(buffer->is_in_place == (is_shared || !(copied || copies_all)));
	buffer->unmaps_late = copied & RF_RECEIVE_KINDS && request->traits & RF_UNMAPS_LATE;

	check(buffer->memory[0] == (is_cleared ? 0 : filler) && buffer->memory[size - 1] == buffer->memory[0]);
	if (copied == RINGFENCE_KIND_RECEIVE_PAGES)
		/* The slot may have earlier packets, over which the device now writes. */
		clear_by_device(buffer, size);
	else if (copied & RF_RECEIVE_KINDS)
		check_zeros(buffer, 0, size);
	else
		device(buffer, 0, size, buffer->expected, 0);

	check(!(address & (phys - 1) & ~phys & (PAGE_SIZE - 1)));
	if (request->is_list || (request->traits & RF_NEEDS_OFFSET && request->access == READS))
		check(address % PAGE_SIZE == phys % PAGE_SIZE);
	else if (copied == RINGFENCE_KIND_TRANSMIT && request->traits & RF_READS_PADDING &&
		 size < RF_PADDED_BYTES && !request->align_mask)
		check_zeros(buffer, size, RF_PADDED_BYTES);
}

static u64 random_size(void)
{
	/* Beyond the largest slot; beyond a chunk; a packet; and one that has to be padded. */
	return 1 + random_below(one_in(200) ? 300 * PAGE_SIZE : one_in(20) ? 40 * PAGE_SIZE :
				one_in(8) ? RF_PADDED_BYTES : 3000);
}

static void map(struct buffer *buffer)
{
	u64 size = random_size();
	u8 filler = 1 + random_below(255);
	struct rf_map_request request = {
		.segments = &buffer->segment,
		.count = 1,
		.access = buffer->access = 1 + random_below(RF_ACCESS_KINDS),
		.dma_mask = one_in(4) ? BIT_ULL(28) - 1 : U64_MAX,
		.align_mask = one_in(4) ? PAGE_SIZE - 1 : 0,
		.traits = rf_driver_find(drivers[random_below(ARRAY_SIZE(drivers))])->traits |
			  (one_in(3) ? RF_SKIPS_SYNC : 0),
		.never_syncs = one_in(16),
		.is_list = one_in(3),
	};
	bool is_whole = one_in(3);

	rf_cpu_is_in_interrupt = one_in(2);
	rf_pages_are_user_data = one_in(3);
	rf_pages_are_pinned = one_in(4);
	size = is_whole ? ALIGN(size, PAGE_SIZE) : size - !(size % PAGE_SIZE);
	buffer->memory = is_whole ? aligned_alloc(PAGE_SIZE, size) : malloc(size);
	memset(buffer->memory, filler, size);
	buffer->segment = (struct rf_segment) { (uintptr_t)buffer->memory, size };
	if (map_as_kernel(&run.domain, &request)) {
		check(run.scarce);
		free(buffer->memory);
		buffer->memory = NULL;
		return;
	}
	buffer->expected = memcpy(malloc(size), buffer->memory, size);
	check(!((buffer->segment.address ^ buffer->segment.phys) & request.align_mask));
	check(buffer->segment.address + size - 1 <= request.dma_mask);
	if (run.grants)
		check_grants(buffer, 0, size, !(request.traits & RF_SKIPS_SYNC));
	else
		check_place(buffer, &request, filler);
}

/* A part of the buffer goes to the device and comes back. A sync may ask for too much. */
static void transfer(struct buffer *buffer)
{
	u64 offset = random_below(buffer->segment.size), address = buffer->segment.address + offset;
	u64 size = 1 + random_below(buffer->segment.size - offset), recalls = host_recalls;
	u64 asked = size, warnings = rf_warnings;

	if (offset + size == buffer->segment.size && (address + size) % PAGE_SIZE)
		asked++;
	if (buffer->access & READS) {
		memset(buffer->memory + offset, random_below(256), size);
		memcpy(buffer->expected + offset, buffer->memory + offset, size);
	}
	rf_sync_for_device(&run.domain, address, asked);
	if (run.grants) {
		check_grants(buffer, offset, size, true);
		recalls += sometimes_post(buffer, offset);
	} else if (buffer->access & READS) {
		device(buffer, offset, size, buffer->expected, READS);
	}
	if (!run.grants && buffer->access & WRITES) {
		memset(buffer->expected + offset, random_below(256), size);
		device(buffer, offset, size, buffer->expected, WRITES);
	}
	rf_sync_for_cpu(&run.domain, address, asked);
	if (run.grants)
		check_grants(buffer, offset, size, false);
	check(host_recalls == recalls);
	check((rf_warnings > warnings) == (asked > size && !run.grants && !buffer->is_in_place));
	check(!memcmp(buffer->memory, buffer->expected, buffer->segment.size));
}

static void unmap(struct buffer *buffer)
{
	struct rf_txn txn = { .domain = &run.domain };
	u64 size = buffer->segment.size, recalls = host_recalls;
	bool skip_sync = one_in(2);

	if (run.grants) {
		recalls += sometimes_post(buffer, size - 1);
	} else if (buffer->access & WRITES) {
		memset(buffer->expected, random_below(256), size);
		device(buffer, 0, size, buffer->expected, WRITES);
		if ((skip_sync || buffer->unmaps_late) && !buffer->is_in_place)
			memcpy(buffer->expected, buffer->memory, size);
	}
	if (one_in(2))
		rf_unmap_one(&run.domain, buffer->segment.address, size, skip_sync);
	else
		rf_unmap(&txn, buffer->segment.address, size, skip_sync);
	rf_txn_end(&txn);
	check(host_recalls == recalls && !memcmp(buffer->memory, buffer->expected, size));
	free(buffer->memory);
	free(buffer->expected);
	buffer->memory = NULL;
}

/* A new granule retires the pools, with the copies in them. */
static void change_granule(void)
{
	u32 pages = run.policy.cache_granules << run.policy.granule_order;

	run.policy.granule_order = run.policy.granule_order ? 0 : RF_CHUNK_ORDER + 2;
	run.policy.cache_granules = pages >> run.policy.granule_order;
	run.policy.most_granules = run.policy.cache_granules;
	adopt_policy(&run.domain, &run.policy);
}

static void *run_thread(void *cpu)
{
	rf_cpu = (uintptr_t)cpu;
	random_state = run.seed << 8 | rf_cpu;
	for (unsigned int i = 0; i < STEPS; i++) {
		struct buffer *buffer = &run.buffers[random_below(BUFFERS)];

		pthread_mutex_lock(&buffer->lock);
		rcu_read_lock();
		(!buffer->memory ? map : one_in(2) ? transfer : unmap)(buffer);
		rcu_read_unlock();
		pthread_mutex_unlock(&buffer->lock);
		if (!rf_cpu && one_in(5))
			rf_domain_sweep(&run.domain, true);
		if (!rf_cpu && !run.grants && one_in(30))
			change_granule();
	}
	return NULL;
}

static bool often(void)
{
	return one_in(4);
}

/* The address, or 0. */
static u64 try_map(void *page, u64 size, u32 access)
{
	struct rf_segment segment = { (uintptr_t)page, size };
	struct rf_map_request request = {
		&segment, 1, access, U64_MAX, .traits = rf_driver_find("e1000e")->traits
	};

	return rf_map(&run.domain, &request) ? 0 : segment.address;
}

static void unmap_address(u64 address, u64 size)
{
	struct rf_txn txn = { .domain = &run.domain };

	rf_unmap(&txn, address, size, true);
	rf_txn_end(&txn);
}

/* One direction takes all that it can get, up to the cap or to the host's limit. */
static void neither_direction_starves(const struct rf_geometry *geometry)
{
	enum { HOST_PAGES = 1024 };
	struct ringfence_policy policy = {
		.id = RINGFENCE_POLICY_BOUNCE,
		/* Which bounce must ignore. */
		.deferred = 1,
		.flush_batch = RINGFENCE_BATCH_MAX,
		.cache_granules = one_in(2) ? HOST_PAGES * 3 / 4 : 2 * HOST_PAGES,
		.ram_end = PAGE_SIZE,
	};
	bool leaks_none = one_in(2);
	u32 greedy = one_in(2) ? READS : WRITES, count = 0;
	u64 size = one_in(2) ? PAGE_SIZE : PAGE_SIZE - 1, held[HOST_PAGES + 1], other;
	void *page = memset(aligned_alloc(PAGE_SIZE, PAGE_SIZE), 0, PAGE_SIZE);

	memset(&run, 0, sizeof(run));
	rf_memory_is_short = NULL;
	rf_cpu_is_in_interrupt = true;
	policy.most_granules = policy.cache_granules;
	host_reset(geometry, 1, HOST_PAGES);
	start_domain(&run.domain, &run.link, 1, geometry, &policy);

	while ((held[count] = try_map(page, size, greedy)))
		count++;
	other = try_map(page, 1500, greedy ^ (READS | WRITES));
	check(other);
	unmap_address(other, 1500);
	check(!run.link.counters->in_place);

	/* Either way, nothing may stay mapped. */
	while (leaks_none && count--)
		unmap_address(held[count], size);
	rf_domain_destroy(&run.domain);
	rf_link_destroy(&run.link);
	check(!host_pages());
	free(page);
}

static bool always(void)
{
	return true;
}

/* A disk's writes are what frees memory. */
static void a_disk_goes_on_without_memory(const struct rf_geometry *geometry)
{
	struct ringfence_policy policy = {
		.id = RINGFENCE_POLICY_BOUNCE,
		.flush_batch = 1,
		.cache_granules = 32768,
		.most_granules = 32768,
		.ram_end = PAGE_SIZE,
	};
	u8 *memory = aligned_alloc(PAGE_SIZE, RF_DISK_SEGMENT_BYTES + PAGE_SIZE);

	memset(&run, 0, sizeof(run));
	host_reset(geometry, 1, U64_MAX);
	start_domain(&run.domain, &run.link, 1, geometry, &policy);
	run.domain.copies_for_disk = true;
	rf_domain_sweep(&run.domain, false);
	rf_memory_is_short = always;
	for (unsigned int i = 0; i < 16; i++) {
		u64 size = PAGE_SIZE * (1 + random_below(RF_DISK_SEGMENT_BYTES / PAGE_SIZE));
		struct buffer buffer = { .segment = { (uintptr_t)memory + 512 * random_below(8), size } };
		struct rf_map_request request = {
			&buffer.segment, 1, READS, U64_MAX, .is_list = true,
			.traits = rf_driver_find("ahci")->traits,
		};

		memset(memory, i, RF_DISK_SEGMENT_BYTES + PAGE_SIZE);
		check(!rf_map(&run.domain, &request));
		device(&buffer, 0, size, memory, READS);
		unmap_address(buffer.segment.address, size);
	}
	rf_memory_is_short = NULL;
	rf_domain_destroy(&run.domain);
	rf_link_destroy(&run.link);
	check(!host_pages());
	free(memory);
}

/* The cap is for what no buffer needs. */
static void copies_in_use_pass_the_cap(const struct rf_geometry *geometry)
{
	enum { CAP = 64, COPIES = 8 * CAP, PART = PAGE_SIZE - 1 };
	struct ringfence_policy policy = {
		.id = RINGFENCE_POLICY_BOUNCE,
		.flush_batch = 1,
		.cache_granules = CAP,
		.most_granules = 2 * COPIES,
		.ram_end = PAGE_SIZE,
	};
	void *page = calloc(PAGE_SIZE, 1);
	u64 held[COPIES], mapped;

	memset(&run, 0, sizeof(run));
	host_reset(geometry, 1, U64_MAX);
	start_domain(&run.domain, &run.link, 1, geometry, &policy);
	for (unsigned int i = 0; i < COPIES; i++)
		check(held[i] = try_map(page, PART, WRITES));
	/* A ring's refill lags behind its packets. The chunks that are empty meanwhile have to stay. */
	for (unsigned int i = 0; i < CAP / 2; i++)
		unmap_address(held[i], PART);
	mapped = host_pages();
	rf_domain_sweep(&run.domain, false);
	check(host_pages() == mapped);
	for (unsigned int i = CAP / 2; i < COPIES; i++)
		unmap_address(held[i], PART);
	rf_domain_sweep(&run.domain, false);
	check(host_pages() <= CAP);
	rf_domain_destroy(&run.domain);
	rf_link_destroy(&run.link);
	free(page);
}

void run_seed(u64 seed)
{
	struct rf_geometry geometry = { .last = BIT_ULL(39 - PAGE_SHIFT) - 1 };
	struct ringfence_policy policy = {
		.id = seed % 2 ? RINGFENCE_POLICY_BOUNCE : RINGFENCE_POLICY_SOFTWARE,
		.flush_batch = 1,
		.ram_end = 16384 * PAGE_SIZE,
	};
	pthread_t threads[RF_CPUS];
	u64 spares = 0;

	memset(&run, 0, sizeof(run));
	run.seed = random_state = seed;
	run.scarce = one_in(2);
	if (policy.id == RINGFENCE_POLICY_BOUNCE && one_in(2))
		policy.granule_order = RF_CHUNK_ORDER + 2;
	policy.flags = one_in(2) ? RINGFENCE_POLICY_F_COPY_ALL : 0;
	policy.cache_granules = (run.scarce ? 64 + random_below(400) : 16384) >> policy.granule_order;
	host_reset(&geometry, 1, run.scarce && one_in(2) ? 200 : U64_MAX);
	rf_memory_is_short = run.scarce ? often : NULL;
	policy.most_granules = policy.cache_granules;
	run.policy = policy;
	start_domain(&run.domain, &run.link, 1 + random_below(RF_CPUS), &geometry, &policy);
	if (policy.id == RINGFENCE_POLICY_SOFTWARE)
		run.grants = container_of(run.domain.setup->stores[RF_ROLE_GRANTS], struct rf_grants, store);

	for (uintptr_t cpu = 0; cpu < RF_CPUS; cpu++)
		check(!pthread_create(&threads[cpu], NULL, run_thread, (void *)cpu));
	for (unsigned int cpu = 0; cpu < RF_CPUS; cpu++)
		check(!pthread_join(threads[cpu], NULL));

	for (unsigned int i = 0; i < BUFFERS; i++)
		if (run.buffers[i].memory)
			unmap(&run.buffers[i]);
	rf_domain_sweep(&run.domain, false);
	check(host_pages() <= policy.cache_granules << policy.granule_order);
	/* One and a half idle times. */
	for (unsigned int i = 0; i < 3; i++)
		rf_domain_sweep(&run.domain, true);
	if (!run.grants)
		for (unsigned int i = 0; i < RF_ACCESS_KINDS; i++)
			spares += rf_pools_of(run.domain.setup->stores[RF_ROLE_POOLS])->spares[i][0].count;
	check(host_pages() == spares * RF_CHUNK_PAGES);
	for (u64 page = 0; run.grants && page < run.grants->count; page++)
		check(!run.grants->table[page].state);
	rf_domain_destroy(&run.domain);
	rf_link_destroy(&run.link);
	check(!host_pages());
	if (policy.id == RINGFENCE_POLICY_BOUNCE) {
		neither_direction_starves(&geometry);
		copies_in_use_pass_the_cap(&geometry);
		a_disk_goes_on_without_memory(&geometry);
	}
}
