//! Traces: the calls that each rank made, without payloads. `docs/traces.md` gives the format.
//!
//! ```
//! use rankwise_check::{Verdict, trace::Reader};
//!
//! let mut reader = Reader::default();
//! let text = "{\"rankwise_trace\":1,\"size\":2}\n{\"rank\":0,\"op\":\"barrier\"}\n";
//! reader.read("job.jsonl", text.as_bytes())?;
//! assert_eq!(reader.finish()?.judge().verdict, Verdict::Deadlock);
//! # Ok::<(), rankwise_check::trace::NotATrace>(())
//! ```

mod fields;
mod judge;
mod line_up;
mod lines;
mod read;
mod timeline;
mod write;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rankwise_core::{Op, Signature};
pub use read::{NotATrace, Reader};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
pub use write::Writer;

use crate::{Report, Seat};

/// The version of the format.
pub const VERSION: u64 = 1;
/// The most ranks that a trace may have.
pub const MOST_RANKS: usize = 1 << 20;
/// The most bytes that a line may have.
pub const LONGEST_LINE: usize = 64 << 20;
/// How deep a line's arrays and objects may nest.
pub const DEEPEST_NESTING: usize = 64;

/// How many calls a rank has completed on one communicator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    /// Collectives, each one of a group counted.
    pub collectives: u64,
    /// Sends, by peer.
    pub sent: BTreeMap<usize, u64>,
    /// Receives, by peer.
    pub received: BTreeMap<usize, u64>,
}

impl Position {
    /// Counts `call` as completed.
    #[inline]
    pub fn advance(&mut self, call: &Signature) {
        *match call.op {
            Op::Send => self.sent.entry(call.peer).or_default(),
            Op::Recv => self.received.entry(call.peer).or_default(),
            _ => &mut self.collectives,
        } += 1;
    }
}

/// A call or a group.
struct Line {
    seat: Seat,
    /// Its calls in `Trace::calls`.
    calls: Range<usize>,
}

#[derive(Default)]
struct Record {
    lines: Vec<Line>,
    /// Whether the record may stop before the rank did.
    open: bool,
    /// Whether it has a mark, as a real job writes for every rank.
    is_marked: bool,
}

/// A whole job's calls, as a [`Reader`] has read them.
#[derive(Default)]
pub struct Trace {
    comms: Vec<(Arc<str>, Arc<[usize]>)>,
    records: Vec<Record>,
    calls: Vec<Signature>,
    /// Each position with the number of its rank's lines before it.
    positions: FxHashMap<Seat, (usize, Position)>,
    closed: Vec<Seat>,
    /// The report of the first invalid line.
    invalid: Option<Report>,
    warnings: Vec<String>,
}

impl Trace {
    /// What was left out in reading, or seems to be missing.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
