/* SPDX-License-Identifier: GPL-2.0 */
#ifndef EDU_H
#define EDU_H

#include <linux/dma-mapping.h>
#include <linux/pci.h>

/* In the device's own memory: what `read` fetched, and bytes that stay zero. */
#define FETCHED		0x40000
#define ZEROS		0x40800
#define WORD		8

#define MAX_HELD	4096

struct edu {
	struct pci_dev *pdev;
	struct device *dev;
	void __iomem *registers;
	u64 result;
	struct sg_table list;
	struct scatterlist entry;
	void *coherent;
	dma_addr_t coherent_address;
	size_t coherent_size;
	struct completion interrupted;
	unsigned int nr_held;
	dma_addr_t held[MAX_HELD];
	/* For the imitations. `addresses` are those of a ring's pages. */
	struct page_pool *pool;
	struct page *pooled;
	unsigned long nr_pages;
	struct page **pages;
	dma_addr_t *addresses;
};

/* Arguments are named in each command's comment. A direction is an enum dma_data_direction. */
#define COMMAND(name) static s64 command_##name(struct edu *edu, const u64 *arg)

#define ENTRY(name) { #name, command_##name }

struct edu_command {
	const char *name;
	s64 (*run)(struct edu *edu, const u64 *arg);
};

/* The device writes a word of zeros there. */
int edu_zero(struct edu *edu, dma_addr_t address);

/* An entry without a name ends them. */
extern const struct edu_command edu_imitations[];
int edu_imitate_probe(struct edu *edu);

#endif
