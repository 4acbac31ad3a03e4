/* QEMU's edu device, as a source of real DMA. */
#pragma once

#include "machine.h"

/* Enables the nth one, and returns its endpoint id. */
uint32_t edu_open(unsigned int n);
/* Starts a write of zeros that takes 100 ms to happen. */
void edu_start_write(uint32_t edu, uint64_t address);
void edu_wait(uint32_t edu);
/* Whether a write to `address` changes `word`. */
bool edu_reaches(uint32_t edu, uint64_t address, volatile uint32_t *word);
