//! A minimal HTTP client for the servers that tests start.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

/// Much longer than any response should take, even on a loaded machine.
pub const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// Sends a GET request for `path`, and returns the whole response: headers and body.
pub fn http_get(server: SocketAddr, path: &str) -> String {
    let mut socket = TcpStream::connect(server).unwrap();
    socket.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
    write!(socket, "GET {path} HTTP/1.1\r\nHost: {server}\r\nConnection: close\r\n\r\n").unwrap();
    io::read_to_string(socket).unwrap()
}
