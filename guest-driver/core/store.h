/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A store holds buffers: it gives each an address, and gets every sync and unmap of that address.
 * A policy chooses among stores. One that the policy in force does not use is retired: it keeps
 * nothing idle, and goes with its last buffer.
 */
#ifndef RF_STORE_H
#define RF_STORE_H

#include "flush.h"
#include "request.h"
#include "settings.h"

/* What this many agings have found idle goes at the next. */
#define RF_AGINGS_PER_IDLE_TIME 2

/* What a buffer exposes if it is mapped where it is. */
#define RF_EXPOSES_PAGES \
	(RINGFENCE_EXPOSES_READS | RINGFENCE_EXPOSES_WRITES | RINGFENCE_EXPOSES_UNCOPIED)

/* A store as a policy wants it. */
struct rf_store_use {
	const struct rf_store_ops *ops;
	/* What its buffers expose besides themselves, given those that the policy puts there. */
	u32 exposure;
	/* Whether a mapping stays for reuse after its last buffer. */
	bool keeps_idle;
};

struct rf_store {
	struct rf_owner owner;
	/* What follows is seldom written. */
	const struct rf_store_ops *ops ____cacheline_aligned;
	struct rf_domain *domain;
	/* Their sum is the buffers that it holds. */
	long __percpu *buffers;
	/* The link's, and what `ops` has for the unmap of one buffer. Each saves the short way a load. */
	struct ringfence_counters __percpu *counters;
	void (*unmap_one)(struct rf_store *store, u64 address, u64 size, bool skip_sync);
	struct rf_store *next;
	/* With `ops`, these say which uses it can serve. */
	u32 exposure;
	unsigned long shape;
	bool is_retired;
	/* Buffers that it held when the domain's NICs were last seen closed. */
	long lasting;
};

/* Every operation is optional. */
struct rf_store_ops {
	/* Of the store's own structure, which starts with a struct rf_store. */
	size_t size;
	/* Whether a buffer exposes the whole granule around it. */
	bool maps_granules;

	/* These may sleep, and no two of them run at once. */

	/* The settings that the store cannot change while it lasts, as one number. */
	unsigned long (*shape)(const struct rf_settings *settings);
	/* After a failure, only `stop` is called. */
	int (*start)(struct rf_store *store, const struct rf_settings *settings);
	/* Takes the other settings. Without a `use` the store retires. Buffers come and go. */
	void (*tune)(struct rf_store *store, const struct rf_store_use *use,
		     const struct rf_settings *settings);
	/* Gives back what it may not keep. Comes a grace period after `tune`, and each second. */
	void (*sweep)(struct rf_store *store, bool ages);
	/* RAM now ends at this page. After a failure the store serves only what it did. */
	int (*grow)(struct rf_store *store, u64 ram_pages);
	/* Tells a host that was reset what it has forgotten, apart from the maps of buffers. */
	int (*wake)(struct rf_store *store);
	/* False if none of its buffers that a device can write needs a sync. Without this, all do. */
	bool (*syncs_received)(struct rf_store *store);
	/* The store has no addresses any more. */
	void (*stop)(struct rf_store *store);

	/* These run under RCU, in any context. */

	/* For a store of coherent memory. A policy calls the others by their names. */
	u64 (*map)(struct rf_store *store, struct rf_txn *txn, const struct rf_map_request *request,
		   const struct rf_segment *segment);
	void (*unmap)(struct rf_store *store, struct rf_txn *txn, u64 address, u64 size,
		      bool skip_sync);
	/* The same for a buffer that is unmapped by itself, and mostly needs no transaction. */
	void (*unmap_one)(struct rf_store *store, u64 address, u64 size, bool skip_sync);
	/* Both take any part of a buffer. A store has both or neither. */
	void (*sync_for_cpu)(struct rf_store *store, u64 address, u64 size);
	void (*sync_for_device)(struct rf_store *store, u64 address, u64 size);
	/* Gives back every mapping and address that no buffer uses. */
	void (*reclaim)(struct rf_store *store);
	/* Queues the unmaps of what it keeps idle of these physical pages. */
	void (*forget)(struct rf_store *store, struct rf_range pages);
};

#define rf_for_each_store(store, domain) \
	for (struct rf_store *store = smp_load_acquire(&(domain)->stores); store; \
	     store = smp_load_acquire(&store->next))

u32 rf_exposure_of(const struct rf_store_use *use, const struct rf_settings *settings);
/* Finds the domain's store for this use, or makes one that starts retired. */
int rf_store_get(struct rf_store **found, struct rf_domain *domain, const struct rf_store_use *use,
		 const struct rf_settings *settings);
/* The store must be retired. Buffers that it still has are unmapped. */
void rf_store_destroy(struct rf_store *store);
/* The store's `unmap`, in a transaction of its own. */
void rf_store_unmap_in_txn(struct rf_store *store, u64 address, u64 size, bool skip_sync);

/* Exact once no map can reach it and its buffers stand still. */
static inline long rf_store_buffers(const struct rf_store *store)
{
	return rf_sum(store->buffers);
}

/* The shape of a store that can change everything but its granule. */
static inline unsigned long rf_granule_shape(const struct rf_settings *settings)
{
	return settings->granule_order;
}

/* A store's map ends with this. */
static inline u64 rf_store_hold(struct rf_store *store, u64 address)
{
	this_cpu_add(*store->buffers, 1);
	return address;
}

/* A map that has gone the short way ends with this. */
static inline u64 rf_store_hold_plain(struct rf_store *store, u64 address, u32 access)
{
	struct ringfence_counters __percpu *counters = store->counters;

	this_cpu_add(counters->maps[access - 1ULL], 1);
	this_cpu_add(counters->reuses[access - 1ULL], 1);
	return rf_store_hold(store, address);
}

/* NULL for an address that nobody has, such as one that an unbound driver left. */
static inline struct rf_store *rf_store_at(struct rf_domain *domain, u64 address)
{
	const struct rf_space *space = &domain->space;
	u64 io_page = address >> PAGE_SHIFT;
	struct rf_owner *owner;

	if (io_page < space->arena_pages)
		owner = READ_ONCE(domain->arena.word_owners[io_page / RF_WORD_PAGES]);
	else
		owner = READ_ONCE(space->windows[min_t(u64, io_page >> space->window_shift, RF_WINDOWS)]);
	return owner ? container_of(owner, struct rf_store, owner) : NULL;
}

#endif
