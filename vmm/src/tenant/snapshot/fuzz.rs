//! Any bytes as a snapshot, and as a guest that moves here.

use std::io::Cursor;
use std::os::unix::net::UnixStream;

use serde_json::Value;

use super::stream::{Kind, Reader, Writer};
use super::{Caller, Saved};
use crate::config::{TenantSpec, tenant_file};

fn take(stream: Vec<u8>, caller: Option<Caller>) {
    let (length, mut taken) = (stream.len(), 0);
    let Ok(mut saved) = Saved::read("", Reader::new(Box::new(Cursor::new(stream))), caller) else {
        return;
    };
    let _ = saved.manifest.vouch_for("");
    let _ = tenant_file::from_text(&saved.manifest.tenant_file);
    let _ = saved.prepare(&mut TenantSpec::default());
    let iommu = ringfence_backend::iommu::Iommu::new(Default::default());
    let _ = saved.check_devices(&iommu);
    let _ = saved.load::<Value>(&iommu, |_, pages| {
        taken += pages.len();
        Ok(())
    });
    assert!(taken <= length);
}

/// A fuzzer never gets a checksum right. So its bytes also go, in pieces, into frames that are whole.
pub fn snapshot(bytes: &[u8]) {
    let framed = |kinds: &[Kind]| {
        let mut writer = Writer::new(Vec::new());
        for (kind, piece) in kinds.iter().zip(bytes.split(|byte| *byte == 0xff)) {
            writer.frame(*kind, &[piece]).unwrap();
            if kinds.contains(&Kind::Step) && *kind == Kind::Manifest {
                writer.start_over();
            }
        }
        writer.into_inner()
    };
    take(bytes.to_vec(), None);
    take(framed(&[Kind::Manifest, Kind::Pages, Kind::State, Kind::End]), None);
    let (ours, _theirs) = UnixStream::pair().unwrap();
    let moving =
        [Kind::Manifest, Kind::UnloggedPages, Kind::Step, Kind::Step, Kind::State, Kind::End];
    take(framed(&moving), Caller::new(ours).ok());
}
