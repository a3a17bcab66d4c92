//! One rank of a job whose ranks fail.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use rankwise::{Comm, Error, Failure, ReduceOp};

/// What a rank prints once it has done all that it should.
pub(super) const DONE: &str = "survived";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The world ranks that this one is to lose
    #[arg(long, value_delimiter = ',')]
    victims: Vec<usize>,
    /// For each victim, the microseconds after which it sends itself a signal; without them, something else must take it away
    #[arg(long, value_delimiter = ',')]
    after: Vec<u64>,
    /// For each victim, that signal's number
    #[arg(long, value_delimiter = ',')]
    signals: Vec<i32>,
}

/// A few calls of varied kinds and sizes, whose results depend on who the members are.
fn step(comm: &Comm, number: usize) -> rankwise::Result<bool> {
    let (len, size) = ([1, 300, 70_000][number % 3], comm.size());
    let value = |rank: usize| (comm.members()[rank] * 1000 + number) as u64;
    let (mut sums, mut passed) = (comm.alloc::<u64>(len)?, vec![0; len]);
    sums.fill(value(comm.rank()));
    comm.send_recv(&sums, (comm.rank() + 1) % size, &mut passed, (comm.rank() + size - 1) % size)?;
    comm.all_reduce_in_place(&mut sums, ReduceOp::Sum)?;
    let (sum, left) = ((0..size).map(value).sum::<u64>(), value((comm.rank() + size - 1) % size));
    Ok(sums.iter().all(|&got| got == sum) && passed.iter().all(|&got| got == left))
}

/// Whether `error` is a time-out with one of `victims` among the ranks that did not come.
fn lists_one_of(error: &Error, victims: &[usize]) -> bool {
    let Error::Timeout(text) = error else { return false };
    let Some((missing, _)) = text.split_once(" did not come") else { return false };
    missing.split([' ', ',']).any(|run| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        first
            .parse()
            .ok()
            .zip(last.parse().ok())
            .is_some_and(|(first, last)| victims.iter().any(|victim| (first..=last).contains(victim)))
    })
}

pub(super) fn main(args: &Args) -> Result<ExitCode, Failure> {
    let rank = rankwise_rendezvous::Place::detect()?.rank;
    if let Some((&after, &signal)) = args
        .victims
        .iter()
        .position(|&victim| victim == rank)
        .and_then(|at| args.after.get(at).zip(args.signals.get(at)))
    {
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_micros(after));
            signal_hook::low_level::raise(signal)
        });
    }
    let names_a_victim =
        |error: &Error| matches!(error, Error::Failed { rank, .. } if args.victims.contains(rank));
    let mut comm = match rankwise::init() {
        Ok(comm) => comm,
        // A job that loses a rank before it has started ends there, with that rank's number.
        Err(error) if names_a_victim(&error) || lists_one_of(&error, &args.victims) => {
            println!("{DONE} 0 in start-up: {error}");
            return Ok(ExitCode::SUCCESS);
        }
        Err(error) => return Err(error.into()),
    };
    println!("started");
    let (mut number, mut longest) = (0, Duration::ZERO);
    while number < 6 || comm.members().iter().any(|member| args.victims.contains(member)) {
        let start = Instant::now();
        match step(&comm, number) {
            Ok(true) => number += 1,
            Ok(false) => return Err(format!("step {number} gave a wrong result").into()),
            Err(error) if names_a_victim(&error) => {
                longest = longest.max(start.elapsed());
                (comm, number) = (comm.shrink()?, 0);
            }
            Err(error) => return Err(error.into()),
        }
        std::thread::sleep(Duration::from_micros(if number > 30 { 5000 } else { 0 }));
    }
    println!("{DONE} {} with {:?}", longest.as_millis(), comm.members());
    Ok(comm.close().map(|()| ExitCode::SUCCESS)?)
}
