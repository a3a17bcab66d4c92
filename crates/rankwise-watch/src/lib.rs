//! What every real backend shares: it turns a [`Transport`] that only moves data into a communicator that
//! fails in words.
//!
//! Each rank keeps its recent calls in a ring, and has one thread that talks to its neighbours in a tree,
//! off the data path. Over that tree the ranks exchange heartbeats, spread the news of deaths and aborts,
//! and pool their rings when a call has waited for a moment. The root runs the matcher on them.
#![cfg(target_os = "linux")]

mod fence;
mod job;
mod log;
mod message;
mod node;
mod setup;
mod thread;
mod trace_file;
mod transport;
mod tree;
mod watched;

pub use job::start;
pub use setup::Setup;
pub use transport::{Connector, Flight, Monitor, Transport};
