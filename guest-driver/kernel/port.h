/* SPDX-License-Identifier: GPL-2.0 */
/* The kernel's side of core/port.h. */
#ifndef RF_KERNEL_PORT_H
#define RF_KERNEL_PORT_H

#include <linux/atomic.h>
#include <linux/bitops.h>
#include <linux/hrtimer.h>
#include <linux/io.h>
#include <linux/log2.h>
#include <linux/mm.h>
#include <linux/percpu.h>
#include <linux/preempt.h>
#include <linux/rcupdate.h>
#include <linux/sched.h>
#include <linux/slab.h>
#include <linux/spinlock.h>
#include <linux/vmalloc.h>
#include <uapi/linux/virtio_iommu.h>

/* A sanitizer does not see into assembly. */
#define RF_CHECKS_MEMORY IS_ENABLED(CONFIG_KASAN)

struct rf_timer {
	struct hrtimer hrtimer;
	void (*expired)(struct rf_timer *timer);
};

/* For a lock that is held or not depending on a path that sparse cannot follow. */
#define rf_lock_until_later(lock, flags) \
	do { spin_lock_irqsave(lock, flags); __release(lock); } while (0)
#define rf_unlock_from_earlier(lock, flags) \
	do { __acquire(lock); spin_unlock_irqrestore(lock, flags); } while (0)

/* Also with bottom halves off, as they are for every transmit. */
#define rf_in_interrupt() in_interrupt()

/* NULL for slab memory, whose fields mean other things, and for what is not RAM. */
static inline struct folio *rf_folio_at(u64 phys)
{
	struct page *page = pfn_valid(PHYS_PFN(phys)) ? pfn_to_page(PHYS_PFN(phys)) : NULL;

	return page && !folio_test_slab(page_folio(page)) ? page_folio(page) : NULL;
}

/* Whether a process has pinned the page for a device. A page with very many users looks so too. */
static inline bool rf_is_pinned(u64 phys)
{
	struct folio *folio = rf_folio_at(phys);

	return folio && folio_maybe_dma_pinned(folio);
}

/* Whether the page belongs to a file or to a process. */
static inline bool rf_is_user_data(u64 phys)
{
	struct folio *folio = rf_folio_at(phys);

	return folio && READ_ONCE(folio->mapping);
}

/* Whether the page is as the allocator gave it out: it has one owner, and is nobody's data. */
static inline bool rf_is_fresh(u64 phys)
{
	struct folio *folio = rf_folio_at(phys);

	return folio && folio_ref_count(folio) == 1 && !folio->mapping;
}

/* Takes a reference, unless the page is free or is not the first of its allocation. */
static inline bool rf_page_try_hold(u64 pfn)
{
	return pfn_valid(pfn) && get_page_unless_zero(pfn_to_page(pfn));
}

static inline void rf_page_let_go(u64 pfn)
{
	put_page(pfn_to_page(pfn));
}

/* Zeroed pages. The first one's number, or 0. */
static inline u64 rf_pages_alloc(unsigned int order, gfp_t gfp)
{
	struct page *page = alloc_pages(gfp | __GFP_ZERO | __GFP_NOWARN, order);

	return page ? page_to_pfn(page) : 0;
}

static inline void rf_pages_free(u64 pfn, unsigned int order)
{
	__free_pages(pfn_to_page(pfn), order);
}

/* A socket's pages have this in their `private`, which the network stack does not use. */
#define RF_SOCKET_PAGE_MARK 0x72696e6766656e63UL

/* Zeroed pages that share one count of references. The first one's number, or 0. */
static inline u64 rf_socket_pages_alloc(unsigned int order)
{
	u64 pfn = rf_pages_alloc(order, GFP_NOWAIT | __GFP_COMP | __GFP_NOMEMALLOC);

	if (pfn)
		set_page_private(pfn_to_page(pfn), RF_SOCKET_PAGE_MARK);
	return pfn;
}

static inline void rf_socket_pages_get(u64 pfn)
{
	page_ref_inc(pfn_to_page(pfn));
}

/* Whether the reference from their allocation is the only one. */
static inline bool rf_socket_pages_are_unused(u64 pfn)
{
	return page_ref_count(pfn_to_page(pfn)) == 1;
}

/* Gives that reference up. */
static inline void rf_socket_pages_disown(u64 pfn)
{
	set_page_private(pfn_to_page(pfn), 0);
	put_page(pfn_to_page(pfn));
}

static inline bool rf_has_plenty_of_memory(void)
{
	return si_mem_available() > totalram_pages() / 2;
}

/* Of a page from vzalloc(). */
static inline u64 rf_pfn_of(void *memory)
{
	return vmalloc_to_pfn(memory);
}

/* The host's words are little-endian, as the CPU's are, so they can be changed atomically. */
#define rf_host_word(field) ((__force u32 *)&(field))
#define rf_host_long(field) ((__force u64 *)&(field))

/* Tokens: kmalloc'd bytes that are wanted only for their physical address. */
static inline void *rf_token_alloc(size_t size)
{
	return kmalloc(size, GFP_ATOMIC | __GFP_NOWARN);
}

static inline u64 rf_token_to_phys(void *token)
{
	return virt_to_phys(token);
}

static inline void rf_token_free(u64 phys)
{
	kfree(phys_to_virt(phys));
}

#endif
