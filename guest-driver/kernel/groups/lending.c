// SPDX-License-Identifier: GPL-2.0
/*
 * Lending a group to a driver in user space, and taking it back. The IOMMU core attaches devices
 * one by one, but the host has one address space for a group, so the first moves them all.
 */
#include "groups.h"

void rf_group_lend(struct rf_group *group)
{
	lockdep_assert_held(&group->frontend->groups_lock);
	if (group->user_domain)
		rf_user_domain_leave(group);
	if (group->is_lent)
		return;
	group->is_lent = true;
	rf_domain_drop(&group->domain, RF_EVERY_BUFFER);
	rf_group_move(group, RF_EMPTY_DOMAIN);
}

int rf_attach_blocked(RF_ATTACHMENT)
{
	struct rf_group *group = rf_group_of(dev);

	guard(mutex)(&group->frontend->groups_lock);
	rf_group_lend(group);
	return 0;
}

/* The core allows no failure here, so a group that cannot start stays closed. */
int rf_attach_default(RF_ATTACHMENT)
{
	struct rf_group *group = rf_group_of(dev);

	set_dma_ops(dev, &rf_dma_ops);
	guard(mutex)(&group->frontend->groups_lock);
	if (!group->is_lent)
		return 0;
	if (group->user_domain)
		rf_user_domain_leave(group);
	group->is_lent = false;
	rf_group_move(group, group->domain.id);
	rf_group_start(group);
	return 0;
}
