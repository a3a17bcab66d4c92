//! Making communicators.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use nccl_sys::{Config, Library, UniqueId};
use parking_lot::Mutex;
use rankwise_core::{Device, Error, HostMemory, Imported, Memory, Result, Span};
use rankwise_watch::{Connector, Setup, Transport};

use crate::handle::{Communicator, Vendor};
use crate::transport::OnGpu;
use crate::{Runtime, Stream};

/// The device for a rank: `chosen`, or else the one that its number on its host gives among `count`.
pub fn choose_device(chosen: Option<usize>, local_rank: usize, count: usize) -> Result<usize, String> {
    match chosen {
        _ if count == 0 => Err("there is no GPU".into()),
        Some(chosen) if chosen >= count => Err(format!("there is no device {chosen}, only {count} in all")),
        _ => Ok(chosen.unwrap_or(local_rank % count)),
    }
}

/// The NCCL or the RCCL backend.
pub struct Gpu {
    vendor: Arc<Vendor>,
    device: Arc<dyn Device>,
}

impl Gpu {
    /// The backend of `library`, on the device and stream of `runtime`.
    pub fn new(library: &'static Library, runtime: impl Runtime) -> Gpu {
        let stream = Stream::new(runtime);
        Gpu {
            device: stream.clone(),
            vendor: Arc::new(Vendor { library, stream, shm: Default::default(), ending: Mutex::default() }),
        }
    }

    /// Fails if two members are on one GPU, unless the library is to take them for different hosts.
    fn check_devices(&self, setup: &Setup<'_>, devices: &[&[u8]]) -> Result<()> {
        let mut members: Vec<_> = devices
            .iter()
            .enumerate()
            .map(|(rank, device)| ((setup.host(rank), device), setup.identity().members()[rank]))
            .collect();
        members.sort();
        let Some([(_, a), (_, b)]) = members.windows(2).find(|pair| pair[0].0 == pair[1].0) else {
            return Ok(());
        };
        Err(Error::Setup(format!(
            "ranks {a} and {b} are on the same GPU, which {} refuses. Start no more ranks on a host than it has GPUs. To test on one GPU \
             all the same, use `rankwise run --share-gpu`, or RANKWISE_SHARE_GPU=1 for tests: that is right, but slow",
            self.vendor.library.name
        )))
    }
}

/// Runs `start`, which waits for other ranks, on a thread that is left behind if `go_on` fails.
pub(crate) fn start_apart(
    child: &Arc<Communicator>,
    go_on: impl Fn() -> Result<()>,
    start: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<()> {
    let (runtime, (report, outcome)) = (child.vendor.stream.runtime.clone(), mpsc::channel());
    std::thread::spawn(move || report.send(runtime.bind().and_then(|()| start())));
    let outcome = loop {
        match (outcome.recv_timeout(Duration::from_millis(20)), go_on()) {
            (Ok(outcome), _) => break outcome,
            (Err(mpsc::RecvTimeoutError::Timeout), Ok(())) => {}
            (Err(_), error) => {
                break error
                    .and(Err(Error::Backend("the thread that starts a communicator has panicked".into())));
            }
        }
    };
    outcome.inspect_err(|_| child.abandon())
}

impl Connector for Gpu {
    fn connect(&self, setup: &Setup<'_>) -> Result<Box<dyn Transport>> {
        let (vendor, rank, size) =
            (&self.vendor, setup.identity().rank() as i32, setup.identity().size() as i32);
        let mut id = UniqueId([0; 128]);
        vendor.stream.runtime.bind()?;
        if rank == 0 {
            // SAFETY: `id` is writable.
            vendor.check(unsafe { (vendor.library.functions.GetUniqueId)(&mut id) })?;
        }
        let device = vendor.stream.runtime.bus_id()? + &std::env::var("NCCL_HOSTID").unwrap_or_default();
        let cards = setup.all_gather([&id.0, device.as_bytes()].concat())?;
        let cards: Vec<_> = cards.iter().filter_map(|card| card.split_first_chunk()).collect();
        self.check_devices(setup, &cards.iter().map(|card| card.1).collect::<Vec<_>>())?;
        let id =
            UniqueId(*cards.first().ok_or_else(|| Error::Backend("the first rank has sent no id".into()))?.0);

        let communicator = Communicator::unstarted(vendor);
        let child = communicator.clone();
        // Blocking, since the other mode starts a thread for every launch.
        let start = move || {
            // SAFETY: the slot lives as long as `child`, and the rank is below the size.
            child.call(|nccl, _| unsafe {
                (nccl.CommInitRankConfig)(child.slot(), size, id, rank, &mut Config::new(true))
            })
        };
        start_apart(&communicator, || setup.check(), start)?;
        Ok(Box::new(OnGpu::new(communicator, setup)?))
    }

    fn compares(&self) -> bool {
        false
    }

    fn alloc(&self, bytes: usize) -> Result<HostMemory> {
        self.vendor.shm.alloc(bytes)
    }

    fn export(&self, span: Span) -> Option<Vec<u8>> {
        match span.memory {
            Memory::Host => self.vendor.shm.export(span),
            _ => self.vendor.stream.pool.lock().export(span).map(|ticket| bytemuck::bytes_of(&ticket).into()),
        }
    }

    fn import(&self, ticket: &[u8], len: usize, on_device: bool) -> Result<Imported> {
        let (Ok(ticket), true, stream) =
            (bytemuck::try_pod_read_unaligned(ticket), on_device, &self.vendor.stream)
        else {
            return self.vendor.shm.import(ticket, len, false);
        };
        let ptr =
            stream.runtime.bind().and_then(|()| stream.pool.lock().import(&*stream.runtime, ticket, len))?;
        // SAFETY: the pool has checked the length, and keeps the mapping as long as the stream lives.
        Ok(unsafe { Imported::new(Span { ptr, len, memory: Memory::Device(stream.id()) }, stream.clone()) })
    }

    fn device(&self) -> Option<&Arc<dyn Device>> {
        Some(&self.device)
    }
}
