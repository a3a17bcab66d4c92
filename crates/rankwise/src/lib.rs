//! Collective communication for GPUs and CPUs, with a simulator that proves it right.
//!
//! Write a program against [`Comm`]. Test it on simulated ranks, where a mismatch or a deadlock is a report
//! with the line on each rank:
//!
//! ```
//! use rankwise::ReduceOp;
//!
//! let sums = rankwise::sim::Sim::new(4).run(|comm| {
//!     let mut sum = [0];
//!     comm.all_reduce(&[comm.rank() as i64][..], &mut sum[..], ReduceOp::Sum)?;
//!     Ok(sum[0])
//! });
//! assert_eq!(sums.unwrap(), [6; 4]);
//! ```
//!
//! Then run it as processes, with `rankwise run -n 4 -- PROGRAM`:
//!
#![cfg_attr(any(feature = "nccl", feature = "rccl"), doc = "```no_run")]
#![cfg_attr(not(any(feature = "nccl", feature = "rccl")), doc = "```")]
//! use rankwise::{Comm, ReduceOp};
//!
//! fn main() -> rankwise::Result<()> {
//!     let comm: Comm = rankwise::init()?; // without a launcher: rank 0 of 1
//!     let mut grads = vec![comm.rank() as f32; 1024];
//!     comm.all_reduce_in_place(&mut grads[..], ReduceOp::Avg)?;
//!     comm.close()
//! }
//! ```
//!
//! | feature | adds |
//! | --- | --- |
//! | `sim` (default) | [`sim`] and [`testing`] |
//! | `gloo` | the Gloo backend, for several hosts; needs `libgloo-dev` |
//! | `nccl`, `rccl` | the GPU backends; need nothing to build |
//! | `cuda` | cudarc's buffers, and the simulator on a real GPU |
//! | `arrow` | record batches as messages |

mod init;
#[cfg(feature = "sim")]
pub mod testing;

pub use init::{Init, foresee, init, probe};
pub use rankwise_core::{
    Backend, Buffer, BufferMut, Comm, DType, DeviceApi, DeviceBuffer, DeviceId, DeviceSlice, Distance,
    Element, Error, Failure, Group, HostBuffer, Memory, Mover, Op, Pending, Pod, ReduceOp, Result, Start,
    Traffic, bf16, f16,
};
#[doc(inline)]
pub use rankwise_exchange as exchange;
#[cfg(feature = "cuda")]
pub use rankwise_nccl::cudarc;
pub use rankwise_rendezvous::{MemoryStore, Store};
#[cfg(feature = "sim")]
#[doc(inline)]
pub use rankwise_sim as sim;

/// What it takes to write a wrapper, a backend or a buffer type of your own.
pub mod extend {
    pub use rankwise_core::reduce::{Threads, reduce};
    pub use rankwise_core::{
        Access, Call, Communicator, Counts, Device, Event, Fence, Graph, HostMemory, Identity, Loan, LoanMut,
        MemoryKind, Reason, Refusal, Signature, Site, Span, Wrapper, async_trait,
    };
}

/// The manual's examples, as tests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident $path:literal),*) => {$(
            #[doc = include_str!(concat!("../../../", $path, ".md"))]
            mod $page {}
        )*};
    }

    pages!(
        readme "README", backends "docs/backends", cluster "docs/cluster", contract "docs/contract",
        exchanges "docs/exchanges", gpus "docs/gpus", testing "docs/testing"
    );
}
