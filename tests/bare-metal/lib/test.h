/* What every test includes. */
#pragma once

#include "edu.h"
#include "iommu.h"
#include "report.h"

/* An I/O address that is nothing like the physical ones. */
#define IO 0x123400000ULL

static volatile uint32_t pages[8][PAGE / 4] PAGE_ALIGNED;

/* Maps page n for reading and writing at IO + n pages. */
static inline int map_page(uint32_t domain, unsigned int n)
{
	return iommu_map(domain, IO + n * PAGE, PAGE, PHYS(pages[n]), READ | WRITE);
}

static inline bool reaches_page(uint32_t edu, unsigned int n)
{
	return edu_reaches(edu, IO + n * PAGE, pages[n]);
}
