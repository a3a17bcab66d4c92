//! Messages as frames: a length of four bytes, little-endian, and then that many bytes.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest frame from a peer that has not shown that it belongs to the job.
pub const STRANGER_LIMIT: usize = 4096;
/// The longest frame from a member of the job.
pub const MEMBER_LIMIT: usize = 1 << 30;

/// `message` as the contents of a frame.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages are plain data")
}

/// The message in a frame, unless it holds something else.
pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> Option<T> {
    postcard::from_bytes(frame).ok()
}

/// A frame was announced that is longer than the limit.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLong;

/// Cuts a stream of bytes into frames. It holds only what has arrived, whatever length is announced.
#[derive(Debug, Default)]
pub struct Frames {
    bytes: Vec<u8>,
    start: usize,
}

impl Frames {
    /// Adds bytes that have arrived.
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.start));
        self.bytes.extend_from_slice(bytes);
    }

    /// The next whole frame, if there is one.
    pub fn pop(&mut self, limit: usize) -> Result<Option<&[u8]>, TooLong> {
        let Some((len, rest)) = self.bytes[self.start..].split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*len) as usize;
        if len > limit {
            return Err(TooLong);
        }
        Ok(rest.get(..len).inspect(|_| self.start += 4 + len))
    }
}
