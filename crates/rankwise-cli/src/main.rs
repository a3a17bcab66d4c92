//! The `rankwise` command.

mod bench;
mod check;
mod conform;
mod doctor;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod soak;

use std::process::ExitCode;

use clap::Parser;
use rankwise::Failure;

/// Starts, checks and measures rankwise jobs.
#[derive(Parser)]
#[command(name = "rankwise", version)]
enum Command {
    /// Start the ranks of a job on this host
    #[cfg(target_os = "linux")]
    Run(run::Args),
    /// Judge traces: exit status 0 if they are sound, 1 for a fault, 2 if a file is no trace
    Check(check::Args),
    /// Measure a backend, with the flags and columns of nccl-tests
    Bench(bench::Args),
    /// Run the conformance suite on a backend, alone or under any launcher
    Conform(conform::Args),
    /// Show that a backend fails in words: under killed and frozen ranks, faulty programs and long runs
    #[cfg(target_os = "linux")]
    #[command(subcommand)]
    Soak(soak::Command),
    /// Show which backends, libraries, devices and launcher there are
    Doctor,
}

/// For a command that is a job: how many ranks it is to start, if no launcher has.
#[derive(clap::Args)]
struct Ranks {
    /// Start this many ranks on this host; without it, run as one rank of whatever launched this
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    ranks: Option<u16>,
}

impl Ranks {
    /// Runs `rank` in this process, or this whole command in several.
    fn run(
        &self,
        rank: impl FnOnce(rankwise::Comm) -> Result<ExitCode, Failure>,
    ) -> Result<ExitCode, Failure> {
        #[cfg(target_os = "linux")]
        if let Some(ranks) = self.ranks.filter(|_| std::env::var_os(rankwise_rendezvous::LAUNCHER).is_none())
        {
            return run::itself(ranks.into());
        }
        rank(rankwise::init()?)
    }
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        #[cfg(target_os = "linux")]
        Command::Run(args) => run::main(args),
        Command::Check(args) => check::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Conform(args) => conform::main(&args),
        #[cfg(target_os = "linux")]
        Command::Soak(command) => soak::main(&command),
        Command::Doctor => doctor::main(),
    };
    outcome.unwrap_or_else(|failure| {
        eprintln!("rankwise: {failure:?}");
        ExitCode::from(2)
    })
}
