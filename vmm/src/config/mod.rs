//! The description of a tenant. Flags, tenant files and `vm.create` all become one [`TenantSpec`],
//! which is checked once and then rendered by an engine. `spec.rs` lists every key.

mod balloon;
mod check;
mod device;
mod disk;
mod engine_choice;
pub mod engine_flags;
pub mod flags;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod host_file;
pub mod kata;
mod key;
mod key_values;
mod labels;
mod machine;
mod placement;
mod serial;
mod shape;
pub mod slots;
mod spec;
mod spelling;
pub mod tenant_file;
mod terms;
mod toml_text;
pub mod values;
pub mod vm_json;

pub use check::{Checked, MAX_CMDLINE};
pub use device::DeviceSpec;
pub use disk::DiskSpec;
pub use engine_flags::EngineFlags;
pub use host_file::HostConfig;
pub use key::{Flag, Places};
pub use key_values::KeyValues;
pub use labels::{Label, Labels};
pub use machine::{CpuSpec, MemorySpec};
pub use placement::Pinning;
pub use serial::SerialMode;
pub use shape::{Shape, Sizing};
pub use spec::{Assignment, Author, BootFile, TenantSpec, flag};
pub use terms::Terms;
pub use toml_text::Text;
pub use values::EngineName;
