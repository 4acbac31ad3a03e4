// SPDX-License-Identifier: GPL-2.0
/*
 * A driver for QEMU's edu device that does whatever a test says, right or wrong.
 * Bound to a NIC through driver_override, it lets a test program that NIC's registers and rings.
 * Write a command and its numbers to the device's `command` file; read its result from there.
 */
#include <linux/delay.h>
#include <linux/dma-mapping.h>
#include <linux/interrupt.h>
#include <linux/io-64-nonatomic-lo-hi.h>
#include <linux/iopoll.h>
#include <linux/mman.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/rtnetlink.h>
#include <linux/vmalloc.h>

#include "edu.h"

#define IRQ_STATUS	0x24
#define IRQ_RAISE	0x60
#define IRQ_ACKNOWLEDGE	0x64
#define DMA_SOURCE	0x80
#define DMA_TARGET	0x88
#define DMA_COUNT	0x90
#define DMA_COMMAND	0x98
#define DMA_RUN		1
#define DMA_TO_RAM	2

#define WINDOW_BAR	2
#define TIMEOUT_US	(20 * USEC_PER_SEC)

/* size: the physical address of new pages, which last as long as the device is bound. */
COMMAND(alloc)
{
	unsigned long pages = devm_get_free_pages(edu->dev, GFP_KERNEL, get_order(arg[0]));

	return pages ? virt_to_phys((void *)pages) : -ENOMEM;
}

/* phys, value */
COMMAND(poke)
{
	WRITE_ONCE(*(u64 *)phys_to_virt(arg[0]), arg[1]);
	return 0;
}

/* phys */
COMMAND(peek)
{
	return READ_ONCE(*(u64 *)phys_to_virt(arg[0])) & S64_MAX;
}

/* bits */
COMMAND(mask)
{
	return dma_set_mask_and_coherent(edu->dev, DMA_BIT_MASK(arg[0]));
}

static s64 checked(struct edu *edu, dma_addr_t address)
{
	return dma_mapping_error(edu->dev, address) ? -ENOMEM : address;
}

/* phys, size, direction */
COMMAND(map)
{
	return checked(edu, dma_map_single(edu->dev, phys_to_virt(arg[0]), arg[1], arg[2]));
}

/* phys, size, direction */
COMMAND(map_page)
{
	return checked(edu, dma_map_page(edu->dev, pfn_to_page(PHYS_PFN(arg[0])),
					 offset_in_page(arg[0]), arg[1], arg[2]));
}

/* address, size, direction */
COMMAND(unmap)
{
	dma_unmap_single(edu->dev, arg[0], arg[1], arg[2]);
	return 0;
}

/* phys, size, direction, ways: one at a time. */
COMMAND(map_as)
{
	struct page *page = pfn_to_page(PHYS_PFN(arg[0]));
	unsigned int offset = offset_in_page(arg[0]);
	s64 address = -ENOMEM;

	sg_init_table(&edu->entry, 1);
	sg_set_page(&edu->entry, page, arg[1], offset);
	if (arg[3] & IN_SOFTIRQ)
		local_bh_disable();
	if (!(arg[3] & AS_LIST))
		address = checked(edu, dma_map_page_attrs(edu->dev, page, offset, arg[1], arg[2],
							  edu_attrs_of(arg[3])));
	else if (dma_map_sg_attrs(edu->dev, &edu->entry, 1, arg[2], edu_attrs_of(arg[3])))
		address = sg_dma_address(&edu->entry);
	if (arg[3] & IN_SOFTIRQ)
		local_bh_enable();
	return address;
}

/* address, size, direction, ways */
COMMAND(unmap_as)
{
	if (arg[3] & AS_LIST)
		dma_unmap_sg_attrs(edu->dev, &edu->entry, 1, arg[2], edu_attrs_of(arg[3]));
	else
		dma_unmap_page_attrs(edu->dev, arg[0], arg[1], arg[2], edu_attrs_of(arg[3]));
	return 0;
}

/* The physical address of a new page of the calling process, pinned as RDMA and AF_XDP pin theirs. */
COMMAND(pin)
{
	unsigned long address = vm_mmap(NULL, 0, PAGE_SIZE, PROT_READ | PROT_WRITE,
					MAP_SHARED | MAP_ANONYMOUS, 0);
	struct page *page;

	if (IS_ERR_VALUE(address) ||
	    pin_user_pages_fast(address, 1, FOLL_WRITE | FOLL_LONGTERM, &page) != 1)
		return -ENOMEM;
	return page_to_phys(page);
}

/*
 * phys: frees a page from `alloc`, and allocates pages until it has that one again. With interrupts
 * on, a NIC could take it first. It may have gone to the free list of any kind of page.
 */
COMMAND(reallocate)
{
	static const gfp_t kinds[] = { 0, __GFP_MOVABLE, __GFP_RECLAIMABLE };
	unsigned long freed = (unsigned long)phys_to_virt(arg[0]), got = 0;

	local_irq_disable();
	devm_free_pages(edu->dev, freed);
	for (unsigned int i = 0; i < MAX_HELD && got != freed; i++)
		got = devm_get_free_pages(edu->dev, GFP_ATOMIC | kinds[i % ARRAY_SIZE(kinds)], 0);
	local_irq_enable();
	return got == freed ? 0 : -EBUSY;
}

/* phys: frees pages from `alloc`. */
COMMAND(free)
{
	devm_free_pages(edu->dev, (unsigned long)phys_to_virt(arg[0]));
	return 0;
}

/* phys, size: allocates blocks of this size until it has the one that `free` gave up. */
COMMAND(take_back)
{
	gfp_t gfp = (GFP_KERNEL & ~__GFP_RECLAIM) | __GFP_MEMALLOC | __GFP_NOWARN;
	unsigned long wanted = (unsigned long)phys_to_virt(arg[0]), got;
	struct page *page, *next;
	LIST_HEAD(others);

	while ((got = __get_free_pages(gfp, get_order(arg[1]))) && got != wanted)
		list_add(&virt_to_page((void *)got)->lru, &others);
	list_for_each_entry_safe(page, next, &others, lru) {
		list_del(&page->lru);
		__free_pages(page, get_order(arg[1]));
	}
	return got == wanted ? 0 : -EBUSY;
}

/* address, size, direction */
COMMAND(for_cpu)
{
	dma_sync_single_for_cpu(edu->dev, arg[0], arg[1], arg[2]);
	return 0;
}

/* address, size, direction */
COMMAND(for_device)
{
	dma_sync_single_for_device(edu->dev, arg[0], arg[1], arg[2]);
	return 0;
}

/* phys, count, stride: a list of single pages that the device may write. */
COMMAND(map_list)
{
	struct scatterlist *sg;
	int i, error = sg_alloc_table(&edu->list, arg[1], GFP_KERNEL);

	if (error)
		return error;
	for_each_sgtable_sg(&edu->list, sg, i)
		sg_set_buf(sg, phys_to_virt(arg[0] + i * arg[2]), PAGE_SIZE);
	error = dma_map_sgtable(edu->dev, &edu->list, DMA_FROM_DEVICE, 0);
	if (error)
		sg_free_table(&edu->list);
	return error;
}

/* index: the address of that page of the list. */
COMMAND(list_address)
{
	struct sg_dma_page_iter pages;

	for_each_sgtable_dma_page(&edu->list, &pages, arg[0])
		return sg_page_iter_dma_address(&pages);
	return -ENOENT;
}

COMMAND(unmap_list)
{
	dma_sync_sgtable_for_cpu(edu->dev, &edu->list, DMA_FROM_DEVICE);
	dma_unmap_sgtable(edu->dev, &edu->list, DMA_FROM_DEVICE, 0);
	sg_free_table(&edu->list);
	return 0;
}

/* size, or 0 for a page: the address of new coherent memory. */
COMMAND(coherent)
{
	edu->coherent_size = arg[0] ?: PAGE_SIZE;
	edu->coherent = dma_alloc_coherent(edu->dev, edu->coherent_size, &edu->coherent_address,
					   GFP_KERNEL);
	return edu->coherent ? edu->coherent_address : -ENOMEM;
}

/* offset: 0, or that of a page in more memory than the page allocator has in one piece. */
COMMAND(coherent_phys)
{
	void *memory = edu->coherent + arg[0];
	struct page *page = is_vmalloc_addr(memory) ? vmalloc_to_page(memory) : virt_to_page(memory);

	/* So that a test can still watch the page once it is freed. */
	get_page(page);
	return page_to_phys(page);
}

COMMAND(free_coherent)
{
	dma_free_coherent(edu->dev, edu->coherent_size, edu->coherent, edu->coherent_address);
	return 0;
}

/* phys, pages, ways: maps them one by one until one fails, and says how many it holds in all. */
COMMAND(hold)
{
	for (u64 i = 0; i < arg[1] && edu->nr_held < MAX_HELD; i++) {
		dma_addr_t address = dma_map_single_attrs(edu->dev,
							  phys_to_virt(arg[0] + i * PAGE_SIZE), PAGE_SIZE,
							  DMA_FROM_DEVICE, edu_attrs_of(arg[2]));

		if (dma_mapping_error(edu->dev, address))
			break;
		edu->held[edu->nr_held++] = address;
	}
	return edu->nr_held;
}

COMMAND(release)
{
	while (edu->nr_held)
		dma_unmap_single(edu->dev, edu->held[--edu->nr_held], PAGE_SIZE, DMA_FROM_DEVICE);
	return 0;
}

/* offset */
COMMAND(read)
{
	return readl(edu->registers + arg[0]);
}

/* offset, value */
COMMAND(write)
{
	writel(arg[1], edu->registers + arg[0]);
	return 0;
}

/* offset, value: the same write, through the window in an Intel NIC's I/O BAR. */
COMMAND(write_by_port)
{
	if (!(pci_resource_flags(edu->pdev, WINDOW_BAR) & IORESOURCE_IO))
		return -ENODEV;
	outl(arg[0], pci_resource_start(edu->pdev, WINDOW_BAR));
	outl(arg[1], pci_resource_start(edu->pdev, WINDOW_BAR) + 4);
	return 0;
}

static enum { RTNL_FREE, RTNL_HELD } rtnl_state;

static void keep_rtnl(struct work_struct *work)
{
	rtnl_lock();
	WRITE_ONCE(rtnl_state, RTNL_HELD);
	while (READ_ONCE(rtnl_state) == RTNL_HELD)
		msleep(20);
	rtnl_unlock();
}
static DECLARE_WORK(rtnl_keeper, keep_rtnl);

/* held: takes the network stack's lock, as a stuck driver would, or gives it back. */
COMMAND(hold_rtnl)
{
	WRITE_ONCE(rtnl_state, RTNL_FREE);
	flush_work(&rtnl_keeper);
	if (arg[0])
		schedule_work(&rtnl_keeper);
	while (arg[0] && READ_ONCE(rtnl_state) != RTNL_HELD)
		msleep(20);
	return 0;
}

static int transfer(struct edu *edu, u64 source, u64 target, u32 direction)
{
	u32 command;

	writeq(source, edu->registers + DMA_SOURCE);
	writeq(target, edu->registers + DMA_TARGET);
	writeq(WORD, edu->registers + DMA_COUNT);
	writel(DMA_RUN | direction, edu->registers + DMA_COMMAND);
	return readl_poll_timeout(edu->registers + DMA_COMMAND, command, !(command & DMA_RUN),
				  10 * USEC_PER_MSEC, TIMEOUT_US);
}

int edu_zero(struct edu *edu, dma_addr_t address)
{
	return transfer(edu, ZEROS, address, DMA_TO_RAM);
}

/* address */
COMMAND(zero)
{
	return edu_zero(edu, arg[0]);
}

/* address: the device reads a word. */
COMMAND(fetch)
{
	return transfer(edu, arg[0], FETCHED, 0);
}

/* from, to: the device reads a word and writes it. */
COMMAND(copy)
{
	return transfer(edu, arg[0], FETCHED, 0) ?: transfer(edu, FETCHED, arg[1], DMA_TO_RAM);
}

/* address: the device writes the word that it read last. */
COMMAND(deliver)
{
	return transfer(edu, FETCHED, arg[0], DMA_TO_RAM);
}

static irqreturn_t on_interrupt(int irq, void *context)
{
	struct edu *edu = context;
	u32 status = readl(edu->registers + IRQ_STATUS);

	if (!status)
		return IRQ_NONE;
	writel(status, edu->registers + IRQ_ACKNOWLEDGE);
	complete(&edu->interrupted);
	return IRQ_HANDLED;
}

/* msi, count: raises that many interrupts in turn, and says how many came. */
COMMAND(interrupts)
{
	int came = 0, error;

	error = pci_alloc_irq_vectors(edu->pdev, 1, 1, arg[0] ? PCI_IRQ_MSI : PCI_IRQ_INTX);
	if (error < 0)
		return error;
	error = pci_request_irq(edu->pdev, 0, on_interrupt, NULL, edu, KBUILD_MODNAME);
	if (!error) {
		for (u64 i = 0; i < arg[1]; i++) {
			writel(1, edu->registers + IRQ_RAISE);
			came += !!wait_for_completion_timeout(&edu->interrupted,
							      usecs_to_jiffies(TIMEOUT_US));
		}
		pci_free_irq(edu->pdev, 0, edu);
	}
	pci_free_irq_vectors(edu->pdev);
	return error ?: came;
}

static const struct edu_command commands[] = {
	ENTRY(alloc), ENTRY(poke), ENTRY(peek), ENTRY(mask), ENTRY(map), ENTRY(map_page),
	ENTRY(unmap), ENTRY(for_cpu), ENTRY(for_device),
	ENTRY(map_list), ENTRY(list_address), ENTRY(unmap_list),
	ENTRY(coherent), ENTRY(coherent_phys), ENTRY(free_coherent), ENTRY(hold), ENTRY(release),
	ENTRY(read), ENTRY(write), ENTRY(write_by_port), ENTRY(zero), ENTRY(copy), ENTRY(interrupts),
	ENTRY(hold_rtnl), ENTRY(map_as), ENTRY(unmap_as), ENTRY(pin), ENTRY(reallocate), ENTRY(free), ENTRY(take_back), ENTRY(deliver),
	ENTRY(fetch), {}
};

static const struct edu_command *find(const struct edu_command *command, const char *name)
{
	while (command->name && strcmp(command->name, name))
		command++;
	return command->name ? command : NULL;
}

static ssize_t command_store(struct device *dev, struct device_attribute *attribute,
			     const char *text, size_t length)
{
	struct edu *edu = dev_get_drvdata(dev);
	const struct edu_command *command;
	u64 arg[4] = {};
	char name[16];

	if (sscanf(text, "%15s %llu %llu %llu %llu", name, &arg[0], &arg[1], &arg[2], &arg[3]) < 1)
		return -EINVAL;
	command = find(commands, name) ?: find(edu_imitations, name);
	if (!command)
		return -EINVAL;
	edu->result = command->run(edu, arg);
	return length;
}

/* Negative for an error. */
static ssize_t command_show(struct device *dev, struct device_attribute *attribute, char *text)
{
	return sysfs_emit(text, "%lld\n", ((struct edu *)dev_get_drvdata(dev))->result);
}
static DEVICE_ATTR_RW(command);

static struct attribute *edu_attrs[] = { &dev_attr_command.attr, NULL };
ATTRIBUTE_GROUPS(edu);

static int edu_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	struct edu *edu = devm_kzalloc(&pdev->dev, sizeof(*edu), GFP_KERNEL);
	int error;

	if (!edu)
		return -ENOMEM;
	error = pcim_enable_device(pdev) ?: dma_set_mask_and_coherent(&pdev->dev, DMA_BIT_MASK(48));
	if (error)
		return error;
	edu->registers = pcim_iomap(pdev, 0, 0);
	if (!edu->registers)
		return -ENOMEM;
	edu->pdev = pdev;
	edu->dev = &pdev->dev;
	init_completion(&edu->interrupted);
	pci_set_drvdata(pdev, edu);
	pci_set_master(pdev);
	return edu_imitate_probe(edu);
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(0x1234, 0x11e8) }, {} };

struct pci_driver edu_driver = {
	.name = KBUILD_MODNAME,
	.id_table = ids,
	.probe = edu_probe,
	.dev_groups = edu_groups,
};

static bool parks;
module_param(parks, bool, 0444);
MODULE_PARM_DESC(parks, "Have the callbacks for hibernation, and keep all mappings through them");

static int edu_freeze(struct device *dev)
{
	pci_clear_master(to_pci_dev(dev));
	return 0;
}

static int edu_restore(struct device *dev)
{
	pci_set_master(to_pci_dev(dev));
	return 0;
}

static DEFINE_SIMPLE_DEV_PM_OPS(edu_pm, edu_freeze, edu_restore);

static int __init edu_init(void)
{
	edu_driver.driver.pm = parks ? &edu_pm : NULL;
	return pci_register_driver(&edu_driver);
}
module_init(edu_init);

static void __exit edu_exit(void)
{
	edu_drop_aliases();
	pci_unregister_driver(&edu_driver);
}
module_exit(edu_exit);

MODULE_DESCRIPTION("A scriptable driver for QEMU's edu device");
MODULE_LICENSE("GPL");
