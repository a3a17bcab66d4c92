//! What a launcher tells a rank.

mod slurm;

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rankwise_check::trace::MOST_RANKS;
use rankwise_core::{Error, Result, printable};

use crate::Store;
use crate::torch_store::TorchStore;

/// torchrun's default.
pub(crate) const DEFAULT_PORT: u16 = 29500;

/// What has started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// Nothing: the process is a job of its own.
    None,
    /// `rankwise run`.
    Rankwise,
    /// torchrun.
    Torchrun,
    /// Whoever has set torchrun's variables.
    ByHand,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MPICH's `mpirun`, or another that speaks PMI.
    Mpich,
    /// Slurm's `srun`.
    Slurm,
    /// A framework with its own [`Store`].
    Framework,
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Launcher::None => "none",
            Launcher::Rankwise => "rankwise run",
            Launcher::Torchrun => "torchrun",
            Launcher::ByHand => "torchrun's variables",
            Launcher::OpenMpi => "Open MPI",
            Launcher::Mpich => "MPICH",
            Launcher::Slurm => "Slurm",
            Launcher::Framework => "a framework's store",
        })
    }
}

/// A rank's place in its job, and how it finds rank 0.
#[derive(Clone)]
#[non_exhaustive]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct Place {
    /// What has started it.
    pub launcher: Launcher,
    /// Its world rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Its number among the ranks of its host, if the launcher says.
    pub local_rank: Option<usize>,
    /// What tells this job from others.
    pub(crate) job: String,
    /// Rank 0's host, as far as it is known.
    pub(crate) host: Option<String>,
    pub(crate) port: u16,
    /// Whether ranks may be on other hosts.
    pub(crate) spans_hosts: bool,
    /// Where rank 0 publishes its address, if it cannot have `port`.
    pub(crate) store: Option<Arc<dyn Store>>,
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|text| text.trim().to_string()).filter(|text| !text.is_empty())
    }

    fn number(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let number = text.parse().ok().filter(|number| range.contains(number));
        let (text, least, most) = (printable(&text), range.start(), range.end());
        number.map(Some).ok_or_else(|| {
            Error::Setup(format!("{name} is \"{text}\", but must be a whole number from {least} to {most}"))
        })
    }

    fn required(&self, name: &str, range: RangeInclusive<usize>, launcher: Launcher) -> Result<usize> {
        self.number(name, range)?.ok_or_else(|| {
            Error::Setup(format!(
                "{name} is not set, though other variables of the launcher are ({launcher})"
            ))
        })
    }
}

impl Place {
    /// The place that this process's environment gives it.
    ///
    /// # Errors
    /// If a variable is missing or malformed; the error names it.
    pub fn detect() -> Result<Place> {
        Place::from_variables(&|name| std::env::var_os(name).map(|text| text.to_string_lossy().into_owned()))
    }

    /// Rank `rank` of `size`, which meet through `store`.
    pub fn with_store(rank: usize, size: usize, store: Arc<dyn Store>) -> Result<Place> {
        if rank >= size || size > MOST_RANKS {
            return Err(Error::Setup(format!(
                "there is no rank {rank} of {size}: a rank must be below the size, and the size at most {MOST_RANKS}"
            )));
        }
        let host = rankwise_core::variable("MASTER_ADDR").and_then(|host| host.into_string().ok());
        Ok(Place { launcher: Launcher::Framework, rank, size, host, store: Some(store), ..Place::alone() })
    }

    fn alone() -> Place {
        let (job, launcher) = (String::new(), Launcher::None);
        Place {
            launcher,
            rank: 0,
            size: 1,
            local_rank: None,
            job,
            host: None,
            port: DEFAULT_PORT,
            spans_hosts: false,
            store: None,
        }
    }

    /// As [`detect`](Self::detect), with variables that `lookup` gives.
    pub fn from_variables(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Place> {
        let vars = Variables(lookup);
        let has = |name| vars.text(name).is_some();
        let torch = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
        let open_mpi = [
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
        ];
        // Launchers nest, and this is their usual order from the inside out. srun sets PMI's variables too, but not
        // MPICH's local ones; and a batch script has Slurm's without being a step.
        let in_step = has("SLURM_STEP_NUM_TASKS") && has("SLURM_PROCID");
        let (launcher, [rank, size, local_rank, local_size]) = match () {
            () if has("RANK") && has(crate::LAUNCHER) => (Launcher::Rankwise, torch),
            () if has("RANK") && has("TORCHELASTIC_RUN_ID") => (Launcher::Torchrun, torch),
            () if has("RANK") => (Launcher::ByHand, torch),
            () if has(open_mpi[0]) => (Launcher::OpenMpi, open_mpi),
            () if has("PMI_RANK") && (has("MPI_LOCALRANKID") || !in_step) => {
                (Launcher::Mpich, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"])
            }
            () if has("PMI_PORT") && has("PMI_ID") && !has("PMI_RANK") => {
                return Err(Error::Setup(
                    "mpirun's -pmi-port does not tell a rank the job's size: run without it".into(),
                ));
            }
            () if in_step => (Launcher::Slurm, ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""]),
            () if has("WORLD_SIZE") => (Launcher::ByHand, torch),
            () => return Ok(Place::alone()),
        };
        let size = vars.required(size, 1..=MOST_RANKS, launcher)?;
        let mut place = Place {
            launcher,
            rank: vars.required(rank, 0..=size - 1, launcher)?,
            size,
            local_rank: vars.number(local_rank, 0..=size - 1)?,
            host: vars.text("MASTER_ADDR"),
            ..Place::alone()
        };
        let mut local_size = if size == 1 { Some(1) } else { vars.number(local_size, 1..=size)? };
        let port = vars.number("MASTER_PORT", 1..=65535)?;
        place.port = port.map_or(DEFAULT_PORT, |port| port as u16);
        let joined =
            |names: &[&str]| names.iter().filter_map(|name| vars.text(name)).collect::<Vec<_>>().join(" ");
        place.job = match launcher {
            Launcher::Torchrun => joined(&["MASTER_PORT", "TORCHELASTIC_RUN_ID"]),
            Launcher::OpenMpi => joined(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]),
            // MPICH names no job, but on one host all ranks have the same proxy.
            Launcher::Mpich if local_size == Some(size) => pmi_proxy(vars.text("PMI_FD")),
            Launcher::Slurm => joined(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]),
            _ => place.port.to_string(),
        } + " "
            + &joined(&["RANKWISE_JOB"]);
        if launcher == Launcher::Slurm {
            let node = vars.number("SLURM_NODEID", 0..=MOST_RANKS)?.unwrap_or(0);
            local_size = vars
                .text("SLURM_STEP_TASKS_PER_NODE")
                .and_then(|list| slurm::tasks_on(&list, node))
                .or(local_size);
            place.host = place.host.or_else(|| slurm::first_host(&vars.text("SLURM_STEP_NODELIST")?));
            // Steps that share their first host need different ports, below those that the kernel hands out.
            let spread = place.job.bytes().fold(0u32, |sum, byte| (sum * 131 + u32::from(byte)) % 9973);
            place.port = port.map_or(20_000 + spread as u16, |_| place.port);
        }
        let is_loopback =
            |host: &String| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        place.spans_hosts = local_size != Some(size) && !place.host.as_ref().is_some_and(is_loopback);
        if place.spans_hosts && place.host.is_none() {
            return Err(Error::Setup(format!(
                "MASTER_ADDR is not set, and the ranks may be on several hosts ({launcher}): set it to the host of rank 0"
            )));
        }
        if let (true, Some(host)) =
            (vars.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True"), &place.host)
            && launcher == Launcher::Torchrun
            && place.spans_hosts
        {
            place.store = Some(Arc::new(TorchStore::new(host.clone(), place.port)));
        }
        Ok(place)
    }
}

/// The process at the other end of the descriptor `fd`, or else this one's parent.
fn pmi_proxy(fd: Option<String>) -> String {
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
        let socket = fd.and_then(|fd| {
            pidfd_getfd(
                pidfd_open(getpid(), PidfdFlags::empty()).ok()?,
                fd.parse().ok()?,
                PidfdGetfdFlags::empty(),
            )
            .ok()
        });
        let peer = socket.and_then(|socket| rustix::net::sockopt::socket_peercred(socket).ok());
        peer.map_or(std::os::unix::process::parent_id() as i32, |peer| peer.pid.as_raw_nonzero().get())
            .to_string()
    }
    #[cfg(not(target_os = "linux"))]
    fd.unwrap_or_default()
}
