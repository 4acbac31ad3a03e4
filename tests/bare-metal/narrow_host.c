/* A host with 39 address bits and 1024 mappings. */
#include "lib/test.h"

#define END (1ULL << 39)
#define MSI_HOLE 0xfee00000
#define LIMIT 1024

int main(void)
{
	const struct virtio_iommu_probe_resv_mem *hole = (void *)iommu_reply;
	uint32_t edu = edu_open(0), made = 0;

	iommu_start(0, 0);
	report(iommu_config->input_range.end == END - 1, "the input range is the host's");
	report(iommu_config->page_size_mask & PAGE, "the page sizes include 4 KiB");
	report(iommu_probe(edu) == STATUS(OK) && hole->start == MSI_HOLE &&
	       hole->subtype == VIRTIO_IOMMU_RESV_MEM_T_MSI, "the first PROBE has the host's hole");
	report(iommu_probe(0x4242) == STATUS(NOENT), "a PROBE of no endpoint: NOENT");

	iommu_attach(1, edu, 0);
	report(iommu_map(1, END, PAGE, 0, READ) == STATUS(RANGE), "a map past the range: RANGE");
	report(iommu_map(1, MSI_HOLE - PAGE, 2 * PAGE, 0, READ) == STATUS(RANGE),
	       "a map into the hole: RANGE");
	report(iommu_map(1, END - PAGE, PAGE, PHYS(pages[1]), WRITE) == STATUS(OK) &&
	       edu_reaches(edu, END - PAGE, pages[1]), "the last page works");

	while (made < 2 * LIMIT && iommu_map(1, made * PAGE, PAGE, 0, READ) == STATUS(OK))
		made++;
	report(made == LIMIT - 1, "maps succeed up to the host's limit");
	report(map_page(1, 0) == STATUS(NOMEM) && !reaches_page(edu, 0), "then NOMEM, and no mapping");
	iommu_unmap(1, 0, PAGE);
	report(map_page(1, 0) == STATUS(OK) && reaches_page(edu, 0), "an unmap makes room");
	return report_summary();
}
