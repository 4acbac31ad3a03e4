// SPDX-License-Identifier: GPL-2.0
/* Puts the line that is written to the parameter `say` in the log, as the kernel's own. */
#include <linux/moduleparam.h>
#include <linux/printk.h>

static int say(const char *line, const struct kernel_param *parameter)
{
	pr_err("%s", line);
	return 0;
}

module_param_call(say, say, NULL, NULL, 0200);
