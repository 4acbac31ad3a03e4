// SPDX-License-Identifier: GPL-2.0
/*
 * The frontend knows a driver by its name. A name that is written to the parameter `alias` becomes
 * one more of this driver's, to which a device can be bound through driver_override.
 */
#include <linux/module.h>

#include "edu.h"

struct alias {
	struct pci_driver driver;
	struct list_head node;
	char name[32];
};

/* The kernel's lock for module parameters covers it. */
static LIST_HEAD(aliases);

static int add_alias(const char *name, const struct kernel_param *parameter)
{
	struct alias *alias = kzalloc(sizeof(*alias), GFP_KERNEL);
	int error;

	if (!alias)
		return -ENOMEM;
	strscpy(alias->name, name, sizeof(alias->name));
	alias->driver = (struct pci_driver) {
		.name = strim(alias->name),
		.probe = edu_driver.probe,
		.dev_groups = edu_driver.dev_groups,
		.driver.pm = edu_driver.driver.pm,
	};
	error = pci_register_driver(&alias->driver);
	if (error)
		kfree(alias);
	else
		list_add(&alias->node, &aliases);
	return error;
}

module_param_call(alias, add_alias, NULL, NULL, 0200);

void edu_drop_aliases(void)
{
	struct alias *alias, *next;

	list_for_each_entry_safe(alias, next, &aliases, node) {
		pci_unregister_driver(&alias->driver);
		kfree(alias);
	}
}
