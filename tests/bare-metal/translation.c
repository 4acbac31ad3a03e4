/* What MAP and UNMAP let a device do. */
#include "lib/pci.h"
#include "lib/test.h"

int main(void)
{
	uint32_t edu = edu_open(0), unknown = 0x7f;

	report(!edu_reaches(edu, PHYS(pages[0]), pages[0]), "DMA is blocked before a driver starts");
	iommu_start(0, 0);
	report(iommu_attach(1, edu, 0) == STATUS(OK), "attach");
	report(!reaches_page(edu, 0), "a new domain is empty");
	report(map_page(1, 0) == STATUS(OK) && reaches_page(edu, 0), "a mapped page is written");
	report(!edu_reaches(edu, PHYS(pages[0]), pages[0]), "not at its physical address");
	report(iommu_map(1, IO + PAGE, PAGE, PHYS(pages[1]), READ) == STATUS(OK) &&
	       !reaches_page(edu, 1), "a read-only page is not written");

	report(map_page(1, 0) == STATUS(INVAL), "a map over a mapping: INVAL");
	report(map_page(2, 2) == STATUS(NOENT), "a map in no domain: NOENT");
	report(iommu_map(1, 1, PAGE, 0, READ) == STATUS(RANGE), "an unaligned map: RANGE");
	report(iommu_map(1, 0, PAGE, 0, 0x80) == STATUS(INVAL), "an unknown flag: INVAL");
	report(iommu_map(1, 0, PAGE, pci_bar(edu, 0), WRITE) == STATUS(RANGE), "a map of a BAR: RANGE");
	report(iommu_request(&unknown, sizeof(unknown), 0) == NO_REPLY, "an unknown request: no reply");

	iommu_map(1, IO + 4 * PAGE, 2 * PAGE, PHYS(pages[4]), WRITE);
	report(iommu_unmap(1, IO, 5 * PAGE) == STATUS(RANGE) && reaches_page(edu, 0) &&
	       reaches_page(edu, 5), "an unmap that would split a mapping: RANGE, and nothing goes");
	map_page(1, 7);
	report(iommu_unmap(1, IO, 7 * PAGE) == STATUS(OK) && !reaches_page(edu, 0) &&
	       !reaches_page(edu, 5), "an unmap over several mappings and gaps takes them all");
	report(reaches_page(edu, 7), "and leaves the next");

	edu_start_write(edu, IO + 7 * PAGE);
	iommu_reset();
	/* The write is 100 ms away, but on a slow host it may have come before the reset. */
	pages[7][0] = 1;
	edu_wait(edu);
	report(pages[7][0] == 1, "nothing lands after a reset");
	report(!(pci_read(edu, PCI_COMMAND) & PCI_COMMAND_MASTER), "a reset stops the device");
	edu_open(0);
	iommu_start(0, 0);
	iommu_attach(1, edu, 0);
	report(!reaches_page(edu, 7) && map_page(1, 7) == STATUS(OK) && reaches_page(edu, 7),
	       "after a reset the domain starts empty");
	return report_summary();
}
