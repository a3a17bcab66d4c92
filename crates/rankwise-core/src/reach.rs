//! What can be done with which memory: the one table that the backends, the simulator and the docs use.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Reason;

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MemoryKind {
    /// A slice or a `Vec`, and host memory of any kind that rankwise has not allocated.
    Host,
    /// Host memory that a GPU can reach.
    Pinned,
    /// Host memory from [`Comm::alloc`](crate::Comm::alloc).
    Shared,
    /// A GPU's own memory.
    Device,
    /// Memory that the driver moves between the host and a GPU.
    Managed,
}

/// What moves or reads the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Mover {
    /// The host's processor.
    Cpu,
    /// A GPU.
    Gpu,
}

/// Where a peer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Distance {
    /// In the same process.
    Process,
    /// In another process on the same host.
    Host,
    /// On another host.
    Remote,
}

/// How a peer gets at the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// It receives a copy.
    Transfer,
    /// It reads them where they are.
    Map,
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Mover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["in the same process", "in another process", "on another host"][*self as usize])
    }
}

impl MemoryKind {
    /// Every kind.
    pub const ALL: &[MemoryKind] = &[Self::Host, Self::Pinned, Self::Shared, Self::Device, Self::Managed];

    /// The farthest peer for which `mover` can give `access` to this memory, if there is any.
    pub fn reach(self, access: Access, mover: Mover) -> Option<Distance> {
        match (access, self, mover) {
            (_, MemoryKind::Device, Mover::Cpu)
            | (Access::Map, MemoryKind::Host | MemoryKind::Shared, Mover::Gpu) => None,
            (Access::Transfer, ..) => Some(Distance::Remote),
            (Access::Map, MemoryKind::Shared | MemoryKind::Device, _) => Some(Distance::Host),
            (Access::Map, MemoryKind::Host | MemoryKind::Pinned | MemoryKind::Managed, _) => {
                Some(Distance::Process)
            }
        }
    }

    /// Fails, with what to use instead, unless a peer at `distance` is within [`reach`](Self::reach).
    #[doc(hidden)]
    pub fn check(self, access: Access, mover: Mover, distance: Distance) -> Result<(), Reason> {
        if self.reach(access, mover) >= Some(distance) {
            return Ok(());
        }
        if access == Access::Transfer {
            let cause = format!("this backend moves data with the {mover}, which cannot reach {self} memory");
            return Err(Reason::new(
                cause,
                "copy it to the host, or choose a GPU backend with RANKWISE_BACKEND",
            ));
        }
        let hint = match (distance, mover) {
            (Distance::Remote, _) => "nothing can be mapped across hosts; use send or send_message",
            (_, Mover::Cpu) => "put it in memory from Comm::alloc, or use send",
            (_, Mover::Gpu) => "put it in memory from Comm::alloc_shareable, or use send",
        };
        Err(Reason::new(format!("a {mover} {distance} cannot map {self} memory"), hint))
    }
}
