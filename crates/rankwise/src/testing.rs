//! Tests that run in the simulator by default, and as processes on any backend.

#[cfg(target_os = "linux")]
mod processes;

use rankwise_core::{Comm, Failure};
use rankwise_sim::Sim;

/// Runs `test` on `size` ranks: simulated, or as processes on the backend that `RANKWISE_BACKEND` names.
///
/// ```
/// rankwise::testing::ranks(4, |comm| Ok(comm.barrier()?));
/// ```
///
/// Each process runs the calling test anew, up to this call, and ends here. So the code before it runs on
/// every rank as well as in the test itself, must come to the same calls of `ranks` each time, and must be on
/// the test's own thread. What `test` writes to borrowed variables stays in its process.
///
/// # Panics
/// With a report, if `test` returns an error or panics on any rank.
#[track_caller]
pub fn ranks(size: usize, test: impl Fn(Comm) -> Result<(), Failure> + Sync) {
    let simulated = std::env::var_os("RANKWISE_BACKEND").is_some_and(|name| name == "sim");
    let outcome = match if simulated { Ok(None) } else { crate::init::chosen_backend() } {
        Ok(None) => Sim::new(size).run(test).map(drop).map_err(|report| report.to_string()),
        #[cfg(target_os = "linux")]
        Ok(Some(_)) => processes::run(size, &test),
        #[cfg(not(target_os = "linux"))]
        Ok(Some(backend)) => Err(format!("RANKWISE_BACKEND is {backend}, but real backends need Linux")),
        Err(error) => Err(error.to_string()),
    };
    if let Err(report) = outcome {
        panic!("{report}");
    }
}
