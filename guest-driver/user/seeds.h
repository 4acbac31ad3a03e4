/* SPDX-License-Identifier: GPL-2.0 */
/* A property test gives this function, and seeds.c runs it for each seed. */
#ifndef RF_SEEDS_H
#define RF_SEEDS_H

#include "port.h"

void run_seed(u64 seed);

#endif
