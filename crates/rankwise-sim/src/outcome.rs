//! All that a simulation leaves behind.

use std::time::Duration;

use rankwise_check::Report;
use rankwise_check::trace::Writer;
use rankwise_core::{Failure, Identity, Signature};
use rustc_hash::FxHashSet;

/// A call, or a group of calls, that a rank made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The communicator, and the rank's place in it.
    pub comm: Identity,
    /// The call, or the group's calls.
    pub calls: Vec<Signature>,
}

/// What [`Sim::record`](crate::Sim::record) gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome<T> {
    /// What each rank's closure returned. A panic, and death by an injected fault, show as errors.
    pub results: Vec<Result<T, Failure>>,
    /// The report that [`Sim::run`](crate::Sim::run) would have failed with.
    pub report: Option<Report>,
    /// Each rank's calls and groups, in order.
    pub steps: Vec<Vec<Step>>,
    /// The virtual time that injected faults have made pass.
    pub elapsed: Duration,
}

impl<T> Outcome<T> {
    /// The calls of the world rank `rank`, with those of a group one by one.
    pub fn calls(&self, rank: usize) -> impl Iterator<Item = &Signature> {
        self.steps[rank].iter().flat_map(|step| &step.calls)
    }

    /// The calls as a trace, which `rankwise check` reads.
    pub fn trace(&self) -> String {
        let (mut writer, mut declared) = (Writer::new(self.steps.len()), FxHashSet::default());
        for step in self.steps.iter().flatten() {
            if declared.insert(step.comm.name()) {
                writer.declare(&step.comm);
            }
            writer.calls(&step.comm, &step.calls);
        }
        writer.take()
    }

    /// What [`Sim::run`](crate::Sim::run) would have returned.
    pub fn into_result(self) -> Result<Vec<T>, Report> {
        let values = || {
            self.results
                .into_iter()
                .map(|result| result.expect("a rank that failed has left a report"))
                .collect()
        };
        self.report.map_or_else(|| Ok(values()), Err)
    }
}
