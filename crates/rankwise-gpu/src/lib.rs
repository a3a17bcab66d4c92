//! The one implementation behind the NCCL and RCCL backends. The two libraries share an API, and a
//! [`Runtime`] stands for CUDA or HIP.
//!
//! All of a rank's communicators use one stream, which gives them the one order that the vendors require.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod average;
mod connect;
mod direct;
mod exit;
mod handle;
mod launch;
mod pool;
mod runtime;
mod stream;
mod transport;

pub use connect::{Gpu, choose_device};
pub use runtime::{Handle, Runtime};
pub use stream::Stream;
