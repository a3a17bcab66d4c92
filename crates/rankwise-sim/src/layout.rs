//! Where simulated ranks pretend to be.

use rankwise_core::{Backend, Distance, Error};
use rustc_hash::FxHashMap;

/// Where a rank is: see [`Sim::layout`](crate::Sim::layout).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Its host.
    pub host: usize,
    /// Its process among the host's.
    pub process: usize,
    /// Its device among the host's.
    pub device: usize,
}

impl Placement {
    pub(crate) fn distance(self, other: Placement) -> Distance {
        match () {
            () if self.host != other.host => Distance::Remote,
            () if self.process != other.process => Distance::Host,
            () => Distance::Process,
        }
    }
}

/// For each rank, the first that is on the same device; unless `backend` would refuse the layout.
pub(crate) fn devices(layout: &[Placement], backend: Option<Backend>) -> Result<Vec<usize>, Error> {
    let mut first = FxHashMap::default();
    let device =
        |(rank, at): (usize, &Placement)| match (*first.entry((at.host, at.device)).or_insert(rank), backend)
        {
            (_, Some(Backend::Shm)) if at.host != layout[0].host => Err(Error::Setup(format!(
                "shm works on one host, but ranks 0 and {rank} are on different ones"
            ))),
            (other, Some(backend)) if backend.has_device() && other != rank => Err(Error::Setup(format!(
                "ranks {other} and {rank} are on the same GPU, which {backend} refuses"
            ))),
            (first, _) => Ok(first),
        };
    layout.iter().enumerate().map(device).collect()
}
