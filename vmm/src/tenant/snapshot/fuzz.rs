//! Any bytes as a snapshot.

use std::io::Cursor;

use serde_json::Value;

use super::Saved;
use super::stream::{Kind, Writer};

/// A fuzzer never gets a checksum right. So its bytes also go, in pieces, into frames that are whole.
pub fn snapshot(bytes: &[u8]) {
    let mut writer = Writer::new(Vec::new()).unwrap();
    let kinds = [Kind::Manifest, Kind::Pages, Kind::State, Kind::End];
    for (kind, piece) in kinds.into_iter().zip(bytes.split(|byte| *byte == 0xff)) {
        writer.frame(kind, &[piece]).unwrap();
    }
    for stream in [bytes.to_vec(), writer.into_inner()] {
        let (length, mut taken) = (stream.len(), 0);
        if let Ok(mut saved) = Saved::read("".as_ref(), Box::new(Cursor::new(stream))) {
            let _ = saved.check_devices(&ringfence_backend::iommu::Iommu::new(Default::default()));
            let _ = saved.load::<Value>(|_, pages| {
                taken += pages.len();
                Ok(())
            });
        }
        assert!(taken <= length);
    }
}
