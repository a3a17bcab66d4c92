//! `rankwise soak`.

mod faults;
mod survivor;

use std::process::ExitCode;

use rankwise::exchange::Exchange;
use rankwise::{Comm, Failure, ReduceOp};
use rankwise_check::Verdict;
use rankwise_conformance::programs::Program;

use crate::Ranks;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start jobs, kill or freeze ranks at random moments, and check what the survivors do
    Faults(faults::Args),
    /// Be one rank of such a job: communicate, shrink after each failure, and end once the victims are out
    Survive(survivor::Args),
    /// Run generated programs, sound and faulty, on 1 to 5 ranks
    Programs {
        #[command(flatten)]
        ranks: Ranks,
        /// How many
        #[arg(long, default_value_t = 200)]
        programs: usize,
    },
    /// Make many calls and communicators, and check that memory, threads and descriptors stay flat
    Endurance {
        #[command(flatten)]
        ranks: Ranks,
        /// The calls
        #[arg(long, default_value_t = 1_000_000)]
        calls: usize,
        /// The communicators
        #[arg(long, default_value_t = 10_000)]
        comms: usize,
    },
}

pub(crate) fn main(command: &Command) -> Result<ExitCode, Failure> {
    match command {
        Command::Faults(args) => faults::main(args),
        Command::Survive(args) => survivor::main(args),
        Command::Programs { ranks, programs } => ranks.run(|comm| run_programs(&comm, *programs)),
        Command::Endurance { ranks, calls, comms } => ranks.run(|comm| endure(&comm, *calls, *comms)),
    }
}

fn run_programs(comm: &Comm, count: usize) -> Result<ExitCode, Failure> {
    let (size, mut faulty) = (comm.size().min(5), 0);
    let programs =
        (0..).map(|seed| (seed, Program::from_seed(seed))).filter(|(_, program)| program.size() == size);
    for (seed, program) in programs.take(count) {
        let own = comm.split((comm.rank() < size).then_some(0), 0)?;
        let results: Vec<_> =
            comm.all_gather_value(&own.map(|own| program.run(&own)))?.into_iter().flatten().collect();
        let errors: Vec<_> =
            results.iter().filter_map(|result| Some(result.as_ref().err()?.to_string())).collect();
        let is_right = match program.expected() {
            Ok(expected) => results.iter().zip(&expected).all(|(got, expected)| got.as_ref() == Ok(expected)),
            // Only closing reports a leak, and programs drop their communicators.
            Err(Verdict::Leak) => errors.is_empty(),
            // Of a mismatch and a deadlock in one program, either may be found first.
            Err(_) => {
                !errors.is_empty()
                    && errors
                        .iter()
                        .all(|error| error.starts_with("mismatch") || error.starts_with("deadlock"))
            }
        };
        if !is_right {
            return Err(format!(
                "the program of seed {seed} should be {}, but gave {errors:#?}",
                program.expected().err().unwrap_or(Verdict::Ok)
            )
            .into());
        }
        faulty += usize::from(!errors.is_empty());
    }
    if comm.rank() == 0 {
        println!(
            "{count} programs on {size} ranks: {faulty} faulty ones got a report, and the others the right data"
        );
    }
    Ok(comm.close().map(|()| ExitCode::SUCCESS)?)
}

/// This process's resident KiB, threads and descriptors.
fn footprint() -> Result<[usize; 3], Failure> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
            .ok_or("/proc has no status")
    };
    Ok([field("VmRSS:")?, field("Threads:")?, std::fs::read_dir("/proc/self/fd")?.count()])
}

fn endure(comm: &Comm, calls: usize, comms: usize) -> Result<ExitCode, Failure> {
    const ROOM: [usize; 3] = [2048, 2, 4];
    let (mut data, next) = (comm.alloc::<u64>(16)?, (comm.rank() + 1) % comm.size());
    let mut tenth = || {
        for call in 0..calls / 10 {
            match call % 4 {
                0 => comm.send_recv(
                    &[call],
                    next,
                    &mut [0usize],
                    (comm.rank() + comm.size() - 1) % comm.size(),
                )?,
                _ => comm.all_reduce_in_place(&mut data, ReduceOp::Max)?,
            }
        }
        for number in 0..comms / 10 {
            let child = comm.split(Some(comm.rank() * number % 2), 0)?.ok_or("split gave no communicator")?;
            child.barrier().and_then(|()| child.close())?;
        }
        comm.barrier()?;
        footprint()
    };
    let (first, last) = (tenth()?, (1..10).try_fold([0; 3], |_, _| tenth())?);
    println!(
        "rank {}: KiB, threads and descriptors are {first:?} after a tenth, and {last:?} at the end",
        comm.rank()
    );
    comm.close()?;
    let is_flat = (0..3).all(|kind| last[kind] <= first[kind] + ROOM[kind]);
    if is_flat { Ok(ExitCode::SUCCESS) } else { Err("the process has grown".into()) }
}
