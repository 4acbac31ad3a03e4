/* SPDX-License-Identifier: GPL-2.0 */
/* The differences between kernels in Linux's list of balloon pages. compat.h has all the others. */
#ifndef RF_COMPAT_BALLOON_H
#define RF_COMPAT_BALLOON_H

#include <linux/vmstat.h>

#include "kernel_features.h"

#ifdef RF_HAS_BALLOON_HEADER
#include <linux/balloon.h>
#else
#include <linux/balloon_compaction.h>
#endif

/* Only a balloon driver brings that list into a kernel. Without it, ours holds nothing. */
#if defined(CONFIG_BALLOON) || defined(CONFIG_MEMORY_BALLOON)
#define RF_CAN_BALLOON true
#else
#define RF_CAN_BALLOON false
#define balloon_page_list_enqueue(list, pages) ((void)(pages))
#define balloon_page_list_dequeue(list, pages, count) 0
#endif

#if defined(CONFIG_BALLOON_MIGRATION) || defined(CONFIG_BALLOON_COMPACTION)
#define RF_BALLOON_GFP GFP_HIGHUSER_MOVABLE
#else
#define RF_BALLOON_GFP GFP_HIGHUSER
#endif

#ifdef RF_HAS_BALLOON_INODE
#error "this kernel lacks movable_operations for balloon pages, which came with Linux 6.0"
#endif

#ifndef RF_HAS_BALLOON_FINALIZE
#define balloon_page_finalize balloon_page_delete
#endif

/* The end of a migration. Newer kernels do it themselves, and keep the list's lock private. */
static inline void rf_balloon_swap_pages(struct balloon_dev_info *list, struct page *new,
					 struct page *old)
{
#ifdef RF_HAS_BALLOON_LOCK
	unsigned long flags;

	get_page(new);
	spin_lock_irqsave(&list->pages_lock, flags);
	balloon_page_insert(list, new);
	balloon_page_finalize(old);
	list->isolated_pages--;
#ifdef CONFIG_BALLOON_COMPACTION
	__count_vm_event(BALLOON_MIGRATE);
#endif
	spin_unlock_irqrestore(&list->pages_lock, flags);
	put_page(old);
#endif
}

#endif
