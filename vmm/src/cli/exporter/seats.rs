//! Answering a bounded number of clients at a time, each for a bounded time.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use tokio::task::AbortHandle;

use crate::process::outcome::Ending;

const MAX_CLIENTS: usize = 256;
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);

/// The oldest connection of the host that has the most. So a host that hoards them only displaces itself.
fn seat_to_clear<T>(seats: &[(Option<IpAddr>, T)]) -> Option<usize> {
    let mut counts = HashMap::<_, usize>::new();
    seats.iter().for_each(|(host, _)| *counts.entry(host).or_default() += 1);
    let most = counts.values().max()?;
    seats.iter().position(|(host, _)| counts[host] == *most)
}

/// `accept` also gives the client's host, if it has come over a network.
pub async fn serve<Client, Answer: Future<Output: Send> + Send + 'static>(
    accept: impl AsyncFn() -> std::io::Result<(Client, Option<IpAddr>)>,
    answer: impl Fn(Client) -> Answer,
) -> anyhow::Result<Ending> {
    let mut seats = Vec::<(_, AbortHandle)>::new();
    loop {
        let Ok((client, host)) = accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // A client's failure is its own.
        let task = tokio::spawn(tokio::time::timeout(CLIENT_PATIENCE, answer(client)));
        seats.retain(|(_, task)| !task.is_finished());
        seats.push((host, task.abort_handle()));
        if seats.len() > MAX_CLIENTS {
            seat_to_clear(&seats).into_iter().for_each(|seat| seats.remove(seat).1.abort());
            // Its connection closes only when the other tasks have had a turn.
            tokio::task::yield_now().await;
        }
    }
}

#[test]
fn the_host_with_the_most_connections_loses_its_oldest() {
    let seats = [1, 2, 3, 2].map(|host| (Some(IpAddr::from([10, 0, 0, host])), ()));
    assert_eq!([seat_to_clear(&seats), seat_to_clear(&seats[..3])], [Some(1), Some(0)]);
}
