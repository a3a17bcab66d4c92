//! Choosing a backend and joining the job.

use std::sync::Arc;
use std::time::Duration;

use rankwise_core::{Backend, Comm, Error, LONGEST_TIME, Result, default_timeout, variable};
use rankwise_rendezvous::{Place, Store};

/// Joins the job that a launcher has started this process in, and gives the communicator of all its ranks.
/// Without a launcher the process is rank 0 of 1.
///
/// The backend is `RANKWISE_BACKEND` if that is set. Otherwise it is a GPU backend if one is compiled in, or
/// else `shm` on one host and `gloo` across hosts. A GPU build never falls back to CPUs unasked.
///
/// # Errors
/// If a launcher's variable is malformed, if the backend cannot be used, if ranks are missing after
/// `RANKWISE_TIMEOUT` seconds, or if they disagree on the job.
pub fn init() -> Result<Comm> {
    Init::new().connect()
}

/// [`init`] with settings, which take the place of the environment's.
#[derive(Clone, Default)]
#[must_use = "nothing happens until `connect`"]
pub struct Init {
    backend: Option<Backend>,
    timeout: Option<Duration>,
    store: Option<(usize, usize, Arc<dyn Store>)>,
    #[cfg(any(feature = "nccl", feature = "rccl"))]
    device: Option<usize>,
    #[cfg(feature = "nccl")]
    cuda_stream: Option<Arc<crate::cudarc::driver::CudaStream>>,
    #[cfg(feature = "rccl")]
    hip_stream: Option<rankwise_rccl::Handle>,
}

impl Init {
    /// No settings.
    pub fn new() -> Init {
        Init::default()
    }

    /// Chooses the backend.
    pub fn backend(self, backend: Backend) -> Init {
        Init { backend: Some(backend), ..self }
    }

    /// Sets how long the start, and then each call, may wait.
    pub fn timeout(self, timeout: Duration) -> Init {
        Init { timeout: Some(timeout.min(LONGEST_TIME)), ..self }
    }

    /// Makes this rank `rank` of `size`, which find each other through `store` and need no launcher. They
    /// may be threads of one process.
    pub fn store(self, rank: usize, size: usize, store: Arc<dyn Store>) -> Init {
        Init { store: Some((rank, size, store)), ..self }
    }

    /// Chooses the GPU, in place of the one that this rank's number on its host gives.
    #[cfg(any(feature = "nccl", feature = "rccl"))]
    pub fn device(self, ordinal: usize) -> Init {
        Init { device: Some(ordinal), ..self }
    }

    /// Orders NCCL's calls on `stream`, and so uses its GPU.
    #[cfg(feature = "nccl")]
    pub fn cuda_stream(self, stream: Arc<crate::cudarc::driver::CudaStream>) -> Init {
        Init { cuda_stream: Some(stream), ..self }
    }

    /// Orders RCCL's calls on the `hipStream_t` `stream` of the GPU `ordinal`.
    ///
    /// # Safety
    /// The stream is that GPU's, and outlives all communicators and their device buffers.
    #[cfg(feature = "rccl")]
    #[allow(unsafe_code)]
    pub unsafe fn hip_stream(self, ordinal: usize, stream: *mut std::ffi::c_void) -> Init {
        Init { hip_stream: Some(rankwise_rccl::Handle(stream)), ..self.device(ordinal) }
    }

    /// Joins the job, as [`init`] does.
    pub fn connect(self) -> Result<Comm> {
        let place = self
            .store
            .clone()
            .map_or_else(Place::detect, |(rank, size, store)| Place::with_store(rank, size, store))?;
        let timeout = self.timeout.map_or_else(default_timeout, Ok)?;
        let backend = self.backend.map_or_else(chosen_backend, |backend| Ok(Some(backend)))?;
        self.join(&place, backend, timeout)
    }
}

/// Says what `backend` would use on this host, such as its library and devices. It starts no job.
///
/// # Errors
/// With the reason, if the backend cannot be used.
pub fn probe(backend: Backend) -> Result<String> {
    match backend {
        Backend::Shm if cfg!(target_os = "linux") => Ok("for the ranks of one host".into()),
        Backend::Gloo if cfg!(feature = "gloo") => Ok("over TCP".into()),
        #[cfg(feature = "nccl")]
        Backend::Nccl => rankwise_nccl::probe().map_err(Error::Setup),
        #[cfg(feature = "rccl")]
        Backend::Rccl => rankwise_rccl::probe().map_err(Error::Setup),
        _ => Err(not_built(backend)),
    }
}

pub(crate) fn chosen_backend() -> Result<Option<Backend>> {
    variable("RANKWISE_BACKEND").map(|name| name.to_string_lossy().parse()).transpose()
}

#[cfg(target_os = "linux")]
impl Init {
    fn join(&self, place: &Place, backend: Option<Backend>, timeout: Duration) -> Result<Comm> {
        let gpu = if backend.is_none() { gpu_backend() } else { Ok(None) };
        let backend = backend.or(gpu.clone().unwrap_or(GPU_BACKENDS.first().copied()));
        let name = backend.map_or("the default".into(), |backend| backend.to_string());
        // Ranks must also agree on whether Gloo has shared memory beside it.
        let uses_shm = uses_shm()?;
        let name = if uses_shm { name } else { name + " with RANKWISE_SHM=0" };
        let roster = rankwise_rendezvous::meet(place, &name, timeout)?;
        let spans_hosts = roster.hosts.iter().any(|&host| host != 0);
        let local_rank = place.local_rank.unwrap_or(
            roster.hosts[..place.rank].iter().filter(|&&host| host == roster.hosts[place.rank]).count(),
        );
        let connector = gpu.and_then(|_| {
            self.connector(
                backend.unwrap_or(if spans_hosts { Backend::Gloo } else { Backend::Shm }),
                local_rank,
                uses_shm,
            )
        });
        rankwise_watch::start(roster, connector, timeout)
    }

    #[allow(unused_variables, reason = "each is for the backends of a feature")]
    fn connector(
        &self,
        backend: Backend,
        local_rank: usize,
        uses_shm: bool,
    ) -> Result<Box<dyn rankwise_watch::Connector>> {
        match backend {
            Backend::Shm => Ok(Box::new(rankwise_shm::Shm::default())),
            #[cfg(feature = "gloo")]
            Backend::Gloo => Ok(Box::new(rankwise_gloo::Gloo::new(uses_shm))),
            #[cfg(feature = "nccl")]
            Backend::Nccl => Ok(Box::new(
                rankwise_nccl::open(self.cuda_stream.clone(), self.device, local_rank).map_err(no_gpu)?,
            )),
            #[cfg(feature = "rccl")]
            #[allow(unsafe_code)]
            // SAFETY: the caller of `hip_stream` has vouched for the stream.
            Backend::Rccl => Ok(Box::new(
                unsafe { rankwise_rccl::open(self.hip_stream, self.device, local_rank) }.map_err(no_gpu)?,
            )),
            _ => Err(not_built(backend)),
        }
    }
}

fn uses_shm() -> Result<bool> {
    match variable("RANKWISE_SHM") {
        Some(value) if value != "0" && value != "1" => {
            Err(Error::Setup(format!("RANKWISE_SHM is {value:?}, but must be 0 or 1")))
        }
        value => Ok(value.is_none_or(|value| value == "1")),
    }
}

/// The backend that [`init`] would take, or `None` where that depends on the hosts; or why it would fail.
#[doc(hidden)]
pub fn foresee() -> Result<Option<Backend>> {
    default_timeout().and(uses_shm()).and(rankwise_core::seconds_from("RANKWISE_HEARTBEAT"))?;
    chosen_backend()?.map_or_else(gpu_backend, |backend| probe(backend).map(|_| Some(backend)))
}

fn not_built(backend: Backend) -> Error {
    let why = if backend == Backend::Gloo { ", which jobs on several hosts need," } else { "" };
    Error::Setup(format!(
        "the backend {backend}{why} is not in this build: add feature \"{backend}\" to rankwise, or choose another with RANKWISE_BACKEND"
    ))
}

const GPU_BACKENDS: &[Backend] = &[
    #[cfg(feature = "nccl")]
    Backend::Nccl,
    #[cfg(feature = "rccl")]
    Backend::Rccl,
];

fn no_gpu(tried: String) -> Error {
    Error::Setup(format!(
        "no GPU backend can be used: {tried}\nhint: to run on CPUs, set RANKWISE_BACKEND=shm, or gloo across hosts"
    ))
}

/// The first GPU backend of this build that is usable. That none is, where there are any, is an error.
fn gpu_backend() -> Result<Option<Backend>> {
    let mut tried = Vec::new();
    for &backend in GPU_BACKENDS {
        match probe(backend) {
            Ok(_) => return Ok(Some(backend)),
            Err(Error::Setup(why)) => tried.push(format!("{backend}: {why}")),
            Err(other) => return Err(other),
        }
    }
    if tried.is_empty() { Ok(None) } else { Err(no_gpu(tried.join("\n"))) }
}

/// Elsewhere there are no real backends, but a job of one rank needs none.
#[cfg(not(target_os = "linux"))]
impl Init {
    fn join(&self, place: &Place, backend: Option<Backend>, _: Duration) -> Result<Comm> {
        use rankwise_core::{Call, Communicator, Identity, async_trait};

        struct Alone(Identity);

        #[async_trait]
        impl Communicator for Alone {
            fn identity(&self) -> &Identity {
                &self.0
            }

            async fn transfer(&self, calls: &mut [Call<'_>]) -> Result<()> {
                calls.iter().try_for_each(|call| call.require_transfer_of(&self.0))
            }
        }

        match backend.filter(|&backend| backend != Backend::Shm) {
            Some(backend) => Err(not_built(backend)),
            None if place.size == 1 => Ok(Comm::new(Alone(Identity::world(0, 1)))),
            None => Err(Error::Setup(
                "jobs of several processes need Linux; the simulator runs everywhere".into(),
            )),
        }
    }
}
