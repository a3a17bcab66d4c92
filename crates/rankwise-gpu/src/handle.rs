//! A vendor's communicator, from its start to its end, in either of its modes.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nccl_sys::{Comm, Functions, IN_PROGRESS, Library, SUCCESS, Status};
use parking_lot::Mutex;
use rankwise_core::{Error, Result};
use rankwise_watch::Monitor;

use crate::Stream;
use crate::exit::Stray;

/// How long an abort waits for a thread to leave the library. After that only the abort can get it out.
const ABORT_PATIENCE: Duration = Duration::from_millis(500);
/// How long the last communicator waits for the library to end them all, which may wait for other ranks.
const END_PATIENCE: Duration = Duration::from_secs(5);

static NON_BLOCKING: LazyLock<bool> =
    LazyLock::new(|| rankwise_core::variable("NCCL_COMM_BLOCKING").is_some_and(|mode| mode == "0"));

/// What all of a rank's communicators share.
pub(crate) struct Vendor {
    pub(crate) library: &'static Library,
    pub(crate) stream: Arc<Stream>,
    /// For messages, in a job on one host.
    pub(crate) shm: rankwise_shm::Shm,
    /// The threads that end communicators, and how many are still open.
    pub(crate) ending: Mutex<(Vec<JoinHandle<()>>, usize)>,
}

impl Vendor {
    pub(crate) fn check(&self, status: Status) -> Result<()> {
        if status == SUCCESS { Ok(()) } else { Err(Error::Backend(self.library.describe(status))) }
    }
}

pub(crate) struct Communicator {
    pub(crate) vendor: Arc<Vendor>,
    /// Null before the start and after the end. The library may write it from a thread of its own.
    raw: AtomicPtr<std::ffi::c_void>,
    /// Held by the thread that is in the library.
    inside: Mutex<()>,
    interrupted: AtomicBool,
}

impl Communicator {
    pub(crate) fn unstarted(vendor: &Arc<Vendor>) -> Arc<Communicator> {
        Arc::new(Communicator {
            vendor: vendor.clone(),
            raw: AtomicPtr::default(),
            inside: Mutex::new(()),
            interrupted: false.into(),
        })
    }

    /// Where the library is to put the handle.
    pub(crate) fn slot(&self) -> *mut Comm {
        self.raw.as_ptr()
    }

    pub(crate) fn go_on(&self) -> Result<()> {
        if self.interrupted.load(SeqCst) {
            Err(Error::Backend("the call was interrupted".into()))
        } else {
            Ok(())
        }
    }

    fn status(&self) -> Status {
        let (raw, mut status) = (self.raw.load(SeqCst), SUCCESS);
        let asked = if raw.is_null() {
            SUCCESS
        } else {
            // SAFETY: the handle is alive, and the callers hold `inside`.
            unsafe { (self.vendor.library.functions.CommGetAsyncError)(raw, &mut status) }
        };
        if asked == SUCCESS { status } else { asked }
    }

    /// Makes library calls with the handle. In the non-blocking mode, this then polls until they are through.
    #[inline]
    pub(crate) fn call(&self, calls: impl FnOnce(&Functions, Comm) -> Status) -> Result<()> {
        let _inside = self.inside.lock();
        self.go_on()?;
        let mut status = calls(&self.vendor.library.functions, self.raw.load(SeqCst));
        // NCCL's split, and RCCL's MSCCL path, report success for a call that is still in progress.
        if status == SUCCESS && *NON_BLOCKING {
            status = self.status();
        }
        while status == IN_PROGRESS {
            self.go_on()?;
            std::thread::yield_now();
            status = self.status();
        }
        self.vendor.check(status)
    }

    /// Ends the communicator on a thread of its own, since either way may wait for other ranks.
    pub(crate) fn end(self: &Arc<Self>, abort: bool) {
        self.interrupted.fetch_or(abort, SeqCst);
        let this = self.clone();
        let thread = std::thread::spawn(move || this.finish(abort));
        let (threads, _) = &mut *self.vendor.ending.lock();
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread);
    }

    fn finish(&self, abort: bool) {
        let _ = self.vendor.stream.runtime.bind();
        let finalised = !abort
            && self
                .call(
                    // SAFETY: the handle is alive, and its work is done.
                    |nccl, raw| if raw.is_null() { SUCCESS } else { unsafe { (nccl.CommFinalize)(raw) } },
                )
                .is_ok();
        let inside = self.inside.try_lock_for(ABORT_PATIENCE);
        let (raw, nccl) = (self.raw.swap(std::ptr::null_mut(), SeqCst), &self.vendor.library.functions);
        if !raw.is_null() {
            // SAFETY: the swap gave the handle to this thread alone, and no later call will use it.
            unsafe { if finalised { (nccl.CommDestroy)(raw) } else { (nccl.CommAbort)(raw) } };
        }
        drop(inside);
    }

    /// Gives up a start. It has nothing on the stream, so it is aborted only once it has left the library.
    pub(crate) fn abandon(self: &Arc<Self>) {
        self.interrupted.store(true, SeqCst);
        let (this, stray) = (self.clone(), Stray::new());
        std::thread::spawn(move || {
            drop(this.inside.lock());
            this.finish(true);
            drop(stray);
        });
    }
}

/// A communicator that has started. When the last is dropped, the library gets a moment to end them, so
/// that peers receive what is still on its way.
pub(crate) struct Open(pub(crate) Arc<Communicator>);

impl Open {
    pub(crate) fn new(communicator: Arc<Communicator>) -> Open {
        communicator.vendor.ending.lock().1 += 1;
        Open(communicator)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if self.0.go_on().is_ok() {
            self.0.end(false);
        }
        let (start, ending) = (Instant::now(), &self.0.vendor.ending);
        ending.lock().1 -= 1;
        while matches!(&*ending.lock(), (threads, 0) if threads.iter().any(|thread| !thread.is_finished()))
            && start.elapsed() < END_PATIENCE
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// With the monitor of the shared memory beside the communicator.
pub(crate) struct Watcher(pub(crate) Arc<Communicator>, pub(crate) Option<Arc<dyn Monitor>>);

impl Monitor for Watcher {
    fn interrupt(&self) {
        self.0.end(true);
        self.1.iter().for_each(|shm| shm.interrupt());
    }

    fn finished(&self) -> Result<u64> {
        // A fault of the network shows only here, while the kernel hangs on.
        if let Some(_inside) = self.0.inside.try_lock() {
            self.0
                .vendor
                .check(Some(self.0.status()).filter(|&status| status != IN_PROGRESS).unwrap_or(SUCCESS))?;
        }
        // An abort lets kernels end without their results.
        self.0.vendor.stream.finished().and_then(|finished| self.0.go_on().map(|()| finished))
    }

    fn ticket(&self) -> Result<u64> {
        self.0.vendor.stream.runtime.bind().and_then(|()| self.0.vendor.stream.ticket())
    }
}
