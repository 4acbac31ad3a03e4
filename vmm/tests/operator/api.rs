//! The control API, against its OpenAPI file.

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use ringfence_openapi::{assert_conforms, description};

use crate::fleet::Fleet;

#[test]
fn every_route_answers_as_described() {
    let fleet = Fleet::new();
    for (path, methods) in description()["paths"].as_object().unwrap() {
        let (method, operation) = methods.as_object().unwrap().iter().next().unwrap();
        // These are streams. The tests of their commands read them.
        if ["events", "console", "snapshot", "migrate", "upgrade"]
            .iter()
            .any(|it| path.ends_with(it))
        {
            continue;
        }
        let mut tenant = fleet.launch("t1", "stop_timeout = 0\nlabels = { tier = 'web' }");
        assert_eq!(fleet.path("run/t1.sock").metadata().unwrap().mode() & 0o077, 0);
        let url = format!("/api/v1{path}");
        assert_eq!(fleet.request("t1", "DELETE", &url, "").0, 405);

        let example = &operation["requestBody"]["content"]["application/json"]["example"];
        let example = if example.is_null() { String::new() } else { example.to_string() };
        let (code, body) = fleet.request("t1", &method.to_uppercase(), &url, &example);
        let response = &operation["responses"][code.to_string()];
        let needs_a_guests_hardware = path.ends_with("resize") || path.ends_with("device");
        assert!(
            (code < 300 || needs_a_guests_hardware && code == 409) && response.is_object(),
            "{path}: {code} {body}"
        );
        match code {
            _ if path == "/tenant.log" => assert!("the fake guest runs\n".starts_with(&body)),
            204 if path.ends_with("stop") || path.ends_with("shutdown") => {
                assert_eq!(tenant.0.wait().unwrap().code(), Some(4))
            }
            204 => assert_eq!(body, ""),
            _ => assert_conforms(
                &serde_json::from_str(&body).unwrap(),
                &response["content"]["application/json"]["schema"],
            ),
        }
    }
}

#[test]
fn a_bad_request_gets_its_cause() {
    let fleet = Fleet::new();
    let _tenant = fleet.launch("t1", "");
    assert_eq!(fleet.request("t1", "GET", "/api/v1/nothing", "").0, 404);
    for (body, cause) in [
        ("{", "EOF"),
        (r#"{"policy":"sharde"}"#, "did you mean"),
        (r#"{"policy":"shared","dryrun":true}"#, "dryrun"),
        (r#"{"policy":"shared","timeout_ms":0}"#, "from 1 to"),
        (&" ".repeat(70_000), "limit"),
    ] {
        let (code, answer) = fleet.request("t1", "PUT", "/api/v1/tenant.set-policy", body);
        assert!(code == 400 && answer.contains(cause), "{code} {answer}");
    }
    assert_eq!(fleet.json("status t1").1["requested_policy"], "bounce");
}

#[test]
fn an_answer_is_spelt_as_cloud_hypervisors_client_needs_it() {
    let fleet = Fleet::new();
    let _tenant = fleet.launch("t1", "");
    let (mut socket, mut answer) =
        (UnixStream::connect(fleet.path("run/t1.sock")).unwrap(), String::new());
    socket.write_all(b"GET /api/v1/vmm.ping HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
    socket.read_to_string(&mut answer).unwrap();
    assert!(
        answer.starts_with("HTTP/1.1 200 \r\n") && answer.contains("Content-Length: "),
        "{answer}"
    );
}
