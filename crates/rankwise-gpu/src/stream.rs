//! A rank's device and stream, and how far that has come.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_core::{Device, DeviceId, Graph, HostMemory, Memory, Result, Span, Traffic};

use crate::pool::Pool;
use crate::{Handle, Runtime};

/// A ticket is the number of an event on the stream, from 1.
#[derive(Default)]
struct Tickets {
    finished: u64,
    /// The events of the tickets after that.
    open: VecDeque<Handle>,
    spare: Vec<Handle>,
}

/// A [`Runtime`] as a [`Device`].
pub struct Stream {
    pub(crate) runtime: Arc<dyn Runtime>,
    tickets: Mutex<Tickets>,
    pub(crate) pool: Mutex<Pool>,
    pub(crate) traffic: Mutex<Traffic>,
    makes_graphs: bool,
}

impl Stream {
    /// The device and stream of `runtime`.
    pub fn new(runtime: impl Runtime) -> Arc<Stream> {
        // The default stream cannot be captured.
        Stream::with(!runtime.stream().0.is_null(), runtime)
    }

    /// Likewise, for a stream whose calls run on other ranks' streams, and so cannot be a graph of its own.
    pub fn without_graphs(runtime: impl Runtime) -> Arc<Stream> {
        Stream::with(false, runtime)
    }

    fn with(makes_graphs: bool, runtime: impl Runtime) -> Arc<Stream> {
        Arc::new(Stream {
            makes_graphs,
            runtime: Arc::new(runtime),
            tickets: Mutex::default(),
            pool: Mutex::default(),
            traffic: Mutex::default(),
        })
    }

    fn bound(&self) -> Result<&dyn Runtime> {
        self.runtime.bind().map(|()| &*self.runtime)
    }

    /// A ticket for all that is on the stream now. During a capture nothing runs, and it is 0.
    pub(crate) fn ticket(&self) -> Result<u64> {
        if self.runtime.is_capturing()? {
            return Ok(0);
        }
        let mut tickets = self.tickets.lock();
        let event = tickets.spare.pop().map_or_else(|| self.runtime.new_event(), Ok)?;
        tickets.open.push_back(event);
        // SAFETY: the event and the stream are this runtime's.
        unsafe { self.runtime.record(event, self.runtime.stream()) }?;
        Ok(tickets.finished + tickets.open.len() as u64)
    }

    /// How many tickets are not known to be finished.
    pub(crate) fn backlog(&self) -> usize {
        self.tickets.lock().open.len()
    }

    /// The last ticket that is finished. Events happen in order, so a few questions find it.
    pub(crate) fn finished(&self) -> Result<u64> {
        let Tickets { finished, open, spare } = &mut *self.tickets.lock();
        let (mut done, mut undone, mut probe) = (0, open.len(), open.len());
        while done < undone {
            // SAFETY: the event is this runtime's.
            if unsafe { self.bound()?.has_happened(open[probe - 1]) }? {
                done = probe
            } else {
                undone = probe - 1
            }
            probe = (done + undone).div_ceil(2);
        }
        spare.extend(open.drain(..done));
        *finished += done as u64;
        Ok(*finished)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Tickets { open, spare, .. } = self.tickets.get_mut();
        if self.runtime.bind().is_ok() {
            // SAFETY: all is this runtime's, and whatever could use it again holds this stream.
            unsafe {
                open.iter().chain(&*spare).for_each(|&event| self.runtime.destroy_event(event));
                self.pool.get_mut().release(&*self.runtime);
            }
        }
    }
}

/// Pinned or managed memory.
struct Mapped(Arc<dyn Runtime>, Span, bool);

impl Drop for Mapped {
    fn drop(&mut self) {
        let Mapped(runtime, span, managed) = self;
        if runtime.bind().is_ok() {
            // SAFETY: the memory is this runtime's, and is not used again.
            unsafe {
                if *managed { runtime.free_exportable(span.ptr) } else { runtime.free_pinned(span.ptr) }
            }
        }
    }
}

struct Captured(Arc<dyn Runtime>, Handle);

impl Graph for Captured {
    unsafe fn launch(&self) -> Result<()> {
        // SAFETY: the graph is this runtime's, and the caller vouches for its memory.
        self.0.bind().and_then(|()| unsafe { self.0.launch(self.1) })
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        // SAFETY: the graph is this runtime's, and is not used again.
        self.0.bind().into_iter().for_each(|()| unsafe { self.0.destroy_graph(self.1) });
    }
}

// SAFETY: the runtime allocates and frees in stream order, and `copy` waits if the host takes part.
unsafe impl Device for Stream {
    fn id(&self) -> DeviceId {
        self.runtime.id()
    }

    fn alloc(&self, bytes: usize) -> Result<*mut u8> {
        // NCCL's kernels read the whole word that holds a buffer's last byte.
        let ptr = self.bound()?.alloc(bytes.checked_next_multiple_of(16).unwrap_or(bytes))?;
        // SAFETY: the memory has just been allocated.
        unsafe { self.runtime.zero(Span { ptr, len: bytes, memory: Memory::Device(self.id()) }) }
            .map(|()| ptr)
    }

    fn alloc_shareable(&self, bytes: usize) -> Result<*mut u8> {
        self.pool.lock().alloc(self.bound()?, bytes)
    }

    fn alloc_mapped(&self, bytes: usize, managed: bool) -> Result<HostMemory> {
        let span = Span {
            ptr: self.bound()?.alloc_mapped(bytes.max(1), managed)?,
            len: bytes,
            memory: Memory::Host,
        };
        // SAFETY: the memory has just been allocated, the host can write it, and `Mapped` frees it.
        unsafe {
            span.ptr.write_bytes(0, bytes);
            Ok(HostMemory::from_raw(span, Mapped(self.runtime.clone(), span, managed)))
        }
    }

    fn traffic(&self) -> Traffic {
        *self.traffic.lock()
    }

    unsafe fn free(&self, span: Span) {
        if self.pool.lock().free(span) {
            return;
        }
        // SAFETY: by the caller's promise. Only a broken device fails here, and it fails the next call too.
        let _ = self.bound().and_then(|runtime| unsafe { runtime.free(span.ptr) });
    }

    unsafe fn copy(&self, from: Span, to: Span) -> Result<()> {
        // SAFETY: by the caller's promise, and this waits before host memory can go.
        unsafe { self.bound()?.copy(from, to) }?;
        if ![from.memory, to.memory].contains(&Memory::Host) {
            return Ok(());
        }
        self.traffic.lock().through_host += from.len as u64;
        self.runtime.synchronize()
    }

    fn follow(&self, other: &dyn Device) -> Result<()> {
        let Some(other) =
            (other as &dyn Any).downcast_ref::<Stream>().filter(|other| other.id() == self.id())
        else {
            return Ok(());
        };
        let event = self.bound()?.new_event()?;
        // SAFETY: the event is new, and the other stream is on this device and alive.
        unsafe {
            let outcome =
                self.runtime.record(event, other.runtime.stream()).and_then(|()| self.runtime.wait(event));
            self.runtime.destroy_event(event);
            outcome
        }
    }

    fn raw_stream(&self) -> *mut std::ffi::c_void {
        self.runtime.stream().0
    }

    fn native_stream(&self) -> Option<&dyn Any> {
        self.runtime.native_stream()
    }

    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Option<Box<dyn Graph>>> {
        if !self.makes_graphs {
            return Ok(None);
        }
        self.bound()?.begin_capture()?;
        let outcome = work();
        let graph = self.runtime.end_capture().map(|graph| Captured(self.runtime.clone(), graph));
        Ok(Some(Box::new(outcome.and(graph)?)))
    }
}
