//! Generated programs, to fuzz a backend or a wrapper with.
//!
//! A [`Program`] is made from any bytes. It has subgroups, groups and non-blocking calls, and may have
//! faults. [`Program::expected`] says what must come of it, by a small model that shares no code with the
//! matcher.
//!
//! ```
//! use rankwise_conformance::programs::Program;
//!
//! for seed in 0..20 {
//!     Program::from_seed(seed).check_simulated(|comm| comm /* or comm.wrap(YourWrapper) */).unwrap();
//! }
//! ```

mod generate;
mod model;
mod run;

use rankwise_core::{Comm, Op, ReduceOp};
use rankwise_sim::{Sim, Verdict};

/// One call. Its elements are 32-bit integers, so that results are exact.
#[derive(Clone, Debug, PartialEq)]
struct Call {
    op: Op,
    signed: bool,
    count: usize,
    reduce: ReduceOp,
    /// The root or the peer.
    target: usize,
    label: Option<&'static str>,
}

/// A call or a group.
#[derive(Clone, Debug, PartialEq)]
struct Step {
    /// 0 for the world, or else the number of a split, from 1.
    comm: usize,
    calls: Vec<Call>,
    blocking: bool,
}

/// What each rank of a job does.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// For each split of the world, each rank's colour and key.
    splits: Vec<Vec<(usize, usize)>>,
    ranks: Vec<Vec<Step>>,
}

/// The outputs of one rank's calls, in order.
pub type Outputs = Vec<Vec<u32>>;

/// Element `index` of the input of call `call` of step `step` on the world rank `rank`.
fn input(rank: usize, step: usize, call: usize, index: usize) -> u32 {
    crate::sample::bits(rank << 16 | step << 8 | call, index) as u32
}

/// What member `from` sends to member `to` in an uneven call of `count`.
fn uneven(count: usize, from: usize, to: usize) -> usize {
    count * ((from + 2 * to + 1) % 3)
}

impl Program {
    /// A program that is a function of `seed` alone.
    pub fn from_seed(seed: u64) -> Program {
        let mut bytes = [0; 256];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        Program::from_bytes(&bytes)
    }

    /// The number of ranks that it runs on.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// Runs the program in the simulator, with `wrap` applied to each rank's communicator.
    ///
    /// # Errors
    /// With a description, if the verdict or the data is not what [`expected`](Self::expected) gives.
    pub fn check_simulated(&self, wrap: impl Fn(Comm) -> Comm + Sync) -> Result<(), String> {
        let got = Sim::new(self.size()).run(|comm| Ok(self.run(&wrap(comm))?));
        match (got, self.expected()) {
            (Ok(got), Ok(expected)) if got == expected => Ok(()),
            (Err(report), Err(verdict)) if report.verdict == verdict => Ok(()),
            (Ok(_), Ok(_)) => Err(format!("wrong data from {self:?}")),
            (got, expected) => {
                let got = got.map_or_else(|report| report.to_string(), |_| Verdict::Ok.to_string());
                Err(format!(
                    "expected {}, but got {got}\nfrom {self:?}",
                    expected.err().unwrap_or(Verdict::Ok)
                ))
            }
        }
    }
}
