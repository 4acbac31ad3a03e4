//! Runs in a guest, and uses sockets in ways that no packaged program does.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use clap::Parser;

#[derive(Parser)]
enum Job {
    /// Sends 2 MiB of the first text, turns kTLS on, and sends as much of the second.
    Tls { to: SocketAddr, clear: String, secret: String },
    /// Sends blocks of so many KiB on each connection, and keeps them all open.
    Many { to: SocketAddr, connections: usize, kib: usize },
    /// Takes what `many` sends.
    Sink { at: SocketAddr, connections: usize, kib: usize },
}

fn set_option(socket: &TcpStream, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    let (pointer, length) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
    // SAFETY: the call reads that many bytes.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn send(mut socket: &TcpStream, text: &str) -> io::Result<()> {
    let block = text.repeat((128 << 10) / text.len());
    (0..16).try_for_each(|_| socket.write_all(block.as_bytes()))
}

/// Every connection sends enough to get a page of its own, and some enough to get a mapped one.
fn blocks_of(connection: usize) -> usize {
    if connection.is_multiple_of(20) { 8 } else { 2 }
}

fn main() -> io::Result<()> {
    match Job::parse() {
        Job::Tls { to, clear, secret } => {
            let socket = TcpStream::connect(to)?;
            send(&socket, &clear)?;
            set_option(&socket, libc::SOL_TCP, libc::TCP_ULP, b"tls")?;
            // The version and the cipher, and then its key and its numbers.
            let head = [libc::TLS_1_2_VERSION, libc::TLS_CIPHER_AES_GCM_128].map(u16::to_ne_bytes);
            let key = [head.as_flattened(), &[7; 36]].concat();
            set_option(&socket, libc::SOL_TLS, libc::TLS_TX, &key)?;
            send(&socket, &secret)
        }
        Job::Many { to, connections, kib } => {
            let (mut sockets, block) = (Vec::new(), vec![1; kib << 10]);
            for _ in 0..connections {
                let mut socket = TcpStream::connect(to)?;
                for _ in 0..blocks_of(sockets.len()) {
                    socket.write_all(&block)?;
                    socket.read_exact(&mut [0])?;
                }
                sockets.push(socket);
            }
            println!("open");
            loop {
                std::thread::park();
            }
        }
        Job::Sink { at, connections, kib } => {
            let (listener, mut sockets) = (TcpListener::bind(at)?, Vec::new());
            let mut block = vec![0; kib << 10];
            for socket in listener.incoming().take(connections) {
                let mut socket = socket?;
                for _ in 0..blocks_of(sockets.len()) {
                    socket.read_exact(&mut block)?;
                    socket.write_all(&[0])?;
                }
                sockets.push(socket);
            }
            loop {
                std::thread::park();
            }
        }
    }
}
