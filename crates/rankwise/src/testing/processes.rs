//! Running the calling test again, as the processes of a job.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::Mutex;

use rankwise_core::wait::panic_text;
use rankwise_core::{Comm, Error, Failure, Site};
use rankwise_rendezvous::{Launch, Stream};

/// Tells a process which of its test's calls of `ranks` it is a rank of.
const CALL: &str = "RANKWISE_TEST_CALL";
/// On a rank's standard error, the lines after one of these are its result.
const PASSED: &str = "\u{1e}passed\n";
const FAILED: &str = "\u{1e}failed\n";
const FAILED_AFTER_ANOTHER: &str = "\u{1e}failed after another\n";

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn run(size: usize, test: &dyn Fn(Comm) -> Result<(), Failure>) -> Result<(), String> {
    assert!(size > 0, "a job needs at least one rank");
    let call = CALLS.replace(CALLS.get() + 1).to_string();
    match std::env::var(CALL) {
        Ok(wanted) if wanted == call => be_a_rank(test),
        Ok(_) => Ok(()),
        Err(_) => launch(size, &call),
    }
}

fn be_a_rank(test: &dyn Fn(Comm) -> Result<(), Failure>) -> ! {
    let (mark, text) = crate::init()
        .map_or_else(|error| (FAILED, format!("could not start: {error}")), |comm| try_rank(&comm, test));
    eprint!("\n{mark}{text}");
    std::process::exit(i32::from(mark != PASSED))
}

fn try_rank(comm: &Comm, test: &dyn Fn(Comm) -> Result<(), Failure>) -> (&'static str, String) {
    let text = match catch_unwind(AssertUnwindSafe(|| test(comm.clone()))) {
        // As in the simulator, the failure of a rank that the test has dealt with does not fail it.
        Ok(Ok(())) => match comm.close() {
            Ok(()) | Err(Error::Failed { .. } | Error::Timeout(_)) => return (PASSED, String::new()),
            Err(error) => format!("ended with {error}"),
        },
        Ok(Err(failure)) => {
            format!("returned an error at {}: {}", Site::Code(failure.location()), failure.message())
        }
        Err(panic) => format!("panicked: {}", panic_text(&*panic)),
    };
    let is_echo = matches!(comm.check(), Err(Error::Failed { rank, .. }) if rank != comm.rank());
    comm.abort(format_args!("it {text}"));
    // The error is the one just made.
    let _ = comm.close();
    (if is_echo { FAILED_AFTER_ANOTHER } else { FAILED }, text)
}

fn launch(size: usize, call: &str) -> Result<(), String> {
    let mut command = Command::new(
        std::env::current_exe().map_err(|error| format!("cannot find the test's program: {error}"))?,
    );
    // The test harness names each test's thread after it. A doctest, or a program, runs on the main one.
    let name =
        std::thread::current().name().map(String::from).ok_or("call `ranks` on the test's own thread")?;
    match name.as_str() {
        "main" => command.args(std::env::args_os().skip(1)),
        _ => command.args([&name, "--exact", "--include-ignored", "--nocapture", "--quiet"]),
    };
    if let Some(folder) = rankwise_core::variable("RANKWISE_TRACE") {
        command.env(
            "RANKWISE_TRACE",
            std::path::Path::new(&folder).join(format!("{}-{call}", name.replace("::", "."))),
        );
    }
    let results = Mutex::new(BTreeMap::<usize, (&str, String)>::new());
    let ending = Launch::new(size).run(command.env(CALL, call), |rank, stream, line| {
        let (line, mut results) = (String::from_utf8_lossy(line), results.lock().expect("no holder panics"));
        match (
            stream,
            results.get_mut(&rank),
            [PASSED, FAILED, FAILED_AFTER_ANOTHER].into_iter().find(|mark| *mark == line),
        ) {
            (Stream::Err, Some((_, text)), _) => text.push_str(&line),
            (Stream::Err, None, Some(mark)) => drop(results.insert(rank, (mark, String::new()))),
            _ if ["", "running 1 test"].contains(&line.trim()) => {}
            _ => println!("[{rank}] {}", line.trim_end()),
        }
        Ok(())
    });
    let ending = ending.map_err(|error| format!("cannot start the ranks: {error}"))?;
    let results = results.into_inner().expect("no holder panics");
    let describe = |rank: usize| match (
        results.get(&rank),
        ending.failures.iter().find(|(failed, _)| *failed == rank),
    ) {
        (Some((PASSED, _)), None) => None,
        (Some((mark, text)), _) if *mark != PASSED => {
            Some((1 + u8::from(*mark == FAILED_AFTER_ANOTHER), text.clone()))
        }
        (_, Some((_, status))) => Some((0, format!("ended with {status}"))),
        _ if ending.ended.contains(&rank) => Some((3, "was still running, and was ended".into())),
        _ => Some((0, "never came to this call of `ranks`, which must be on the test's own thread".into())),
    };
    let in_order = ending
        .failures
        .iter()
        .map(|(rank, _)| *rank)
        .chain((0..size).filter(|rank| ending.failures.iter().all(|(failed, _)| failed != rank)));
    let mut failures: Vec<_> = in_order.filter_map(|rank| Some((rank, describe(rank)?))).collect();
    failures.sort_by_key(|(_, (lateness, _))| *lateness);
    let Some(((rank, (_, text)), others)) = failures.split_first() else { return Ok(()) };
    let others = others
        .iter()
        .map(|(rank, (_, text))| format!("\nthen rank {rank} {}", text.lines().next().unwrap_or_default()));
    Err(format!("failed: rank {rank} {text}{}", others.take(8).collect::<String>()))
}
