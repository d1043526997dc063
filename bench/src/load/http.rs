//! A minimal HTTP/1.1 client on one keep-alive connection, with little CPU cost per request.

use std::{io::Write, net::SocketAddr};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::{Buf, BytesMut};
use httparse::{Status, parse_chunk_size};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::servers::quotakeeper::TOKEN;

pub struct Connection {
    socket: TcpStream,
    /// The end of the request line, and the headers that every request has.
    request_suffix: String,
    write_buffer: Vec<u8>,
    read_buffer: BytesMut,
}

impl Connection {
    pub async fn open(address: SocketAddr) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let request_suffix =
            format!("HTTP/1.1\r\nhost: {address}\r\nauthorization: Bearer {TOKEN}\r\n");
        Ok(Self { socket, request_suffix, write_buffer: vec![], read_buffer: BytesMut::new() })
    }

    pub async fn open_many(address: SocketAddr, count: usize) -> Result<Vec<Self>> {
        let mut connections = vec![];
        for _ in 0..count {
            connections.push(Self::open(address).await?);
        }
        Ok(connections)
    }

    /// Returns the response body. Any status other than 200 is an error.
    pub async fn get(&mut self, path: &str) -> Result<BytesMut> {
        write!(self.write_buffer, "GET {path} {}\r\n", self.request_suffix)?;
        self.send_request().await
    }

    pub async fn post(&mut self, path: &str, json: &str) -> Result<BytesMut> {
        write!(self.write_buffer, "POST {path} {}", self.request_suffix)?;
        write!(self.write_buffer, "content-type: application/json\r\n")?;
        write!(self.write_buffer, "content-length: {}\r\n\r\n{json}", json.len())?;
        self.send_request().await
    }

    async fn send_request(&mut self) -> Result<BytesMut> {
        self.socket.write_all(&self.write_buffer).await?;
        self.write_buffer.clear();
        let (status, length) = self.read_parsed(parse_head).await?;
        let body = match length {
            Some(length) => self.read_bytes(length).await?,
            None => self.read_chunks().await?,
        };
        ensure!(status == 200, "status {status}: {}", String::from_utf8_lossy(&body));
        Ok(body)
    }

    async fn read_chunks(&mut self) -> Result<BytesMut> {
        let parse_size = |bytes: &[u8]| parse_chunk_size(bytes).map_err(|error| anyhow!("{error}"));
        let mut body = BytesMut::new();
        loop {
            let length = self.read_parsed(parse_size).await? as usize;
            body.extend_from_slice(&self.read_bytes(length + "\r\n".len()).await?[..length]);
            if length == 0 {
                return Ok(body);
            }
        }
    }

    /// Reads until `parser` completes, and discards the bytes that it consumed.
    async fn read_parsed<T>(&mut self, parser: fn(&[u8]) -> Parsed<T>) -> Result<T> {
        loop {
            if let Status::Complete((consumed, value)) = parser(&self.read_buffer)? {
                self.read_buffer.advance(consumed);
                return Ok(value);
            }
            self.fill_buffer().await?;
        }
    }

    async fn read_bytes(&mut self, length: usize) -> Result<BytesMut> {
        while self.read_buffer.len() < length {
            self.fill_buffer().await?;
        }
        Ok(self.read_buffer.split_to(length))
    }

    async fn fill_buffer(&mut self) -> Result<()> {
        self.read_buffer.reserve(16 << 10);
        ensure!(self.socket.read_buf(&mut self.read_buffer).await? > 0, "connection closed");
        Ok(())
    }
}

/// When complete, it holds the number of bytes consumed and the parsed value.
type Parsed<T> = Result<Status<(usize, T)>>;

/// Returns the status, and the body's length unless the body is chunked.
fn parse_head(bytes: &[u8]) -> Parsed<(u16, Option<usize>)> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut response = httparse::Response::new(&mut headers);
    let Status::Complete(consumed) = response.parse(bytes)? else { return Ok(Status::Partial) };
    let mut headers = response.headers.iter();
    let length = match headers.find(|header| header.name.eq_ignore_ascii_case("content-length")) {
        Some(header) => Some(str::from_utf8(header.value)?.parse()?),
        None => None,
    };
    Ok(Status::Complete((consumed, (response.code.context("no status")?, length))))
}
