/* SPDX-License-Identifier: GPL-2.0 OR Apache-2.0 */
/*
 * ringfence's extension of virtio-iommu. docs/protocol.md says how it is used.
 * Requests start with virtio-iommu's head and end with its tail.
 */
#ifndef RINGFENCE_PROTOCOL_H
#define RINGFENCE_PROTOCOL_H

#include <linux/types.h>

#define RINGFENCE_F_EXTENSION		23
#define RINGFENCE_MAGIC			0x434e4652 /* "RFNC" */
#define RINGFENCE_VERSION		3
/* The release of ringfence that this header is from. */
#define RINGFENCE_RELEASE		"0.1.0"

#define RINGFENCE_CONFIG_OFFSET		64
#define RINGFENCE_CONFIG_F_VIOT		1

struct ringfence_config {
	__le32 magic;
	__le16 version;
	/* Request queues that follow virtio-iommu's two, one for each vCPU. */
	__le16 lanes;
	__le32 flags;
	/* The generation of the switch that is on offer, or 0. */
	__le32 offered;
	/* The driver writes this byte: 0 when a kernel starts, or else why it has ended. */
	__u8 crash;
	/* 1 for as long as the host wants the devices parked. A configuration interrupt announces it. */
	__u8 wants_park;
	/* The driver writes these two: a RINGFENCE_PARK_ state, and before that the endpoint at fault. */
	__u8 park_state;
	__u8 park_culprit;
};

#define RINGFENCE_PARK_AWAKE		0
#define RINGFENCE_PARK_PARKED		1
/* The devices run as before, because one of them, or with culprit 0 the frontend, could not park. */
#define RINGFENCE_PARK_REFUSED		2
/* The park is over, but that device, or with culprit 0 the frontend, has not started again. */
#define RINGFENCE_PARK_BROKEN		3

/* These two are pvpanic's: the kernel has panicked, and another one saves its dump. */
#define RINGFENCE_CRASH_PANIC		1
#define RINGFENCE_CRASH_DUMP		2
/* With PANIC: the kernel will not reboot by itself. */
#define RINGFENCE_CRASH_FOR_GOOD	0x80

#define RINGFENCE_FIRST_LANE_QUEUE	2

/*
 * The kicker is a virtio device of its own, whose configuration is RINGFENCE_MAGIC and then its number
 * of queues, in 32 bits each. A kick of its queue n stands for one of each lane whose index modulo that
 * number is n. virtio has given this id to no device.
 */
#define RINGFENCE_KICKER_ID		63
#define RINGFENCE_KICKER_QUEUES_MAX	32

#define RINGFENCE_T_HELLO		0x80
#define RINGFENCE_T_BATCH		0x81
#define RINGFENCE_T_COUNTERS		0x82
#define RINGFENCE_T_SWITCH		0x83
#define RINGFENCE_T_HOLDINGS		0x84
#define RINGFENCE_T_SLEEP		0x85
#define RINGFENCE_T_MEMORY		0x86
#define RINGFENCE_T_DRIVER		0x87

#define RINGFENCE_POLICY_DIRECT_MAP	0
#define RINGFENCE_POLICY_SINGLE_USE	1
#define RINGFENCE_POLICY_SHARED		2
#define RINGFENCE_POLICY_PERSISTENT	3
#define RINGFENCE_POLICY_SOFTWARE	4
#define RINGFENCE_POLICY_BOUNCE		5
#define RINGFENCE_POLICY_RECYCLE	6

#define RINGFENCE_ALLOCATOR_MAGAZINES	0
#define RINGFENCE_ALLOCATOR_EIOVAR	1
#define RINGFENCE_ALLOCATOR_IDENTITY	2
#define RINGFENCE_ALLOCATOR_KMALLOC	3

struct ringfence_hello {
	__le32 type;
	__le32 version;
	/* Bit n: the frontend can run policy n. */
	__le32 policies;
	__le32 flags;
	/* RINGFENCE_RELEASE, padded with zeros. The request may end before this field. */
	char release[32];
};

#define RINGFENCE_HELLO_MIN_SIZE	16

/* The frontend follows offers of another policy. */
#define RINGFENCE_HELLO_F_SWITCH	1
/* It follows `wants_park`. */
#define RINGFENCE_HELLO_F_PARK		4

/* The steps of a switch, and their values. The reply to BEGIN has the new policy. */
#define RINGFENCE_SWITCH_BEGIN		1
/* The endpoint whose driver keeps its mappings. It ends the switch. */
#define RINGFENCE_SWITCH_BUSY		2
/* The pages of coherent memory, which stay mapped. UNDO goes back after a COMMIT. */
#define RINGFENCE_SWITCH_COMMIT		3
#define RINGFENCE_SWITCH_UNDO		4
/* The microseconds for which the devices paused. */
#define RINGFENCE_SWITCH_END		5

struct ringfence_switch {
	__le32 type;
	__le32 generation;
	__le32 step;
	__le32 reserved;
	__le64 value;
};

/* The reply to HELLO and to SWITCH, ahead of the tail. */
struct ringfence_policy {
	__le32 generation;
	__u8 id;
	__u8 allocator;
	__u8 deferred;
	/* What is kept mapped for reuse comes in granules of 2^n pages. */
	__u8 granule_order;
	__le32 flush_batch;
	__le32 flush_delay_us;
	/* The most granules that one domain keeps mapped for reuse alone. */
	__le32 cache_granules;
	__le32 idle_ms;
	/* The guest-physical address just past the last byte of the RAM that there was at HELLO. */
	__le64 ram_end;
	__le32 flags;
	/* With those in use, it keeps within this many. The host's limits then refuse nothing. */
	__le32 most_granules;
	/* RAM that is added later will end below this address, as far as the host knows. */
	__le64 ram_limit;
	/* If it is not 0, this takes the place of `flush_batch`, which is at most RINGFENCE_BATCH_MAX. */
	__le32 long_flush_batch;
	__u8 reserved1[12];
};

#define RINGFENCE_LONG_FLUSH_BATCH_MAX	8192

/* In the reply to BEGIN: the domains have to be empty at COMMIT, and again at UNDO. */
#define RINGFENCE_POLICY_F_EMPTY	1
/* Under bounce: copy every buffer that can be copied, whatever its driver. */
#define RINGFENCE_POLICY_F_COPY_ALL	2

/* What a mapped buffer lets its device reach: its own bytes, or a copy of them; */
#define RINGFENCE_EXPOSES_ITSELF	1
/* the rest of its pages, to read and to write; */
#define RINGFENCE_EXPOSES_READS		2
#define RINGFENCE_EXPOSES_WRITES	4
/* the rest of a granule that is larger than a page; and all RAM. */
#define RINGFENCE_EXPOSES_GRANULE	8
#define RINGFENCE_EXPOSES_RAM		16
/* Also its own pages, where bounce does not know that a copy is safe. */
#define RINGFENCE_EXPOSES_UNCOPIED	32
/* No buffer that exposes this may stay under a policy that does not. */
#define RINGFENCE_EXPOSES_TOO_MUCH	(RINGFENCE_EXPOSES_GRANULE | RINGFENCE_EXPOSES_RAM)

/* What the drivers of an endpoint's group have mapped. It is sent when it changes. */
struct ringfence_holdings {
	__le32 type;
	__le32 endpoint;
	/* What is exposed by the buffers that a restart of the drivers would leave mapped. */
	__le32 lasting;
	__le32 flags;
	/* Buffers from an earlier policy that expose more than the present one does. */
	__le64 wider;
	/* Buffers that unbound drivers have left since the last request. They are unmapped. */
	__le64 dropped;
};

/* The policy would give sockets pages that stay mapped, but this guest cannot, and so copies. */
#define RINGFENCE_HOLDINGS_F_NO_SOCKET_PAGES 1

/* The kinds of buffer on a driver's data path. A NIC has packets to send; */
#define RINGFENCE_KIND_TRANSMIT		1
/* receive buffers that are handed over by their map and unmap; */
#define RINGFENCE_KIND_RECEIVE_BUFFERS	2
/* receive pages that stay mapped and are handed over by syncs; and those of XDP, mapped both ways. */
#define RINGFENCE_KIND_RECEIVE_PAGES	4
#define RINGFENCE_KIND_XDP_PAGES	8
/* A disk has reads, writes from files and processes, and writes from the kernel's own memory. */
#define RINGFENCE_KIND_READS		16
#define RINGFENCE_KIND_WRITES		32
#define RINGFENCE_KIND_KERNEL_WRITES	64

/* An endpoint's driver, and what bounce does for it. It is sent when it changes. */
struct ringfence_driver {
	__le32 type;
	__le32 endpoint;
	/* The kinds that bounce copies without COPY_ALL, and the driver's other kinds. */
	__le32 copied;
	__le32 in_place;
	/* Buffers that bounce has mapped in place for the endpoint's group. */
	__le64 maps_in_place;
	/* Both are ASCII, padded with zeros. The name is empty while no driver is bound. */
	char name[32];
	char reason[128];
	/* Of the endpoint's struct ringfence_traffic, which stays there while it has this driver. */
	__le64 traffic_phys;
	__le32 flags;
	__le32 reserved;
};

/* The request may end before `traffic_phys`. */
#define RINGFENCE_DRIVER_MIN_SIZE	184

/* The driver can stop its device, and later start another of the same model in its place. */
#define RINGFENCE_DRIVER_F_CAN_PARK	1

/* What an endpoint's network interfaces have counted. Arrays hold what was sent, then received. */
struct ringfence_traffic {
	__u64 packets[2];
	__u64 bytes[2];
	__u64 drops[2];
	/* Not 0 once the figures above are those of an interface. They follow it each second. */
	__u64 is_known;
};

#define RINGFENCE_OP_MAP		1
#define RINGFENCE_OP_UNMAP		2
/*
 * Maps the RAM among these pages at `phys`, each page at its physical address plus `address`.
 * Without `pages`, that is all RAM below the policy's `ram_end`.
 */
#define RINGFENCE_OP_MAP_RAM		3
/*
 * The page at `phys` is a struct ringfence_map_queue. With any `access`, the driver follows the
 * queue's own, so the host may change that. Without `pages`, all queues are dropped.
 */
#define RINGFENCE_OP_MAP_QUEUE		4
/* These pages at `phys` continue the table of grants. Without `pages`, the table is dropped. */
#define RINGFENCE_OP_GRANT_TABLE	5
/* Takes these pages from the device, which had them when their grants ended. */
#define RINGFENCE_OP_REVOKE		6

#define RINGFENCE_PAGE_SHIFT		12

struct ringfence_op {
	__u8 type;
	/* VIRTIO_IOMMU_MAP_F_READ and _WRITE. */
	__u8 access;
	__le16 reserved;
	__le32 pages;
	__le64 address;
	__le64 phys;
};

#define RINGFENCE_BATCH_MAX		512

/* Followed by `count` operations. */
struct ringfence_batch {
	__le32 type;
	__le32 domain;
	__le32 count;
	__le32 reserved;
};

/* The reply to BATCH, ahead of the tail. */
struct ringfence_batch_reply {
	/* Operations applied. If it is below `count`, the tail says why the next one failed. */
	__le32 done;
};

/* Asks for the mappings that the guest has to make again when it wakes. */
struct ringfence_sleep {
	__le32 type;
	__le32 domain;
	__le64 from_address;
};

#define RINGFENCE_SLEEP_OPS		128

/* The reply to SLEEP, ahead of the tail. It has room for RINGFENCE_SLEEP_OPS maps. */
struct ringfence_sleep_reply {
	__le32 count;
	/* Of the whole domain. */
	__le32 mappings;
	struct ringfence_op ops[];
};

#define RINGFENCE_MEMORY_RANGES		16
#define RINGFENCE_MEMORY_RANGE_PAGES	1024

struct ringfence_memory_range {
	__le64 phys;
	__le32 pages;
	__le32 reserved;
};

/* Gives up the contents of `count` ranges, which follow it, and asks what the host wants. */
struct ringfence_memory {
	__le32 type;
	__le32 count;
	/* RINGFENCE_MEMORY_F_REPORT if the driver reports free pages. */
	__le32 flags;
	__le32 reserved;
	/* What its balloon holds. */
	__le64 balloon_pages;
};

#define RINGFENCE_MEMORY_F_REPORT		1
#define RINGFENCE_MEMORY_F_DEFLATE_ON_OOM	2

/* The reply to MEMORY, ahead of the tail. A configuration interrupt comes when it changes. */
struct ringfence_memory_reply {
	__le64 balloon_pages;
	/* Of the RAM that there is now. */
	__le64 ram_end;
	__le32 flags;
	__le32 reserved;
};

struct ringfence_share_counters {
	__le32 type;
	__le32 cpu;
	/* Of that CPU's struct ringfence_counters, which may grow at its end. */
	__le64 phys;
	__le32 size;
	__le32 reserved;
};

/* Every frontend has this many bytes of counters. Those that it lacks beyond them count as 0. */
#define RINGFENCE_COUNTERS_MIN_SIZE	128

/* Arrays are by direction: to the device, from it, both. */
struct ringfence_counters {
	__u64 maps[3];
	__u64 reuses[3];
	__u64 unmaps;
	__u64 failures;
	__u64 exits;
	__u64 flushes;
	__u64 flushed;
	__u64 evictions;
	__u64 take_backs;
	__u64 pool_misses;
	__u64 pages_mapped;
	__u64 pages_unmapped;
	/* Buffers that bounce mapped themselves, apart from coherent memory. */
	__u64 in_place;
	/* How often a map met the policy's cap, or the end of the addresses or of memory. */
	__u64 at_cap;
	__u64 out_of_addresses;
	__u64 out_of_memory;
	/* Those of the evictions that came by the idle time. */
	__u64 evictions_when_idle;
	__u64 bytes_copied;
	/* Of the NICs, sent and received, as of the last configuration interrupt. */
	__u64 packets[2];
	__u64 bytes[2];
	/* How often those were read. */
	__u64 traffic_readings;
};

/* In a virtio_iommu_fault: a queue of the endpoint stands still until its driver restarts. */
#define RINGFENCE_FAULT_F_STOPPED	(1U << 31)

#define RINGFENCE_PROBE_T_GROUP		0xf00

/* Endpoints with one group number cannot be isolated from each other, and share a domain. */
struct ringfence_probe_group {
	__le16 type;
	__le16 length;
	__le32 group;
	/* A map may be queued if it has no access but this. The host traps the doorbells for it. */
	__le32 queued_access;
};

#define RINGFENCE_MAP_QUEUE_OPS		128

/* The counts start at 0 and wrap. Operation n is in slot n % RINGFENCE_MAP_QUEUE_OPS. */
struct ringfence_map_queue {
	/* The guest writes this line, */
	__le32 produced;
	/* with the buffers that have needed a map, queued or not: to be read, and to be written; */
	__le32 wanted[2];
	__le32 reserved0[13];
	/* and the host this one. `credit` is how many pages may have been queued, in all. */
	__le32 consumed;
	__le32 credit;
	/* What of the group's `queued_access` is allowed at this moment. */
	__le32 access;
	__le32 reserved1[13];
	struct ringfence_op ops[];
};

#define RINGFENCE_GRANTS_MAX		(1 << 20)

/* Entry n is about I/O page n. Both sides change `state` only atomically. */
struct ringfence_grant {
	__le64 state;
	__le64 phys;
};

/* Offsets in the page, of 16 bits each: the granted bytes, and the first that is still unused. */
#define RINGFENCE_GRANT_START_SHIFT	0
#define RINGFENCE_GRANT_END_SHIFT	16
#define RINGFENCE_GRANT_UNUSED_SHIFT	32
#define RINGFENCE_GRANT_F_READ		(1ULL << 48)
#define RINGFENCE_GRANT_F_WRITE		(1ULL << 49)
/* Coherent memory, which is never used up. */
#define RINGFENCE_GRANT_F_REUSABLE	(1ULL << 50)
/* The next page belongs to the same buffer. */
#define RINGFENCE_GRANT_F_CONTINUES	(1ULL << 51)
/* Set by the host while the device has some of it. */
#define RINGFENCE_GRANT_F_POSTED	(1ULL << 52)

#endif
