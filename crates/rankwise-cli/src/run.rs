//! `rankwise run`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::sync::Mutex;

use rankwise::Failure;
use rankwise_check::name_ranks;
use rankwise_rendezvous::{Launch, Stream};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The number of ranks on this host
    #[arg(short = 'n', long, visible_alias = "nproc-per-node", alias = "nproc_per_node", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    ranks: u16,
    /// The number of hosts; run this command on each
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    nnodes: u16,
    /// This host's number, from 0
    #[arg(long, alias = "node_rank", default_value_t = 0, value_name = "N")]
    node_rank: u16,
    /// The name or address of host 0
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    master_addr: Option<String>,
    /// The port there [default: 29500]
    #[arg(long, alias = "master_port", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    master_port: Option<u16>,
    /// Start each line of output with its rank
    #[arg(long)]
    prefix: bool,
    /// Do not give each rank its own share of the cores
    #[arg(long)]
    no_bind: bool,
    /// Let the others run on when a rank fails, for a program that shrinks
    #[arg(long)]
    keep_going: bool,
    /// Let several ranks use one GPU under NCCL: right, but slow
    #[arg(long)]
    share_gpu: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub(crate) fn main(args: Args) -> Result<ExitCode, Failure> {
    if args.node_rank >= args.nnodes {
        return Err(format!(
            "--node-rank is {}, but must be below --nnodes, which is {}",
            args.node_rank, args.nnodes
        )
        .into());
    }
    if args.nnodes > 1 && args.master_addr.is_none() {
        return Err("a job on several hosts needs --master-addr, the address of host 0".into());
    }
    let plain = Launch::new(args.ranks.into());
    let launch = Launch {
        nodes: args.nnodes.into(),
        node_rank: args.node_rank.into(),
        master_addr: args.master_addr,
        master_port: args.master_port,
        bind: !args.no_bind,
        keep_going: args.keep_going,
        share_gpu: args.share_gpu || plain.share_gpu,
        ..plain
    };
    launch_and_report(&launch, Command::new(&args.command[0]).args(&args.command[1..]), args.prefix)
}

/// Runs this process's own command line as `ranks` ranks.
pub(crate) fn itself(ranks: usize) -> Result<ExitCode, Failure> {
    let launch = Launch { bind: true, ..Launch::new(ranks) };
    launch_and_report(
        &launch,
        Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)),
        false,
    )
}

fn launch_and_report(launch: &Launch, command: &mut Command, prefix: bool) -> Result<ExitCode, Failure> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register_usize(signal, launch.signals.clone(), signal as usize)?;
    }
    // For each stream, the rank whose last output did not end its line.
    let unfinished = Mutex::new([None; 2]);
    let write = |rank: usize, stream: Stream, line: &[u8]| {
        let mut unfinished = unfinished.lock().expect("no holder panics");
        let before =
            std::mem::replace(&mut unfinished[stream as usize], (!line.ends_with(b"\n")).then_some(rank));
        let newline = if before.is_some_and(|other| other != rank) { "\n" } else { "" };
        let prefix = if prefix && before != Some(rank) { format!("[{rank}] ") } else { String::new() };
        let text = [newline.as_bytes(), prefix.as_bytes(), line].concat();
        match stream {
            Stream::Out => io::stdout().write_all(&text).and_then(|()| io::stdout().flush()),
            Stream::Err => io::stderr().write_all(&text),
        }
    };
    let ending = launch
        .run(command, write)
        .map_err(|error| format!("cannot run {:?}: {error}", command.get_program()))?;
    if let Some(signal) = ending.signal {
        return Ok(ExitCode::from(128 + signal as u8));
    }
    let Some(&(rank, status)) = ending.failures.first() else { return Ok(ExitCode::SUCCESS) };
    let mut text = format!("rankwise: rank {rank} failed first, with {status}");
    if ending.failures.len() > 1 {
        text += &format!("; then {} failed", name_ranks(ending.failures[1..].iter().map(|(rank, _)| *rank)));
    }
    if !ending.ended.is_empty() {
        text += &format!("; {} had to be ended", name_ranks(ending.ended));
    }
    let is_mid_line =
        unfinished.into_inner().is_ok_and(|unfinished| unfinished[Stream::Err as usize].is_some());
    eprintln!("{}{text}", if is_mid_line { "\n" } else { "" });
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}
