//! The exporter, under promtool and a real Prometheus. `ci/install-tools` fetches both.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::fleet::{Fleet, Running, wait_until};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/packaging/host/alerts.yml");

fn program(name: &str) -> Command {
    Command::new(format!("{}/../target/prometheus/usr/bin/{name}", env!("CARGO_MANIFEST_DIR")))
}

fn get(address: &str, path: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response.split_once("\r\n\r\n").unwrap().1.into()
}

#[test]
fn prometheus_scrapes_it_and_raises_the_example_alerts() {
    const ODD: &str = r#"a "b" \n} ü"#;
    let fleet = Fleet::new();
    let (_tenant, hung) =
        (fleet.launch("t1", &format!("labels.note = '{ODD}'")), fleet.launch("t2", ""));
    hung.signal(Signal::STOP);
    let mut exporter = fleet.spawn("exporter --listen 127.0.0.1:0");
    let line = BufReader::new(exporter.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let address = line.split('/').nth(2).unwrap();

    fs::write(fleet.path("metrics"), get(address, "/metrics")).unwrap();
    let metrics = File::open(fleet.path("metrics")).unwrap();
    assert!(
        program("promtool").args(["check", "metrics"]).stdin(metrics).status().unwrap().success()
    );
    assert!(program("promtool").args(["check", "rules", RULES]).output().unwrap().status.success());

    let settings = format!(
        "global: {{ scrape_interval: 2s, evaluation_interval: 1s }}\nrule_files: [{RULES}]\n\
         scrape_configs: [{{ job_name: ringfence, static_configs: [{{ targets: ['{address}'] }}] }}]"
    );
    fs::write(fleet.path("prometheus.yml"), settings).unwrap();
    let mut prometheus = program("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]);
    let mut prometheus =
        Running(prometheus.current_dir(fleet.path("")).stderr(Stdio::piped()).spawn().unwrap());
    let mut log = BufReader::new(prometheus.0.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    let listening = log.find(|line| line.contains("Listening on")).unwrap();
    let server = listening.split("address=").nth(1).unwrap().split(' ').next().unwrap();

    let labels_of = |query: &str| {
        let answer =
            serde_json::from_str::<Value>(&get(server, &format!("/api/v1/query?query={query}")));
        answer.unwrap_or_default()["data"]["result"][0]["metric"].clone()
    };
    wait_until(|| labels_of("ringfence_tenant_label")["value"] == ODD);
    wait_until(|| labels_of("ALERTS%7Balertname='RingfenceTenantHung',tenant='t2'%7D").is_object());
}
