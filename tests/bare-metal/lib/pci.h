/* Functions on bus 0. A function's number is also its endpoint id. */
#pragma once

#include <linux/pci_regs.h>

#include "machine.h"

static inline uint32_t pci_read(uint32_t function, uint32_t offset)
{
	outl(0xcf8, 1U << 31 | function << 8 | offset);
	return inl(0xcfc);
}

static inline void pci_write(uint32_t function, uint32_t offset, uint32_t value)
{
	outl(0xcf8, 1U << 31 | function << 8 | offset);
	outl(0xcfc, value);
}

/* Returns 0 if there are no more than `skip` such functions. */
static inline uint32_t pci_find(uint32_t vendor, uint32_t device, unsigned int skip)
{
	for (uint32_t function = 1; function < 256; function++)
		if (pci_read(function, PCI_VENDOR_ID) == (device << 16 | vendor) && !skip--)
			return function;
	return 0;
}

static inline uintptr_t pci_bar(uint32_t function, unsigned int bar)
{
	return pci_read(function, PCI_BASE_ADDRESS_0 + 4 * bar) & ~15U;
}

static inline void pci_enable(uint32_t function)
{
	pci_write(function, PCI_COMMAND, PCI_COMMAND_IO | PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER);
}
