/* Ports and registers. Paging is off, so a pointer is a physical address. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PAGE 4096ULL
#define PAGE_ALIGNED __attribute__((aligned(4096)))
#define PHYS(pointer) ((uint64_t)(uintptr_t)(pointer))
#define REGISTER(type, base, offset) (*(volatile type *)((base) + (offset)))
#define barrier() __asm__ volatile("" ::: "memory")

static inline void outb(uint16_t port, uint8_t value)
{
	__asm__ volatile("outb %0, %1" : : "a"(value), "d"(port));
}

static inline void outw(uint16_t port, uint16_t value)
{
	__asm__ volatile("outw %0, %1" : : "a"(value), "d"(port) : "memory");
}

static inline void outl(uint16_t port, uint32_t value)
{
	__asm__ volatile("outl %0, %1" : : "a"(value), "d"(port) : "memory");
}

static inline uint32_t inl(uint16_t port)
{
	uint32_t value;

	__asm__ volatile("inl %1, %0" : "=a"(value) : "d"(port) : "memory");
	return value;
}
