//! One rank's end of a communicator.

use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nccl_sys::{NO_COLOR, SCALAR_HOST_IMMEDIATE};
use rankwise_core::{
    Call, DType, Device, DeviceBuffer, Error, Identity, Memory, Op, ReduceOp, Result, Signature, Span, derive,
};
use rankwise_watch::{Connector, Flight, Monitor, Setup, Transport};

use crate::connect::start_apart;
use crate::handle::{Communicator, Open, Watcher};
use crate::{Stream, average, direct, launch};

/// The calls that may be on the stream at once. The driver's own queue is longer, and a thread that waits
/// for room in that cannot be interrupted.
const MOST_IN_FLIGHT: usize = 512;

pub(crate) struct OnGpu {
    open: Open,
    stream: Arc<Stream>,
    identity: Identity,
    /// In a job on one host.
    shm: Option<Box<dyn Transport>>,
    /// The kinds of call that have been made: each operation by its peer, or by its size to a factor of two.
    known: HashSet<(Op, usize)>,
    last_kind: Option<(Op, usize)>,
    /// The operators for means of halves. They go with the communicator.
    means: HashMap<DType, c_int>,
}

/// Device memory that stands in for a call's host buffers.
#[derive(Default)]
struct Staging {
    buffers: Vec<DeviceBuffer<u8>>,
    /// What to copy back, and where.
    results: Vec<(Span, Span)>,
}

impl OnGpu {
    pub(crate) fn new(communicator: Arc<Communicator>, setup: &Setup<'_>) -> Result<OnGpu> {
        let (open, identity) = (Open::new(communicator), setup.identity().clone());
        let (stream, shm) = (
            open.0.vendor.stream.clone(),
            setup.ip().is_none().then(|| open.0.vendor.shm.connect(setup)).transpose()?,
        );
        Ok(OnGpu {
            open,
            stream,
            identity,
            shm,
            known: HashSet::new(),
            last_kind: None,
            means: HashMap::new(),
        })
    }

    fn goes_direct(&self, calls: &[Call<'_>]) -> bool {
        let is_here =
            |call: &Call<'_>| [Memory::Host, Memory::Device(self.stream.id())].contains(&call.memory());
        self.shm.is_some()
            && calls.iter().all(|call| call.is_direct() && call.signature().op.is_transfer() && is_here(call))
    }

    /// Polls the device until `is_enough` of its tickets are finished.
    fn wait(&self, is_enough: impl Fn(u64) -> bool) -> Result<()> {
        let (start, watcher) = (Instant::now(), Watcher(self.open.0.clone(), None));
        while !is_enough(watcher.finished()?) {
            match start.elapsed() {
                waited if waited < Duration::from_millis(2) => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 64).min(Duration::from_millis(2))),
            }
        }
        Ok(())
    }

    fn drain(&self) -> Result<()> {
        let ticket = self.stream.ticket()?;
        self.wait(|finished| finished >= ticket)
    }

    /// The spans of `call` on the device: its own, or copies of those on the host.
    #[inline]
    fn on_device(&self, call: &Call<'_>, staging: &mut Staging) -> Result<(Span, Span)> {
        let (input, output) = call.spans();
        match call.memory() {
            Memory::Device(device) if device == self.stream.id() => return Ok((input, output)),
            Memory::Host if input.len + output.len == 0 => return Ok((input, output)),
            Memory::Host if !self.stream.runtime.is_capturing()? => {}
            _ => {
                return Err(Error::Unsupported(format!(
                    "{} needs memory of {}, here and in a capture",
                    call.signature(),
                    self.stream.id()
                )));
            }
        }
        // A copy from the host waits for the stream, and only this wait can be interrupted.
        self.drain()?;
        let [from, to] = [input.len, output.len].map(|len| DeviceBuffer::zeroed(self.stream.clone(), len));
        let (mut from, to) = (from?, to?);
        from.copy_from(call.input::<u8>()?)?;
        let spans = (from.span(), to.span());
        staging.results.extend((output.len > 0).then_some((to.span(), output)));
        staging.buffers.extend([from, to]);
        Ok(spans)
    }

    /// Ends a call that has been launched: at once on the device, and with its results on the host.
    #[inline]
    fn land(&self, staging: Staging) -> Result<Flight> {
        if staging.buffers.is_empty() {
            if self.stream.backlog() >= MOST_IN_FLIGHT && !self.stream.runtime.is_capturing()? {
                self.wait(|_| self.stream.backlog() < MOST_IN_FLIGHT)?;
            }
            return self.stream.ticket().map(Flight::Enqueued);
        }
        self.drain()?;
        // SAFETY: each pair is a staged buffer and the borrowed output that it stands for.
        staging
            .results
            .iter()
            .try_for_each(|&(from, to)| unsafe { self.stream.copy(from, to) })
            .map(|()| Flight::Done)
    }

    fn operator(&mut self, call: &Signature) -> Result<c_int> {
        // With one rank NCCL's mean can leave the last elements unwritten, and a sum is the same.
        if self.identity.size() == 1 {
            return Ok(launch::op_code(ReduceOp::Sum));
        }
        if call.reduce != ReduceOp::Avg {
            return Ok(launch::op_code(call.reduce));
        }
        if let Some(&known) = self.means.get(&call.dtype) {
            return Ok(known);
        }
        let (mut op, dtype) = (launch::op_code(call.reduce), launch::type_code(call.dtype)?);
        if let Some(mut factor) = average::factor(call.dtype, self.identity.size()) {
            // SAFETY: the factor is one element of the type, which the library copies at once.
            self.open.0.call(|nccl, comm| unsafe {
                (nccl.RedOpCreatePreMulSum)(
                    &mut op,
                    (&raw mut factor).cast(),
                    dtype,
                    SCALAR_HOST_IMMEDIATE,
                    comm,
                )
            })?;
        }
        Ok(*self.means.entry(call.dtype).or_insert(op))
    }

    /// # Safety
    /// The peers are other members, and the spans are in this device's memory and lent to the call.
    unsafe fn launch_transfers(&self, transfers: impl Iterator<Item = (Op, usize, Span)>) -> Result<()> {
        // Both sides know an empty transfer to be one.
        let transfers: Vec<_> = transfers.filter(|(.., span)| span.len > 0).collect();
        // SAFETY: by the caller's promise.
        self.open.0.call(|nccl, comm| unsafe {
            launch::transfers(nccl, comm, self.stream.runtime.stream(), &transfers)
        })
    }
}

impl Transport for OnGpu {
    fn collective(&mut self, call: &mut Call<'_>) -> Result<Flight> {
        call.require_collective_of(&self.identity)?;
        let (signature, (own_input, own_output)) = (call.signature(), call.spans());
        // That all have come, which is all that such a call means, the watch has seen to.
        if own_input.len + own_output.len == 0 {
            return Ok(Flight::Done);
        }
        self.stream.runtime.bind()?;
        let mut staging = Staging::default();
        let (input, output) = self.on_device(call, &mut staging)?;
        if launch::is_native(&self.open.0.vendor.library.functions, signature.op) {
            let (codes, stream) = (
                (launch::type_code(signature.dtype)?, self.operator(signature)?),
                self.stream.runtime.stream(),
            );
            // SAFETY: the spans are those of the checked call, on this device.
            self.open.0.call(|nccl, comm| unsafe {
                launch::collective(nccl, comm, stream, signature, codes, (input, output))
            })?;
            return self.land(staging);
        }
        let moved = |part: Span, whole: Span, onto: Span| {
            let at = if part.len == 0 { 0 } else { part.ptr.addr() - whole.ptr.addr() };
            onto.slice(at..at + part.len)
        };
        let rank = self.identity.rank();
        let mut routes: Vec<_> = derive::routes(call, rank)
            .map(|(send, recv)| (moved(send, own_input, input), moved(recv, own_output, output)))
            .enumerate()
            .collect();
        let (_, (from, to)) = routes.remove(rank);
        // SAFETY: all are parts of the call's spans on this device, and this rank's own pair is equal or apart.
        unsafe {
            (from.len > 0 && from.ptr != to.ptr).then(|| self.stream.copy(from, to)).transpose()?;
            self.launch_transfers(
                routes
                    .into_iter()
                    .flat_map(|(peer, (send, recv))| [(Op::Send, peer, send), (Op::Recv, peer, recv)]),
            )?;
        }
        self.land(staging)
    }

    fn transfer(&mut self, calls: &mut [Call<'_>]) -> Result<Flight> {
        self.stream.runtime.bind()?;
        let (mut staging, mut transfers) = (Staging::default(), Vec::new());
        let is_direct = self.goes_direct(calls);
        for call in &*calls {
            call.require_transfer_of(&self.identity)?;
            let (Signature { op, peer, .. }, (input, output)) = (
                call.signature(),
                if is_direct { call.spans() } else { self.on_device(call, &mut staging)? },
            );
            transfers.push((*op, *peer, if *op == Op::Send { input } else { output }));
        }
        if let Some((call, mut shm)) =
            calls.first().filter(|_| is_direct).and_then(|call| Some((call, self.shm.take()?)))
        {
            // SAFETY: the calls were checked, and their spans are on the host or on this device.
            let left = unsafe { direct::run(&mut *shm, &self.stream, call, transfers, || self.drain()) };
            self.shm = Some(shm);
            transfers = left?;
            if transfers.is_empty() {
                return Ok(Flight::Done);
            }
        }
        self.stream.traffic.lock().by_library += transfers
            .iter()
            .filter(|(op, ..)| *op == Op::Send)
            .map(|(.., span)| span.len as u64)
            .sum::<u64>();
        // SAFETY: the calls were checked, and their spans are on this device.
        unsafe { self.launch_transfers(transfers.into_iter()) }?;
        self.land(staging)
    }

    /// The library connects ranks inside the first call of a kind, and waits there for all of them. So such
    /// a call starts only once all have come to it.
    fn needs_agreement(&mut self, calls: &[Call<'_>]) -> bool {
        !self.goes_direct(calls)
            && calls.iter().fold(false, |needs, call| {
                let Signature { op, peer, count, dtype, .. } = *call.signature();
                let kind = (
                    op,
                    if op.is_transfer() { peer } else { (count * dtype.size()).leading_zeros() as usize },
                );
                let is_new = self.last_kind.replace(kind) != Some(kind) && self.known.insert(kind);
                needs | is_new | op.has_counts() | (call.memory() == Memory::Host)
            })
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        Arc::new(Watcher(self.open.0.clone(), self.shm.as_ref().map(|shm| shm.monitor())))
    }

    fn split(&mut self, child: Option<(usize, &Setup<'_>)>) -> Result<Option<Box<dyn Transport>>> {
        let (parent, vendor) = (self.open.0.clone(), &self.open.0.vendor);
        let Some(split) = vendor.library.functions.CommSplit else { return Ok(None) };
        let (color, key) =
            child.map_or((NO_COLOR, 0), |(color, setup)| (color as c_int, setup.identity().rank() as c_int));
        let communicator = Communicator::unstarted(vendor);
        let slot = communicator.clone();
        // The parent has no work left, since the exchange of colours was on host memory.
        let start = move || {
            // SAFETY: the slot lives as long as the thread, and a null configuration is the parent's.
            parent.call(|_, comm| unsafe { split(comm, color, key, slot.slot(), std::ptr::null_mut()) })
        };
        start_apart(
            &communicator,
            || self.open.0.go_on().and_then(|()| child.map_or(Ok(()), |(_, setup)| setup.check())),
            start,
        )?;
        child.map(|(_, setup)| Ok(Box::new(OnGpu::new(communicator, setup)?) as _)).transpose()
    }
}
