//! Starting the ranks of one host, passing their output on, and ending them.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::blame::Blames;
use crate::place::DEFAULT_PORT;

/// How long the others may report after a rank has failed.
const REPORT_TIME: Duration = Duration::from_secs(3);
/// How long ranks may take to end after a signal, before they are killed.
const ENDING_TIME: Duration = Duration::from_secs(2);
/// A longer line is passed on in pieces.
const LONGEST_LINE: u64 = 64 << 20;

/// Leads the ranks' process group, and kills it when its input ends: so even a launcher that is itself
/// killed leaves nothing behind, not even its ranks' children.
const GUARDIAN: &str = "trap '' INT TERM HUP QUIT; echo; read -r _; kill -s KILL 0";

/// One of a rank's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Standard output.
    Out,
    /// Standard error.
    Err,
}

/// Holds the number of a signal to pass on to the ranks, or 0. A signal handler may set it.
pub type Signals = Arc<AtomicUsize>;

/// How to start this host's ranks.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The ranks on each host.
    pub ranks: usize,
    /// The number of hosts.
    pub nodes: usize,
    /// This host's number.
    pub node_rank: usize,
    /// The first host's address, which several hosts need.
    pub master_addr: Option<String>,
    /// The port there.
    pub master_port: Option<u16>,
    /// Whether each rank gets its own share of the cores, if there are enough.
    pub bind: bool,
    /// Whether the others go on when a rank fails.
    pub keep_going: bool,
    /// Whether several ranks may use one GPU, which NCCL allows only if it takes them for different hosts.
    pub share_gpu: bool,
    /// Where a signal for the ranks appears.
    pub signals: Signals,
}

/// How a launch has ended.
#[derive(Debug, Default)]
pub struct Ending {
    /// The ranks that failed by themselves, in the order in which they did.
    pub failures: Vec<(usize, ExitStatus)>,
    /// The ranks that had to be ended.
    pub ended: Vec<usize>,
    /// The signal that the launcher got.
    pub signal: Option<i32>,
}

impl Launch {
    /// `ranks` ranks on this host alone, on any cores. They share GPUs if `RANKWISE_SHARE_GPU` is 1.
    pub fn new(ranks: usize) -> Launch {
        let share_gpu = std::env::var_os("RANKWISE_SHARE_GPU").is_some_and(|value| value == "1");
        Launch {
            ranks,
            nodes: 1,
            node_rank: 0,
            master_addr: None,
            master_port: None,
            bind: false,
            keep_going: false,
            share_gpu,
            signals: Signals::default(),
        }
    }

    fn shared_variables(&self) -> io::Result<Vec<(&'static str, String)>> {
        // The port is for what else the program runs, such as PyTorch: on one host, rankwise needs none.
        let free_port =
            || Ok::<_, io::Error>(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port());
        let port = self.master_port.or_else(|| (self.nodes == 1).then(|| free_port().ok()).flatten());
        let mut variables = vec![
            ("MASTER_ADDR", self.master_addr.clone().unwrap_or("127.0.0.1".into())),
            ("MASTER_PORT", port.unwrap_or(DEFAULT_PORT).to_string()),
            ("WORLD_SIZE", (self.ranks * self.nodes).to_string()),
            ("LOCAL_WORLD_SIZE", self.ranks.to_string()),
            ("GROUP_RANK", self.node_rank.to_string()),
            ("GROUP_WORLD_SIZE", self.nodes.to_string()),
        ];
        if self.nodes == 1 {
            variables.push(("RANKWISE_JOB", format!("{:x}", crate::random().map_err(io::Error::other)?)));
        }
        if self.share_gpu {
            let settings = [("RANKWISE_SHARE_GPU", "1"), ("NCCL_IB_DISABLE", "1"), ("NCCL_RAS_ENABLE", "0")];
            let loopback = (self.nodes == 1).then_some(("NCCL_SOCKET_IFNAME", "lo"));
            variables.extend(settings.into_iter().chain(loopback).map(|(name, value)| (name, value.into())));
        }
        Ok(variables)
    }

    /// Starts `command` as local rank `local`. The child inherits this thread's cores.
    fn spawn(&self, command: &mut Command, local: usize) -> io::Result<Child> {
        let allowed = sched_getaffinity(None)?;
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        if self.bind && self.ranks <= cores.len() {
            let mut share = CpuSet::new();
            cores[local * cores.len() / self.ranks..(local + 1) * cores.len() / self.ranks]
                .iter()
                .for_each(|&core| share.set(core));
            sched_setaffinity(None, &share)?;
        }
        // A background process group that reads the terminal would be stopped.
        let input = if local == 0 && !io::stdin().is_terminal() { Stdio::inherit() } else { Stdio::null() };
        let child = command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        sched_setaffinity(None, &allowed)?;
        child
    }

    /// Runs `command` once for each rank, with torchrun's variables, until all have ended. `output` gets
    /// each line with its rank; once it fails, that rank's pipe is closed.
    pub fn run(
        &self,
        command: &mut Command,
        output: impl Fn(usize, Stream, &[u8]) -> io::Result<()> + Sync,
    ) -> io::Result<Ending> {
        let blames = Blames::new()?;
        command.env(crate::LAUNCHER, &blames.name);
        let mut guardian = Command::new("/bin/sh")
            .args(["-c", GUARDIAN])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        // It prints a line once it ignores the signals that are meant for the ranks.
        guardian.stdout.take().map_or(Ok(()), |mut ready| ready.read_exact(&mut [0]))?;
        command.envs(self.shared_variables()?).process_group(guardian.id() as i32);
        let (over, mut children) = (AtomicBool::new(false), Vec::new());
        std::thread::scope(|scope| {
            let started = (0..self.ranks).try_for_each(|local| {
                let (rank, output, over) = (self.node_rank * self.ranks + local, &output, &over);
                command.envs(self.share_gpu.then(|| ("NCCL_HOSTID", format!("rankwise-{rank}"))));
                let mut child = self.spawn(
                    command.env("RANK", rank.to_string()).env("LOCAL_RANK", local.to_string()),
                    local,
                )?;
                let (out, err) = (child.stdout.take(), child.stderr.take());
                children.push((rank, child));
                std::thread::Builder::new().spawn_scoped(scope, move || {
                    pass_on(out?, over, |line| output(rank, Stream::Out, line))
                })?;
                std::thread::Builder::new().spawn_scoped(scope, move || {
                    pass_on(err?, over, |line| output(rank, Stream::Err, line))
                })?;
                Ok(())
            });
            let ending = started.and_then(|()| self.supervise(&mut children, Pid::from_child(&guardian)));
            // Waiting closes its input.
            let reaped = guardian.wait();
            children.iter_mut().for_each(|(_, child)| drop(child.kill().and_then(|()| child.wait())));
            over.store(true, SeqCst);
            let (mut ending, culprit) = (reaped.and(ending)?, blames.first());
            ending.failures.sort_by_key(|&(rank, _)| Some(rank) != culprit);
            Ok(ending)
        })
    }

    fn supervise(&self, children: &mut Vec<(usize, Child)>, group: Pid) -> io::Result<Ending> {
        let (mut ending, mut first_failure, mut signalled) = (Ending::default(), None, None::<Instant>);
        let started = Instant::now();
        while !children.is_empty() && signalled.is_none_or(|at| at.elapsed() < ENDING_TIME) {
            std::thread::sleep(
                (started.elapsed() / 50).clamp(Duration::from_micros(200), Duration::from_millis(10)),
            );
            children.retain_mut(|(rank, child)| {
                let Ok(Some(status)) = child.try_wait() else { return true };
                if !status.success() && signalled.is_none() {
                    ending.failures.push((*rank, status));
                    first_failure.get_or_insert_with(Instant::now);
                }
                false
            });
            // Frozen ranks that have outlived all others would be waited for for ever.
            if children.len() < self.ranks && children.iter().all(|(_, child)| is_stopped(child)) {
                children.iter_mut().try_for_each(|(_, child)| child.kill())?;
            }
            let signal = Signal::from_named_raw(self.signals.load(SeqCst) as i32);
            let overdue = !self.keep_going && first_failure.is_some_and(|at| at.elapsed() >= REPORT_TIME);
            if signalled.is_none() && (signal.is_some() || overdue) {
                (ending.signal, signalled) = (signal.map(Signal::as_raw), Some(Instant::now()));
                ending.ended = children.iter().map(|(rank, _)| *rank).collect();
                kill_process_group(group, signal.unwrap_or(Signal::TERM))?;
            }
        }
        Ok(ending)
    }
}

fn is_stopped(child: &Child) -> bool {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(child)), options).is_ok_and(|status| status.is_some())
}

/// A pipe that ends when the job is over, even if a daemon that a rank has started still holds it.
struct Pipe<'a, R>(R, &'a AtomicBool);

impl<R: Read + AsFd> Read for Pipe<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let over = self.1.load(SeqCst);
            let patience = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
            match rustix::event::poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&patience))? {
                0 if over => return Ok(0),
                0 => {}
                _ => return self.0.read(buffer),
            }
        }
    }
}

fn pass_on(
    pipe: impl Read + AsFd,
    over: &AtomicBool,
    output: impl Fn(&[u8]) -> io::Result<()>,
) -> Option<()> {
    let (mut reader, mut line) = (BufReader::with_capacity(1 << 16, Pipe(pipe, over)), Vec::new());
    while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut line).ok()? > 0 {
        output(&line).ok()?;
        line.clear();
    }
    Some(())
}
