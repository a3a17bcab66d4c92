//! The names of the real backends.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, printable};

/// A backend that runs ranks as processes, as `RANKWISE_BACKEND` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// Shared memory, on one host.
    Shm,
    /// Gloo over TCP, with shared memory inside each host of several.
    Gloo,
    /// NVIDIA's NCCL.
    Nccl,
    /// AMD's RCCL.
    Rccl,
}

impl Backend {
    /// Every backend.
    pub const ALL: &[Backend] = &[Backend::Shm, Backend::Gloo, Backend::Nccl, Backend::Rccl];

    /// Whether it takes device memory.
    pub fn has_device(self) -> bool {
        matches!(self, Backend::Nccl | Backend::Rccl)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Backend> {
        let known = Backend::ALL.iter().find(|backend| backend.to_string().eq_ignore_ascii_case(name.trim()));
        let unknown = || {
            format!(
                "there is no backend \"{}\": RANKWISE_BACKEND is shm, gloo, nccl or rccl",
                printable(name)
            )
        };
        known.copied().ok_or_else(|| Error::Setup(unknown()))
    }
}
