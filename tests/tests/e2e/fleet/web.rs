//! The least that will do for an HTTP server.

use std::{
    io::{BufRead, BufReader, Write},
    net::{IpAddr, SocketAddr, TcpListener},
    sync::Arc,
    thread,
};

/// `answer` gets the caller's address and the path, and gives a body.
pub fn serve(address: SocketAddr, answer: impl Fn(IpAddr, &str) -> String + Send + Sync + 'static) {
    let (listener, answer) = (TcpListener::bind(address).unwrap(), Arc::new(answer));
    thread::spawn(move || {
        while let Ok((mut stream, peer)) = listener.accept() {
            let answer = answer.clone();
            thread::spawn(move || {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let body = answer(peer.ip(), head.first()?.split(' ').nth(1)?);
                let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json";
                write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok()
            });
        }
    });
}
