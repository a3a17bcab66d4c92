//! The contract of rankwise. Programs use it through the `rankwise` crate.
//!
//! [`Comm`] is the typed handle that programs call. It checks arguments and puts a rank's calls in one
//! order, then hands each to a [`Communicator`]: a backend, or a [`Wrapper`] around one.

mod backend;
mod buffer;
mod call;
mod comm;
mod communicator;
#[cfg(feature = "cuda")]
mod cuda;
pub mod derive;
mod device;
mod element;
mod error;
mod host;
mod identity;
mod reach;
pub mod reduce;
mod refusal;
mod settings;
mod signature;
mod stamp;
mod text;
pub mod wait;
mod wrapper;

pub use async_trait::async_trait;
pub use backend::Backend;
pub use buffer::{Buffer, BufferMut, Loan, LoanMut, Memory, Span};
pub use bytemuck::Pod;
pub use call::Call;
pub use comm::{Comm, Group, Pending, Start};
pub use communicator::{Communicator, Event, Fence, Imported};
pub use device::{Device, DeviceApi, DeviceBuffer, DeviceId, DeviceSlice, Graph, Traffic};
pub use element::{DType, Element, ReduceOp};
pub use error::{Error, Failure, Result};
pub use half::{bf16, f16};
pub use host::{HostBuffer, HostMemory};
pub use identity::Identity;
pub use reach::{Access, Distance, MemoryKind, Mover};
pub use refusal::{Reason, Refusal};
pub use settings::{LONGEST_TIME, default_timeout, seconds_from, variable};
pub use signature::{Counts, Op, Signature, Site};
pub use stamp::Stamp;
pub use text::printable;
pub use wrapper::Wrapper;
