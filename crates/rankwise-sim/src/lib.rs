//! The simulator of rankwise: it runs a program's ranks in one process, with real data, and holds them to
//! the strictest reading of the rules. Programs use it as `rankwise::sim`.
//!
//! It sees only what goes through a [`Comm`](rankwise_core::Comm). It cannot see a race on other shared
//! state, nor a branch that the test's input does not take.

mod backend;
mod device;
mod faults;
#[cfg(feature = "cuda")]
mod gpu;
mod layout;
mod mover;
mod outcome;
mod post;
mod schedule;
mod sim;
mod world;

pub use faults::Fault;
pub use layout::Placement;
pub use outcome::{Outcome, Step};
pub use rankwise_check::{Report, Row, Stuck, Verdict};
pub use sim::Sim;
