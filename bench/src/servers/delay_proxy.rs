//! A TCP proxy that adds a millisecond to each round trip.
//!
//! It uses threads, because Tokio's timers have a resolution of one millisecond.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

const DELAY: Duration = Duration::from_millis(1);

pub fn run_proxy(address: SocketAddr, upstream: SocketAddr) -> anyhow::Result<()> {
    for client in TcpListener::bind(address)?.incoming() {
        let (client, server) = (client?, TcpStream::connect(upstream)?);
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (mut source, mut destination) = (server.try_clone()?, client.try_clone()?);
        thread::spawn(move || io::copy(&mut source, &mut destination));
        thread::spawn(move || forward_delayed(client, server));
    }
    Ok(())
}

/// Keeps reading while earlier bytes are queued, so that the delay does not limit throughput.
fn forward_delayed(mut source: TcpStream, mut destination: TcpStream) -> anyhow::Result<()> {
    let (sender, receiver) = mpsc::sync_channel::<(Instant, Vec<u8>)>(4096);
    thread::spawn(move || {
        for (deadline, bytes) in receiver {
            thread::sleep(deadline.saturating_duration_since(Instant::now()));
            destination.write_all(&bytes)?;
        }
        destination.shutdown(Shutdown::Both)
    });
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = source.read(&mut buffer)? {
        sender.send((Instant::now() + DELAY, buffer[..length].to_vec()))?;
    }
    Ok(())
}
