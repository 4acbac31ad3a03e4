//! HTTP messages on a Unix socket, with the descriptors that come with them. hyper would drop those.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, bail, ensure};
use httparse::{EMPTY_HEADER, Header, Status};

use crate::process::descriptors;

const MAX_HEAD: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
const MAX_BODY: usize = 4 << 20;

#[derive(Default)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub body: Vec<u8>,
    pub files: Vec<OwnedFd>,
    /// Whether the client wants the connection closed after the response.
    pub last: bool,
}

pub struct Response {
    pub code: u16,
    pub body: Vec<u8>,
}

pub struct Stream {
    socket: UnixStream,
    unread: Vec<u8>,
    files: Vec<OwnedFd>,
}

fn header(headers: &[Header], name: &str) -> Option<String> {
    let found = headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
    Some(String::from_utf8_lossy(found.value).trim().to_ascii_lowercase())
}

fn body_length(headers: &[Header]) -> anyhow::Result<usize> {
    ensure!(header(headers, "transfer-encoding").is_none(), "give a Content-Length, not chunks");
    let length = header(headers, "content-length").map_or(Ok(0), |length| length.parse());
    length.ok().filter(|length| *length <= MAX_BODY).context("a body may have up to 4 MiB")
}

impl Response {
    /// Fails with cloud-hypervisor's reason.
    pub fn into_result(self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.is_success(),
            "cloud-hypervisor says: {}",
            String::from_utf8_lossy(&self.body)
        );
        Ok(())
    }

    pub fn done() -> Self {
        Self { code: 204, body: Vec::new() }
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.code)
    }

    /// An error is a list of causes, as it is in cloud-hypervisor.
    pub fn error(code: u16, error: &anyhow::Error) -> Self {
        let causes: Vec<_> = error.chain().map(|cause| cause.to_string()).collect();
        Self { code, body: serde_json::json!(causes).to_string().into() }
    }
}

impl Stream {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, unread: Vec::new(), files: Vec::new() }
    }

    /// False at the end of the stream.
    fn receive(&mut self) -> anyhow::Result<bool> {
        let mut bytes = [0; 8192];
        let length = descriptors::receive(&self.socket, &mut bytes, &mut self.files)?;
        self.unread.extend(&bytes[..length]);
        Ok(length > 0)
    }

    /// False if the stream ends between messages.
    fn receive_more_head(&mut self) -> anyhow::Result<bool> {
        ensure!(self.unread.len() < MAX_HEAD, "a message's head may have up to 16 KiB");
        let more = self.receive()?;
        ensure!(more || self.unread.is_empty(), "a message ends in its head");
        Ok(more)
    }

    fn take_body(&mut self, head: usize, length: usize) -> anyhow::Result<Vec<u8>> {
        while self.unread.len() < head + length {
            ensure!(self.receive()?, "a message ends in its body");
        }
        Ok(self.unread.drain(..head + length).skip(head).collect())
    }

    pub fn read_request(&mut self) -> anyhow::Result<Option<Request>> {
        loop {
            let mut headers = [EMPTY_HEADER; MAX_HEADERS];
            let mut parsed = httparse::Request::new(&mut headers);
            if let Status::Complete(head) = parsed.parse(&self.unread)? {
                let says = |name, value| header(parsed.headers, name).is_some_and(|it| it == value);
                let last = parsed.version == Some(0) || says("connection", "close");
                let length = body_length(parsed.headers)?;
                if says("expect", "100-continue") {
                    (&self.socket).write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
                }
                let [method, target] =
                    [parsed.method, parsed.path].map(|it| it.unwrap_or("").into());
                let body = self.take_body(head, length)?;
                let files = std::mem::take(&mut self.files);
                return Ok(Some(Request { method, target, body, files, last }));
            }
            if !self.receive_more_head()? {
                return Ok(None);
            }
        }
    }

    pub fn read_response(&mut self) -> anyhow::Result<Response> {
        loop {
            let mut headers = [EMPTY_HEADER; MAX_HEADERS];
            let mut parsed = httparse::Response::new(&mut headers);
            if let Status::Complete(head) = parsed.parse(&self.unread)? {
                let (code, length) = (parsed.code.unwrap_or(500), body_length(parsed.headers)?);
                return Ok(Response { code, body: self.take_body(head, length)? });
            }
            if !self.receive_more_head()? {
                bail!("the connection closed");
            }
        }
    }

    fn send(&mut self, head: &str, body: &[u8], files: &[OwnedFd]) -> io::Result<()> {
        let message = [head.as_bytes(), b"\r\n", body].concat();
        let sent = descriptors::send(&self.socket, &message, files)?;
        self.socket.write_all(&message[sent..])
    }

    pub fn send_request(&mut self, request: &Request) -> io::Result<()> {
        let Request { method, target, body, files, .. } = request;
        let mut head = format!("{method} {target} HTTP/1.1\r\nHost: localhost\r\n");
        if !body.is_empty() {
            head += &format!("Content-Length: {}\r\n", body.len());
        }
        self.send(&head, body, files)
    }

    /// ch-remote knows these headers only in this spelling, and fails on a reason after the code.
    pub fn send_response(&mut self, Response { code, body }: &Response) -> io::Result<()> {
        let mut head = format!("HTTP/1.1 {code} \r\n");
        if *code != 204 {
            head +=
                &format!("Content-Type: application/json\r\nContent-Length: {}\r\n", body.len());
        }
        self.send(&head, body, &[])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Stream, Stream) {
        let (client, server) = UnixStream::pair().unwrap();
        (Stream::new(client), Stream::new(server))
    }

    #[test]
    fn descriptors_stay_with_their_request() {
        let (mut client, mut server) = pair();
        for count in [2, 0] {
            let files = (0..count).map(|_| tempfile::tempfile().unwrap().into()).collect();
            let (method, target, body) = ("PUT".into(), "/a".into(), vec![b'x'; 20_000]);
            client.send_request(&Request { method, target, body, files, last: false }).unwrap();
            let request = server.read_request().unwrap().unwrap();
            assert_eq!((request.files.len(), request.body.len()), (count, 20_000));
        }
        drop(client);
        assert!(server.read_request().unwrap().is_none());
    }

    #[test]
    fn broken_and_endless_requests_are_refused() {
        let endless = format!("PUT /{}", "a".repeat(2 * MAX_HEAD));
        for text in [
            "\0\0\r\n\r\n",
            "PUT / HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n",
            "PUT / HTTP/1.1\r\nContent-Length: 5\r\n\r\nab",
            "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n",
            &endless,
        ] {
            let (mut client, mut server) = pair();
            client.socket.write_all(text.as_bytes()).unwrap();
            drop(client);
            assert!(server.read_request().is_err(), "{text:.40}");
        }
    }
}
