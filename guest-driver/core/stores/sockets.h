/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Socket pages: a pool that stays mapped read-only, into which TCP copies a sender's bytes. The
 * pool keeps a reference to each page, so no page gets another owner while it is mapped.
 *
 * The device must see only bytes that were meant for it. So a socket first gets pages that are not
 * mapped, under a ticket. The ticket is proven when a driver maps one of them for this domain, and
 * only then does the socket get mapped pages. A page that comes back unsent revokes the proof.
 */
#ifndef RF_SOCKETS_H
#define RF_SOCKETS_H

#include "../store.h"

/* 32 KiB, as Linux gives a socket. */
#define RF_SOCKET_PAGE_ORDER 3
#define RF_SOCKET_PAGE_SIZE (PAGE_SIZE << RF_SOCKET_PAGE_ORDER)
/* Two tickets that are this far apart share a place. The one that loses it has to be proven again. */
#define RF_PROOFS 4096

struct rf_socket_page {
	/* 0 if this place in the table is vacant. */
	u64 pfn;
	/* The buffers that drivers have mapped in it, or -1 if it takes none. */
	atomic_t buffers;
	/* The ticket and the route of the socket that it was last lent to. */
	u32 ticket;
	const void *route;
	bool was_sent;
	/* The lock of the page's lane covers writes to the rest. */
	bool is_mapped;
	u8 age;
	struct rf_socket_page *next;
};

struct rf_sockets {
	struct rf_store store;
	/* The address of physical address 0. It is 0 if the store can have no pages. */
	u64 base;
	/* A page's place follows from its number, and a page whose place is taken is not used. */
	struct rf_socket_page *pages;
	u64 place_mask;
	struct rf_socket_lane {
		/* A queue of the pages that sockets have, the oldest first. */
		struct rf_socket_page *lent, **end;
		unsigned int nr_lent;
		/* A stack, so that the pages that a burst added go idle. */
		struct rf_socket_page *free;
	} ____cacheline_aligned *lanes;
	/* The most pages that are mapped. As many again can be lent without a mapping. */
	u32 most;
	/* Whether the host has refused a page since the last sweep. */
	bool is_refused;
	bool is_watching;
	u32 proofs[RF_PROOFS];
	atomic_t nr_pages ____cacheline_aligned;
	atomic_t nr_mapped, last_ticket;
};

extern const struct rf_store_ops rf_sockets;

/* These run under RCU. */

/* NULL unless the store has a page at this physical address. */
static inline struct rf_socket_page *rf_socket_page_at(struct rf_sockets *sockets, u64 phys)
{
	u64 number = phys / RF_SOCKET_PAGE_SIZE;
	struct rf_socket_page *page = &sockets->pages[number & sockets->place_mask];

	return READ_ONCE(page->pfn) == number << RF_SOCKET_PAGE_ORDER ? page : NULL;
}

/* The ticket under which a socket has this page for this route, or 0. */
static inline u32 rf_socket_ticket(const struct rf_socket_page *page, u64 pfn, const void *route)
{
	u32 ticket = smp_load_acquire(&page->route) == route ? smp_load_acquire(&page->ticket) : 0;

	/* A sweep may have given the page's place to another since it was looked up. */
	return READ_ONCE(page->pfn) == pfn ? ticket : 0;
}

static inline bool rf_sockets_is_proven(struct rf_sockets *sockets, u32 ticket)
{
	return READ_ONCE(sockets->proofs[ticket % RF_PROOFS]) == ticket;
}

/* Whether another socket could be served. */
bool rf_sockets_have_room(struct rf_sockets *sockets);
/*
 * A page for a socket's next bytes, with a reference for the socket: its number, or 0. A socket
 * that has no ticket for this route passes 0, and gets a new one.
 */
u64 rf_sockets_lend(struct rf_sockets *sockets, u32 ticket, const void *route);

/* The address of a buffer for the device to read, or 0 if it is in no mapped page of the store. */
static __always_inline u64 rf_sockets_map(struct rf_store *store, u64 phys, u64 size, u64 dma_mask)
{
	struct rf_sockets *sockets = container_of(store, struct rf_sockets, store);
	struct rf_socket_page *page = rf_socket_page_at(sockets, phys);

	if (!page || sockets->base + phys + size - 1 > dma_mask)
		return 0;
	WRITE_ONCE(page->was_sent, true);
	if (unlikely(!atomic_inc_unless_negative(&page->buffers))) {
		u32 ticket = READ_ONCE(page->ticket);

		WRITE_ONCE(sockets->proofs[ticket % RF_PROOFS], ticket);
		return 0;
	}
	return rf_store_hold_plain(store, sockets->base + phys, VIRTIO_IOMMU_MAP_F_READ);
}

#endif
