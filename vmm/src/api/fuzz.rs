//! Any bytes on the control socket, of a tenant without a guest.

use std::sync::Arc;
use std::time::Duration;

use ringfence_backend::iommu::{Iommu, IommuConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Server;
use super::server::converse;
use crate::tenant::{GuestControl, Tenant};

/// Shorter than any timeout of the server. The clock jumps there once nothing else can go on.
const IDLE: Duration = Duration::from_millis(50);

struct NoEngine(Arc<Iommu>);

impl GuestControl for NoEngine {
    fn vcpus(&self) -> u16 {
        1
    }

    fn memory_bytes(&self) -> u64 {
        0
    }

    fn iommu(&self) -> Arc<Iommu> {
        self.0.clone()
    }

    fn press_power_button(&self) -> bool {
        false
    }

    fn reset(&self) -> anyhow::Result<()> {
        Ok(())
    }

    fn stop(&self) {}
}

fn new_tenant() -> Arc<Tenant> {
    let engine = Arc::new(NoEngine(Arc::new(Iommu::new(IommuConfig::default()))));
    Tenant::new(&Default::default(), engine, Arc::default(), Default::default(), None)
}

async fn exchange(tenant: &Arc<Tenant>, request: &[u8], patience: Duration) -> Vec<u8> {
    let (mut client, server) = tokio::io::duplex(1 << 20);
    client.write_all(request).await.unwrap();
    let _ =
        tokio::time::timeout(patience, converse(server, &Server::new(tenant.clone()), None)).await;
    let mut answer = Vec::new();
    client.read_to_end(&mut answer).await.unwrap();
    answer
}

pub fn control_api(bytes: &[u8]) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let answer = exchange(&new_tenant(), bytes, IDLE).await;
        assert!(answer.is_empty() || answer.starts_with(b"HTTP/1."));

        // The bytes are sent as a body too, because a fuzzer seldom keeps a length right.
        let head = format!(
            "PUT /api/v1/tenant.set-policy HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
            bytes.len()
        );
        // A clock that jumps would not wait for the switch's thread.
        tokio::time::resume();
        let tenant = new_tenant();
        let before = tenant.status().protection.requested_policy;
        let answer = exchange(&tenant, &[head.as_bytes(), bytes].concat(), Duration::MAX).await;
        let after = tenant.status().protection;
        assert!(
            answer.starts_with(b"HTTP/1.1 200")
                || answer.starts_with(b"HTTP/1.1 40") && after.requested_policy == before
        );
        assert!(after.switching.is_none());
    });
}
