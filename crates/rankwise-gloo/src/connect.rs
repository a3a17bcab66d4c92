//! Making communicators.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use gloo_sys::{Device, Gather, Mesh, SharedPtr};
use parking_lot::Mutex;
use rankwise_core::{Error, HostMemory, Imported, Result, Span};
use rankwise_shm::Shm;
use rankwise_watch::{Connector, Setup, Transport};

use crate::failed;
use crate::layered::Layered;
use crate::letters::Letters;
use crate::mesh::Flat;
use crate::post::Post;

/// Gloo's device, and the post at its address.
type Interface = (SharedPtr<Device>, Arc<Mutex<Post>>);

/// The Gloo backend.
pub struct Gloo {
    interface: Mutex<Option<Interface>>,
    shm: Shm,
    uses_shm: bool,
}

impl Gloo {
    /// The backend. If it `uses_shm`, the ranks of each host in a job of several talk over shared memory.
    pub fn new(uses_shm: bool) -> Gloo {
        Gloo { interface: Mutex::new(None), shm: Shm::default(), uses_shm }
    }

    fn interface(&self, setup: &Setup<'_>) -> Result<Interface> {
        let mut interface = self.interface.lock();
        if let Some(interface) = &*interface {
            return Ok(interface.clone());
        }
        let name = std::env::var("GLOO_SOCKET_IFNAME").unwrap_or_default();
        // PyTorch takes a list, and uses all of it. One is enough to connect.
        let (name, address) = (
            name.split(',').next().unwrap_or_default().trim(),
            setup.ip().unwrap_or(Ipv4Addr::LOCALHOST.into()),
        );
        let opened = gloo_sys::open_device(name, &address.to_string()).map_err(|error| {
            let which = if name.is_empty() {
                format!("the address {address}")
            } else {
                format!("the interface \"{name}\" (GLOO_SOCKET_IFNAME)")
            };
            Error::Setup(format!("Gloo cannot use {which}: {}", error.what()))
        })?;
        let ip = gloo_sys::ip_of(&opened).map_err(failed)?.parse();
        let ip = ip.map_err(|error| Error::Setup(format!("Gloo's interface has no address: {error}")))?;
        let post = Post::new(ip, setup.identity().world_rank())?;
        Ok(interface.insert((opened, Arc::new(Mutex::new(post)))).clone())
    }

    pub(crate) fn flat(&self, setup: &Setup<'_>) -> Result<Flat> {
        let (identity, (device, post)) = (setup.identity(), self.interface(setup)?);
        let mesh =
            gloo_sys::new_mesh(&device, identity.rank() as i32, identity.size() as i32).map_err(failed)?;
        connect(&mesh, setup)?;
        // Its gather also holds a rank that would close at once, and reset connections that are still being accepted.
        Ok(Flat::new(mesh, Letters::new(post, setup)?, identity.clone()))
    }
}

/// Gloo waits for ever for a peer that has died, so a second thread looks out for that.
fn connect(mesh: &Mesh, setup: &Setup<'_>) -> Result<()> {
    let (obstacle, has_gathered) = (&Mutex::new(None), &AtomicBool::new(false));
    let gather = |own: &[u8]| {
        let all = setup.all_gather(own.to_vec()).map_err(|error| obstacle.lock().insert(error).to_string());
        has_gathered.store(true, SeqCst);
        all
    };
    let connected = std::thread::scope(|scope| {
        let (_connecting, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            while done.recv_timeout(Duration::from_millis(50)) == Err(mpsc::RecvTimeoutError::Timeout) {
                if let (true, Err(error)) = (has_gathered.load(SeqCst), setup.check()) {
                    obstacle.lock().get_or_insert(error);
                    mesh.disconnect();
                }
            }
        });
        mesh.connect(&Gather(&gather))
    });
    obstacle.lock().take().map_or(connected.map_err(failed), Err)
}

impl Connector for Gloo {
    fn connect(&self, setup: &Setup<'_>) -> Result<Box<dyn Transport>> {
        match (self.uses_shm, setup.ip()) {
            (true, Some(_)) => return Layered::connect(self, &self.shm, setup),
            (true, None) => self.shm.open(setup)?,
            (false, _) => {}
        }
        Ok(Box::new(self.flat(setup)?))
    }

    fn alloc(&self, bytes: usize) -> Result<HostMemory> {
        self.shm.alloc(bytes)
    }

    fn export(&self, span: Span) -> Option<Vec<u8>> {
        self.shm.export(span)
    }

    fn import(&self, ticket: &[u8], len: usize, on_device: bool) -> Result<Imported> {
        self.shm.import(ticket, len, on_device)
    }
}
