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
	unsigned long nr_pages, next_page, ring_attrs;
	enum dma_data_direction ring_direction;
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

/* The ways in which other drivers map, as bits. */
#define SKIPS_SYNC	1
#define IN_SOFTIRQ	2
#define AS_LIST		4

static inline unsigned long edu_attrs_of(u64 ways)
{
	return ways & SKIPS_SYNC ? DMA_ATTR_SKIP_CPU_SYNC : 0;
}

/* The device writes a word of zeros there. */
int edu_zero(struct edu *edu, dma_addr_t address);

extern struct pci_driver edu_driver;
void edu_drop_aliases(void);

/* An entry without a name ends them. */
extern const struct edu_command edu_imitations[];
int edu_imitate_probe(struct edu *edu);

#endif
