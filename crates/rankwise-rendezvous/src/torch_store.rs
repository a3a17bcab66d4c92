//! A client of the store that torchrun's agent serves on `MASTER_PORT`.
//!
//! A request is a type byte and its arguments. A key or a value is its length as a u64 and then its bytes,
//! with integers in the host's byte order.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::Duration;

use crate::Store;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3C85_F7CE;
const LONGEST_VALUE: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct TorchStore {
    address: (String, u16),
    stream: Mutex<Option<TcpStream>>,
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn has(stream: &mut TcpStream, key: &str) -> io::Result<bool> {
    stream.write_all(&[&[CHECK][..], &1u64.to_ne_bytes(), &sized(key.as_bytes())].concat())?;
    let mut missing = [0];
    stream.read_exact(&mut missing)?;
    Ok(missing == [0])
}

impl TorchStore {
    pub(crate) fn new(host: String, port: u16) -> TorchStore {
        TorchStore { address: (host, port), stream: Mutex::new(None) }
    }

    fn request<T>(&self, exchange: impl FnOnce(&mut TcpStream) -> io::Result<T>) -> io::Result<T> {
        let connect = || {
            let mut stream = TcpStream::connect(&self.address)?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
            Ok(stream)
        };
        let mut kept = self.stream.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let result = kept.take().map_or_else(connect, Ok).and_then(|stream| exchange(kept.insert(stream)));
        let (host, port) = &self.address;
        result.map_err(|error: io::Error| {
            io::Error::other(format!("torchrun's store at {host}:{port}: {error}"))
        })
    }
}

impl Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.request(|stream| {
            stream.write_all(&[&[SET][..], &sized(key.as_bytes()), &sized(value)].concat())?;
            // A set has no reply, so a query shows that it has landed.
            has(stream, key).map(drop)
        })
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.request(|stream| {
            if !has(stream, key)? {
                return Ok(None);
            }
            stream.write_all(&[&[GET][..], &sized(key.as_bytes())].concat())?;
            let mut len = [0; 8];
            stream.read_exact(&mut len)?;
            let len = Some(u64::from_ne_bytes(len)).filter(|&len| len <= LONGEST_VALUE);
            let mut value = vec![0; len.ok_or_else(|| io::Error::other("a value is too long"))? as usize];
            stream.read_exact(&mut value)?;
            Ok(Some(value))
        })
    }
}
