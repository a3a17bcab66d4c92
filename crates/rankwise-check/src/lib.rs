//! The matcher of rankwise, its reports and its trace format. It has no threads, no clock and no payloads.
//!
//! The simulator feeds a [`Matcher`] as its ranks call. `rankwise check`, plans and the diagnosis of a
//! real hang build a [`trace::Trace`], which feeds one too. So all of them print the same [`Report`].

mod agree;
mod diagnose;
mod history;
mod matcher;
mod report;
pub mod trace;
mod waits;

pub use matcher::{CommId, Matcher, Pair, Seat};
pub use report::{Report, Row, Stuck, Verdict, name_ranks};

/// The label of a message's first transfer, by which a report tells it from plain data.
pub const MESSAGE_LABEL: &str = "message header";
