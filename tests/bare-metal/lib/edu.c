#include "edu.h"
#include "pci.h"

#define SOURCE 0x80
#define TARGET 0x88
#define COUNT 0x90
#define COMMAND 0x98
#define RUN 1
#define TO_RAM 2
#define OWN_MEMORY 0x40000

uint32_t edu_open(unsigned int n)
{
	uint32_t edu = pci_find(0x1234, 0x11e8, n);

	pci_enable(edu);
	return edu;
}

/* The device ignores a write to the upper half alone, and only the FPU moves 8 bytes at once. */
static void write64(uintptr_t address, uint64_t value)
{
	__asm__ volatile("fninit; fildq %1; fistpq %0" : "=m"(*(uint64_t *)address) : "m"(value));
}

void edu_start_write(uint32_t edu, uint64_t address)
{
	uintptr_t registers = pci_bar(edu, 0);

	write64(registers + SOURCE, OWN_MEMORY);
	write64(registers + TARGET, address);
	write64(registers + COUNT, 4);
	REGISTER(uint32_t, registers, COMMAND) = RUN | TO_RAM;
}

void edu_wait(uint32_t edu)
{
	uintptr_t registers = pci_bar(edu, 0);

	while (REGISTER(uint32_t, registers, COMMAND) & RUN)
		;
}

bool edu_reaches(uint32_t edu, uint64_t address, volatile uint32_t *word)
{
	*word = 0x5a5a5a5a;
	edu_start_write(edu, address);
	edu_wait(edu);
	return *word != 0x5a5a5a5a;
}
