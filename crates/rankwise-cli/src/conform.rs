//! `rankwise conform`.

use std::process::ExitCode;
use std::time::Instant;

use rankwise::{Comm, Failure, ReduceOp};
use rankwise_conformance::{CASES, Checked, huge};

use crate::Ranks;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    ranks: Ranks,
    /// Run only the cases whose names have one of these
    filters: Vec<String>,
    /// Also run a case of more than 2^31 elements, which takes 6 GiB on each rank
    #[arg(long)]
    huge: bool,
}

pub(crate) fn main(args: &Args) -> Result<ExitCode, Failure> {
    let listed = CASES.iter().map(|case| (case.name, case.least_size, case.run));
    let mut cases: Vec<_> = listed
        .chain(args.huge.then_some(("counts_above_2_to_the_31_work", 1, huge as fn(Comm) -> Checked)))
        .collect();
    cases.retain(|(name, ..)| {
        args.filters.is_empty() || args.filters.iter().any(|filter| name.contains(filter))
    });
    if cases.is_empty() {
        return Err("no case has such a name".into());
    }
    args.ranks.run(|comm| {
        let say = |text: String| (comm.rank() == 0).then(|| println!("{text}"));
        let skipped = cases.iter().filter(|(_, least_size, _)| comm.size() < *least_size).count();
        for &(name, least_size, run) in &cases {
            if comm.size() < least_size {
                say(format!("skipped {name}: it needs {least_size} ranks"));
                continue;
            }
            let start = Instant::now();
            // The sum returns only once the case has passed everywhere.
            let outcome =
                run(comm.clone()).and_then(|()| Ok(comm.all_reduce_in_place(&mut [0u8], ReduceOp::Sum)?));
            if let Err(failure) = outcome {
                println!("FAILED  {name}, on rank {}: {failure:?}", comm.rank());
                comm.abort(format_args!("{name} has failed"));
                return Ok(ExitCode::FAILURE);
            }
            say(format!("ok      {name} ({:.2?})", start.elapsed()));
        }
        say(format!("{} passed, 0 failed, {skipped} skipped", cases.len() - skipped));
        comm.close()?;
        Ok(ExitCode::SUCCESS)
    })
}
