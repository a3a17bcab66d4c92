//! A framework's own way to pass a few bytes between ranks.

use std::collections::HashMap;
use std::io;

use parking_lot::Mutex;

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

/// A store for ranks that are threads of one process.
#[derive(Debug, Default)]
pub struct MemoryStore(Mutex<HashMap<String, Vec<u8>>>);

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.lock().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(key).cloned())
    }
}
