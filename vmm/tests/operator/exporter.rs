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

/// The status code and the body.
fn get_with(address: &str, path: &str, header: &str) -> (u16, String) {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n{header}\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
}

fn get(address: &str, path: &str) -> String {
    get_with(address, path, "Accept: */*").1
}

fn address_of(exporter: &mut Running) -> String {
    let line = BufReader::new(exporter.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    line.split('/').nth(2).unwrap().into()
}

#[test]
fn with_a_token_it_serves_nobody_else() {
    let fleet = Fleet::new();
    let _tenant = fleet.launch("t1", "");
    let line = "exporter --listen 127.0.0.1:0 --token-file token";
    assert!(fleet.run(line).1.contains("--token-file: token"));
    fs::write(fleet.path("token"), "short").unwrap();
    assert!(fleet.run(line).1.contains("at least 16"));

    fs::write(fleet.path("token"), "\u{feff}the-first-of-two-tokens\r\n").unwrap();
    let mut exporter = fleet.spawn(line);
    let address = address_of(&mut exporter);
    let is_served = |credentials: &str| {
        let (code, text) = get_with(&address, "/metrics", &format!("Authorization: {credentials}"));
        assert_eq!(code, if text.contains("t1") { 200 } else { 401 });
        code == 200
    };
    assert!(
        is_served("Bearer the-first-of-two-tokens") && is_served("bearer the-first-of-two-tokens")
    );
    assert!(
        !["", "Bearer ", "Bearer the-first", "Basic the-first-of-two-tokens"]
            .into_iter()
            .any(is_served)
    );
    assert!(!get(&address, "/metrics").contains("t1"));

    // Idle strangers lose their connections to a scrape, and do not make it wait.
    let mut idle = [(); 300].map(|()| TcpStream::connect(&address).unwrap());
    assert!(is_served("Bearer the-first-of-two-tokens"));
    idle.iter().for_each(|it| it.set_nonblocking(true).unwrap());
    assert_eq!([0, 299].map(|number| idle[number].read(&mut [0]).ok()), [Some(0), None]);
    fs::write(fleet.path("token"), "the-second-of-two-tokens").unwrap();
    assert!(
        is_served("Bearer the-second-of-two-tokens")
            && !is_served("Bearer the-first-of-two-tokens")
    );
    fs::write(fleet.path("token"), "").unwrap();
    assert!(!is_served("Bearer "));
}

#[test]
fn without_the_tenants_sockets_it_serves_their_figures_under_their_pods_names() {
    let (fleet, pod) = (Fleet::new(), "p".repeat(253));
    let tenant = fleet.launch("t1", &format!("labels = {{ namespace = 'shop', pod = '{pod}' }}"));
    let start = |line, folder| {
        let mut command = fleet.command(line);
        command.env("RINGFENCE_METRICS_SOCKET", "figures").env("RINGFENCE_RUNTIME_DIR", folder);
        Running(command.stdout(Stdio::piped()).spawn().unwrap())
    };
    let mut exporter = start("exporter --listen 127.0.0.1:0", "nowhere");
    let address = address_of(&mut exporter);
    assert!(get(&address, "/metrics").starts_with("no figures from `ringfence host metrics`"));

    let _reader = start("host metrics", "run");
    let labels = format!(r#"{{tenant="t1",namespace="shop",pod="{pod}""#);
    let is_up = |value| get(&address, "/metrics").contains(&format!("tenant_up{labels}}} {value}"));
    wait_until(|| is_up(1));
    assert!(
        get(&address, "/metrics").lines().all(|it| it.starts_with('#') || it.contains(&labels))
    );
    tenant.signal(Signal::STOP);
    wait_until(|| is_up(0));
}

#[test]
fn prometheus_scrapes_it_and_raises_the_example_alerts() {
    const ODD: &str = r#"a "b" \n} ü"#;
    let fleet = Fleet::new();
    let (_tenant, hung) =
        (fleet.launch("t1", &format!("labels.note = '{ODD}'")), fleet.launch("t2", ""));
    hung.signal(Signal::STOP);
    let mut exporter = fleet.spawn("exporter --listen 127.0.0.1:0");
    let address = &address_of(&mut exporter);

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
