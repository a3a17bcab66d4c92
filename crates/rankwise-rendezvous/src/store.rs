//! A framework's own way to pass a few bytes between ranks.

use std::io;

/// Keys and values that all ranks of a job can reach, such as a framework's control plane.
///
/// rankwise writes two small keys, which start with `rankwise/`. Give each job its own store or its own
/// prefix. Values left by an earlier run of the same job do no harm. Whoever can read the store can join
/// the job.
pub trait Store: Send + Sync {
    /// Sets `key`, whether or not it has a value.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value of `key` now, without waiting for one.
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;
}
