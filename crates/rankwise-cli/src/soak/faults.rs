//! Jobs whose ranks are killed or frozen.

use std::collections::BTreeMap;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use rankwise::Failure;
use rankwise_rendezvous::Launch;
use signal_hook::consts::{SIGKILL, SIGSTOP};

use super::survivor::DONE;

/// After this long a job counts as hung.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The jobs
    #[arg(long, default_value_t = 500)]
    runs: u64,
    /// The seed of the first; the others count on from it
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many run at once
    #[arg(long, default_value_t = 4)]
    jobs: usize,
}

/// Runs the job of `seed`. If it got past its start and all its victims were killed, this gives the longest
/// that a survivor's call took to fail, in milliseconds.
fn run(seed: u64) -> Result<Option<u64>, Failure> {
    let mut random = fastrand::Rng::with_seed(seed);
    let size = random.usize(3..=5);
    let count = if random.u8(..3) == 0 { 2 } else { 1 };
    let victims = random.choose_multiple(0..size, count);
    // From the first instruction to well into the job. A second victim goes about when the others shrink.
    let first = 2f64.powf(8.0 + 10.0 * random.f64()) as u64;
    let signals = [0; 2].map(|_| if random.u8(..4) == 0 { SIGSTOP } else { SIGKILL });
    let list = |items: Vec<String>| items[..victims.len()].join(",");
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["soak", "survive", "--victims", &list(victims.iter().map(usize::to_string).collect())]);
    command.args([
        "--after",
        &list(vec![first.to_string(), (first + random.u64(200_000..500_000)).to_string()]),
    ]);
    command.args(["--signals", &list(signals.map(|signal| signal.to_string()).into())]);
    command.env("RANKWISE_HEARTBEAT", "2").env("RANKWISE_TIMEOUT", "5");

    let (launch, log) =
        (Launch { keep_going: true, ..Launch::new(size) }, Mutex::new((String::new(), BTreeMap::new())));
    let (survivors, (all_done, wait)) = (size - victims.len(), mpsc::channel());
    std::thread::scope(|scope| {
        // A frozen victim never ends by itself.
        let signal = launch.signals.clone();
        scope.spawn(move || (wait.recv_timeout(PATIENCE), signal.store(SIGKILL as usize, SeqCst)));
        let ending = launch.run(&mut command, |rank, _, line| {
            let (line, (text, done)) =
                (String::from_utf8_lossy(line), &mut *log.lock().expect("no holder panics"));
            *text += &format!("[{rank}] {line}");
            if !victims.contains(&rank) && (line.starts_with(DONE) || line.starts_with("rankwise:")) {
                done.insert(
                    rank,
                    line.strip_prefix(DONE)
                        .and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok()),
                );
                (done.len() == survivors).then(|| all_done.send(()));
            }
            Ok(())
        });
        ending.inspect(|_| _ = all_done.send(()))
    })?;
    let (text, done) = log.into_inner()?;
    let delays = done.into_values().collect::<Option<Vec<_>>>().filter(|delays| delays.len() == survivors);
    let longest = delays
        .ok_or_else(|| format!("the job of seed {seed} has hung or failed: {command:?}\n{text}"))?
        .into_iter()
        .max();
    Ok(longest.filter(|&longest| longest > 0 && !signals[..victims.len()].contains(&SIGSTOP)))
}

pub(super) fn main(args: &Args) -> Result<ExitCode, Failure> {
    let (next, bar) = (AtomicU64::new(0), indicatif::ProgressBar::new(args.runs));
    let worker = || {
        let runs = std::iter::repeat_with(|| next.fetch_add(1, SeqCst)).take_while(|&run| run < args.runs);
        runs.map(|number| {
            run(args.seed.wrapping_add(number)).inspect_err(|failure| bar.suspend(|| println!("{failure:?}")))
        })
        .inspect(|_| bar.inc(1))
        .collect::<Vec<_>>()
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..args.jobs.max(1)).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a run does not panic")).collect()
    });
    bar.finish_and_clear();
    let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
    let mut delays: Vec<_> = outcomes.iter().flatten().flatten().collect();
    delays.sort();
    if let Some(longest) = delays.last() {
        println!(
            "a kill was noticed in {} ms at the median and {longest} ms at most, in {} jobs",
            delays[delays.len() / 2],
            delays.len()
        );
    }
    println!("{} passed, {failed} failed", outcomes.len() - failed);
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
