// SPDX-License-Identifier: GPL-2.0
/*
 * Each seed has sockets on several threads borrow pages under recycle, while the main thread sweeps
 * and switches. Some sockets send through the device, and the others never do.
 */
#include <pthread.h>

#include "../core/stores/sockets.h"
#include "model_host.h"
#include "random.h"
#include "seeds.h"
#include "start.h"

#define READS VIRTIO_IOMMU_MAP_F_READ
/* The heap's addresses stand for physical ones. */
#define RAM_PAGES BIT_ULL(47 - PAGE_SHIFT)
#define SOCKETS 6
#define QUEUED 5
#define STEPS 3000

struct socket {
	bool is_diverted;
	/* The last is the page that it writes to. */
	u64 pages[QUEUED];
};

static struct {
	u64 seed;
	struct rf_link link;
	struct rf_domain domain;
	atomic_t running, sent_in_place;
} run;

static bool often(void)
{
	return one_in(5);
}

static void transmit(u64 pfn)
{
	struct rf_segment segment = { pfn << PAGE_SHIFT, 1000 };
	struct rf_map_request request = { &segment, 1, READS, U64_MAX };

	request.traits = RF_COPIED(RINGFENCE_KIND_TRANSMIT);
	if (map_as_kernel(&run.domain, &request))
		return;
	check(!memcmp(host_memory(segment.address, READS), phys_to_virt(segment.phys), segment.size));
	atomic_add(host_memory(segment.address, READS) == phys_to_virt(segment.phys), &run.sent_in_place);
	rf_unmap_one(&run.domain, segment.address, segment.size, false);
}

/* Refills a socket as kernel/dma/socket_hook.c does. */
static void refill(struct socket *socket)
{
	struct rf_sockets *sockets = smp_load_acquire(&run.domain.sockets);
	u64 *last = &socket->pages[QUEUED - 1];
	struct rf_socket_page *held = NULL;

	if (socket->pages[0]) {
		if (!socket->is_diverted)
			transmit(socket->pages[0]);
		rf_socket_pages_disown(socket->pages[0]);
	}
	if (sockets && *last)
		held = rf_socket_page_at(sockets, *last << PAGE_SHIFT);
	memmove(socket->pages, socket->pages + 1, (QUEUED - 1) * sizeof(u64));
	*last = sockets ? rf_sockets_lend(sockets, held ? held->ticket : 0, socket) : 0;
	if (!*last)
		return;
	memset(phys_to_virt(*last << PAGE_SHIFT), random_below(256), 1000);
	check(!socket->is_diverted ||
	      !host_translates((sockets->base >> PAGE_SHIFT) + *last, *last, READS));
}

static void *run_thread(void *cpu)
{
	struct socket sockets[SOCKETS] = { { .is_diverted = true } };

	rf_cpu = (uintptr_t)cpu;
	rf_cpu_is_in_interrupt = true;
	random_state = run.seed * RF_CPUS + rf_cpu;
	for (unsigned int step = 0; step < STEPS; step++) {
		rcu_read_lock();
		refill(&sockets[random_below(SOCKETS)]);
		rcu_read_unlock();
	}
	for (unsigned int i = 0; i < SOCKETS * QUEUED; i++)
		if (sockets[i / QUEUED].pages[i % QUEUED])
			rf_socket_pages_disown(sockets[i / QUEUED].pages[i % QUEUED]);
	atomic_add_return(-1, &run.running);
	return NULL;
}

void run_seed(u64 seed)
{
	struct rf_geometry geometry = { .last = BIT_ULL(52 - PAGE_SHIFT) - 1 };
	struct ringfence_policy policy = {
		.id = RINGFENCE_POLICY_RECYCLE,
		.flush_batch = 1,
		.ram_end = 16384 * PAGE_SIZE,
		.ram_limit = RAM_PAGES * PAGE_SIZE,
		.cache_granules = 2048,
		.most_granules = 4096,
	};
	pthread_t threads[RF_CPUS];

	memset(&run, 0, sizeof(run));
	run.seed = random_state = seed;
	host_reset(&geometry, 1, one_in(3) ? 600 : U64_MAX);
	rf_memory_is_short = one_in(3) ? often : NULL;
	start_domain(&run.domain, &run.link, 1 + random_below(RF_CPUS), &geometry, &policy);

	atomic_set_release(&run.running, RF_CPUS - 1);
	for (uintptr_t cpu = 1; cpu < RF_CPUS; cpu++)
		check(!pthread_create(&threads[cpu], NULL, run_thread, (void *)cpu));
	while (atomic_read(&run.running)) {
		/* Only a run in which pages were sent in place proves anything. */
		bool leaves = atomic_read(&run.sent_in_place) && one_in(8);

		policy.id = leaves ? RINGFENCE_POLICY_BOUNCE : RINGFENCE_POLICY_RECYCLE;
		adopt_policy(&run.domain, &policy);
		rf_domain_sweep(&run.domain, one_in(2));
		check(leaves || atomic_read(&run.domain.sockets->nr_mapped) <= 128 + RF_CPUS);
		for (unsigned int turn = 0; turn < 50; turn++)
			cpu_relax();
	}
	for (unsigned int cpu = 1; cpu < RF_CPUS; cpu++)
		check(!pthread_join(threads[cpu], NULL));
	check(atomic_read(&run.sent_in_place));

	for (unsigned int i = 0; i < 3; i++)
		rf_domain_sweep(&run.domain, true);
	check(!run.domain.sockets || !atomic_read(&run.domain.sockets->nr_pages));
	rf_domain_destroy(&run.domain);
	rf_link_destroy(&run.link);
	check(!host_pages());
}
