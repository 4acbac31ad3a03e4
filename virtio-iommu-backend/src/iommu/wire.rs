//! The wire format: virtio-iommu, and the extension that `ringfence_protocol.h` defines.
//! The names are the C headers', and a test holds the two to the same layout.
//! Integers are little-endian, as on every host that ringfence runs on.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const _: () = assert!(cfg!(target_endian = "little"));

macro_rules! constants {
    ($($prefix:literal { $($name:ident: $type:ty = $value:expr;)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        /// C expressions, and what they must come to.
        #[cfg(test)]
        fn constants() -> Vec<(String, u64)> {
            vec![$($((format!("{}{}", $prefix, stringify!($name)), $name as u64),)*)*]
        }
    };
}

macro_rules! structures {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
            #[repr(C, packed)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        #[cfg(test)]
        fn layouts() -> Vec<(&'static str, usize, Vec<(&'static str, usize, usize)>)> {
            vec![$((
                $c_name,
                size_of::<$name>(),
                vec![$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
            ),)*]
        }
    };
}

constants! {
    "VIRTIO_IOMMU_" {
        F_INPUT_RANGE: u32 = 0;
        F_DOMAIN_RANGE: u32 = 1;
        F_MAP_UNMAP: u32 = 2;
        F_PROBE: u32 = 4;
        F_BYPASS_CONFIG: u32 = 6;

        T_ATTACH: u8 = 1;
        T_DETACH: u8 = 2;
        T_MAP: u8 = 3;
        T_UNMAP: u8 = 4;
        T_PROBE: u8 = 5;

        S_OK: u8 = 0;
        S_UNSUPP: u8 = 2;
        S_DEVERR: u8 = 3;
        S_INVAL: u8 = 4;
        S_RANGE: u8 = 5;
        S_NOENT: u8 = 6;
        S_NOMEM: u8 = 8;

        ATTACH_F_BYPASS: u32 = 1;
        MAP_F_READ: u32 = 1;
        MAP_F_WRITE: u32 = 2;
        FAULT_R_MAPPING: u8 = 2;
        FAULT_F_READ: u32 = 1;
        FAULT_F_WRITE: u32 = 2;
        FAULT_F_ADDRESS: u32 = 1 << 8;
        PROBE_T_RESV_MEM: u16 = 1;
        RESV_MEM_T_RESERVED: u8 = 0;
        RESV_MEM_T_MSI: u8 = 1;
    }
    "RINGFENCE_" {
        F_EXTENSION: u32 = 23;
        MAGIC: u32 = u32::from_le_bytes(*b"RFNC");
        VERSION: u16 = 3;
        CONFIG_OFFSET: usize = 64;
        CONFIG_F_VIOT: u32 = 1;
        CRASH_PANIC: u8 = 1;
        CRASH_DUMP: u8 = 2;
        CRASH_FOR_GOOD: u8 = 0x80;
        FIRST_LANE_QUEUE: u16 = 2;
        KICKER_ID: u32 = 63;
        KICKER_QUEUES_MAX: u16 = 32;

        T_HELLO: u8 = 0x80;
        T_BATCH: u8 = 0x81;
        T_COUNTERS: u8 = 0x82;
        T_SWITCH: u8 = 0x83;
        T_HOLDINGS: u8 = 0x84;
        T_SLEEP: u8 = 0x85;
        T_MEMORY: u8 = 0x86;
        T_DRIVER: u8 = 0x87;

        HELLO_MIN_SIZE: usize = 16;
        DRIVER_MIN_SIZE: usize = 184;
        HELLO_F_SWITCH: u32 = 1;
        HELLO_F_PARK: u32 = 4;
        DRIVER_F_CAN_PARK: u32 = 1;
        PARK_AWAKE: u8 = 0;
        PARK_PARKED: u8 = 1;
        PARK_REFUSED: u8 = 2;
        PARK_BROKEN: u8 = 3;
        HOLDINGS_F_NO_SOCKET_PAGES: u32 = 1;
        COUNTERS_MIN_SIZE: usize = 128;
        SWITCH_BEGIN: u32 = 1;
        SWITCH_BUSY: u32 = 2;
        SWITCH_COMMIT: u32 = 3;
        SWITCH_UNDO: u32 = 4;
        SWITCH_END: u32 = 5;
        POLICY_F_EMPTY: u32 = 1;
        POLICY_F_COPY_ALL: u32 = 2;
        MEMORY_RANGES: usize = 16;
        MEMORY_RANGE_PAGES: u32 = 1024;
        MEMORY_F_REPORT: u32 = 1;
        MEMORY_F_DEFLATE_ON_OOM: u32 = 2;

        OP_MAP: u8 = 1;
        OP_UNMAP: u8 = 2;
        OP_MAP_RAM: u8 = 3;
        OP_MAP_QUEUE: u8 = 4;
        OP_GRANT_TABLE: u8 = 5;
        OP_REVOKE: u8 = 6;
        PAGE_SHIFT: u32 = 12;
        BATCH_MAX: usize = 512;
        SLEEP_OPS: usize = 128;
        FAULT_F_STOPPED: u32 = 1 << 31;
        PROBE_T_GROUP: u16 = 0xf00;
        MAP_QUEUE_OPS: usize = 128;

        GRANTS_MAX: u64 = 1 << 20;
        GRANT_START_SHIFT: u32 = 0;
        GRANT_END_SHIFT: u32 = 16;
        GRANT_UNUSED_SHIFT: u32 = 32;
        GRANT_F_READ: u64 = 1 << 48;
        GRANT_F_WRITE: u64 = 1 << 49;
        GRANT_F_REUSABLE: u64 = 1 << 50;
        GRANT_F_CONTINUES: u64 = 1 << 51;
        GRANT_F_POSTED: u64 = 1 << 52;
    }
}

/// A status and three reserved bytes end every reply.
pub const TAIL_SIZE: usize = 4;

structures! {
    Range64 = "virtio_iommu_range_64" { start: u64, end: u64, }
    Range32 = "virtio_iommu_range_32" { start: u32, end: u32, }
    Config = "virtio_iommu_config" {
        page_size_mask: u64, input_range: Range64, domain_range: Range32, probe_size: u32,
        bypass: u8, reserved: [u8; 3],
    }
    Attach = "virtio_iommu_req_attach" {
        head: u32, domain: u32, endpoint: u32, flags: u32, reserved: u32,
    }
    Detach = "virtio_iommu_req_detach" { head: u32, domain: u32, endpoint: u32, reserved: u64, }
    Map = "virtio_iommu_req_map" {
        head: u32, domain: u32, virt_start: u64, virt_end: u64, phys_start: u64, flags: u32,
    }
    Unmap = "virtio_iommu_req_unmap" {
        head: u32, domain: u32, virt_start: u64, virt_end: u64, reserved: u32,
    }
    Probe = "virtio_iommu_req_probe" { head: u32, endpoint: u32, reserved: [u64; 8], }
    Property = "virtio_iommu_probe_property" { r#type: u16, length: u16, }
    ReservedMemory = "virtio_iommu_probe_resv_mem" {
        head: Property, subtype: u8, reserved: [u8; 3], start: u64, end: u64,
    }
    Fault = "virtio_iommu_fault" {
        reason: u8, reserved: [u8; 3], flags: u32, endpoint: u32, reserved2: [u8; 4], address: u64,
    }

    ExtensionConfig = "ringfence_config" {
        magic: u32, version: u16, lanes: u16, flags: u32, offered: u32, crash: u8, wants_park: u8,
        park_state: u8, park_culprit: u8,
    }
    Switch = "ringfence_switch" {
        r#type: u32, generation: u32, step: u32, reserved: u32, value: u64,
    }
    Hello = "ringfence_hello" { r#type: u32, version: u32, policies: u32, flags: u32, release: [u8; 32], }
    Policy = "ringfence_policy" {
        generation: u32, id: u8, allocator: u8, deferred: u8, granule_order: u8, flush_batch: u32,
        flush_delay_us: u32, cache_granules: u32, idle_ms: u32, ram_end: u64, flags: u32,
        most_granules: u32, ram_limit: u64, long_flush_batch: u32, reserved1: [u8; 12],
    }
    Holdings = "ringfence_holdings" {
        r#type: u32, endpoint: u32, lasting: u32, flags: u32, wider: u64, dropped: u64,
    }
    Driver = "ringfence_driver" {
        r#type: u32, endpoint: u32, copied: u32, in_place: u32, maps_in_place: u64, name: [u8; 32],
        reason: [[u8; 32]; 4], traffic_phys: u64, flags: u32, reserved: u32,
    }
    Traffic = "ringfence_traffic" { packets: [u64; 2], bytes: [u64; 2], drops: [u64; 2], is_known: u64, }
    Op = "ringfence_op" { r#type: u8, access: u8, reserved: u16, pages: u32, address: u64, phys: u64, }
    Batch = "ringfence_batch" { r#type: u32, domain: u32, count: u32, reserved: u32, }
    BatchReply = "ringfence_batch_reply" { done: u32, }
    Sleep = "ringfence_sleep" { r#type: u32, domain: u32, from_address: u64, }
    SleepReply = "ringfence_sleep_reply" { count: u32, mappings: u32, }
    Memory = "ringfence_memory" {
        r#type: u32, count: u32, flags: u32, reserved: u32, balloon_pages: u64,
    }
    MemoryRange = "ringfence_memory_range" { phys: u64, pages: u32, reserved: u32, }
    MemoryReply = "ringfence_memory_reply" {
        balloon_pages: u64, ram_end: u64, flags: u32, reserved: u32,
    }
    ShareCounters = "ringfence_share_counters" {
        r#type: u32, cpu: u32, phys: u64, size: u32, reserved: u32,
    }
    Counters = "ringfence_counters" {
        maps: [u64; 3], reuses: [u64; 3], unmaps: u64, failures: u64, exits: u64, flushes: u64,
        flushed: u64, evictions: u64, take_backs: u64, pool_misses: u64, pages_mapped: u64,
        pages_unmapped: u64, in_place: u64, at_cap: u64, out_of_addresses: u64, out_of_memory: u64,
        evictions_when_idle: u64, bytes_copied: u64, packets: [u64; 2], bytes: [u64; 2],
        traffic_readings: u64,
    }
    Group = "ringfence_probe_group" { r#type: u16, length: u16, group: u32, queued_access: u32, }
    MapQueue = "ringfence_map_queue" {
        produced: u32, wanted: [u32; 2], reserved0: [u32; 13], consumed: u32, credit: u32,
        access: u32, reserved1: [u32; 13],
    }
    Grant = "ringfence_grant" { state: u64, phys: u64, }
}

#[test]
fn rust_and_c_agree() {
    use ringfence_policies::{Allocator, BufferKind, Exposure, POLICIES};

    let mut facts = constants();
    for (name, size, fields) in layouts() {
        // The spec's requests go on to their tail, which is no part of what the device reads.
        if !name.starts_with("virtio_iommu_req") {
            facts.push((format!("sizeof(struct {name})"), size as u64));
        }
        for (field, offset, size) in fields {
            let field = field.trim_start_matches("r#");
            facts.push((format!("offsetof(struct {name}, {field})"), offset as u64));
            facts.push((format!("sizeof(((struct {name} *)0)->{field})"), size as u64));
        }
    }
    for policy in POLICIES {
        let name = policy.name.replace('-', "_").to_uppercase();
        facts.push((format!("RINGFENCE_POLICY_{name}"), policy.wire_id.into()));
    }
    for (name, bit) in Exposure::ALL.iter_names().chain([("TOO_MUCH", Exposure::TOO_MUCH)]) {
        facts.push((format!("RINGFENCE_EXPOSES_{name}"), bit.bits().into()));
    }
    for (bit, kind) in BufferKind::OF_THE_TABLE.into_iter().enumerate() {
        let name = kind.name().replace('-', "_").to_uppercase();
        facts.push((format!("RINGFENCE_KIND_{name}"), 1 << bit));
    }
    for allocator in
        [Allocator::Magazines, Allocator::Eiovar, Allocator::Identity, Allocator::Kmalloc]
    {
        facts.push((format!("RINGFENCE_ALLOCATOR_{allocator:?}").to_uppercase(), allocator as u64));
    }

    let headers = ["stddef.h", "linux/virtio_iommu.h", "ringfence_protocol.h"];
    let mut source = headers.map(|header| format!("#include <{header}>\n")).concat();
    for (expression, value) in facts {
        source += &format!("_Static_assert({expression} == {value}, \"Rust has {value}\");\n");
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let include = concat!(env!("CARGO_MANIFEST_DIR"), "/../guest-driver/include");
    let mut compiler = std::process::Command::new("cc");
    let output = compiler.args(["-fsyntax-only", "-I", include]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_frontend_names_this_release() {
    let header = include_str!("../../../guest-driver/include/ringfence_protocol.h");
    let line = header.lines().find(|line| line.starts_with("#define RINGFENCE_RELEASE")).unwrap();
    assert_eq!(line.split('"').nth(1), Some(env!("CARGO_PKG_VERSION")));
}
