//! Any bytes from a fleet engine: the messages, and what becomes of a VM's configuration.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use serde_json::Value;

use super::http::Stream;
use super::landlock::Rules;
use super::vm_config;
use crate::config::{Author, TenantSpec};

/// What a socket holds without a reader.
const MAX_INPUT: usize = 16 << 10;

fn rewrite(mut vm: Value) {
    let spec = TenantSpec::default().with_vm(&vm, Author::ApiClient);
    let Ok(checked) = spec.and_then(TenantSpec::check) else { return };
    assert!(checked.spec.devices.iter().all(|device| device.iommu));
    vm_config::remove_own_iommu(&mut vm);
    vm_config::share_memory(&mut vm);
    Rules::new().unwrap().add_to(&mut vm);
    let text = vm.to_string();
    assert!(
        vm["landlock_enable"] == true
            && ![r#"{"iommu":"#, r#","iommu":"#].iter().any(|key| text.contains(key))
    );
}

pub fn fleet_api(bytes: &[u8]) {
    let bytes = &bytes[..bytes.len().min(MAX_INPUT)];
    let (mut client, server) = UnixStream::pair().unwrap();
    client.write_all(bytes).unwrap();
    // The client's end of the socket stays, and takes nothing, so no answer can block.
    client.shutdown(Shutdown::Both).unwrap();
    let mut server = Stream::new(server);
    while let Ok(Some(request)) = server.read_request() {
        // What is passed on is one request, and the same.
        let (mut ours, mut theirs) =
            UnixStream::pair().map(|(a, b)| (Stream::new(a), Stream::new(b))).unwrap();
        ours.send_request(&request).unwrap();
        drop(ours);
        let passed = theirs.read_request().unwrap().unwrap();
        assert!(
            (passed.method, passed.target, passed.body)
                == (request.method, request.target, request.body)
        );
        assert!(theirs.read_request().unwrap().is_none());
    }
    // A body by itself, because a fuzzer seldom keeps a length right.
    serde_json::from_slice(bytes).into_iter().filter(Value::is_object).for_each(rewrite);
}
