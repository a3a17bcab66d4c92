//! Simulated ranks on one real GPU, each with a stream of its own.
//!
//! A call's data moves on the stream of its first party, which waits for the others' streams and is waited for
//! by them, all through events.
#![allow(unsafe_code)]

mod ptx;

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use ptx::Shape;
use rankwise_core::{Device, DeviceBuffer, Error, Fence, Memory, Result, Signature, Span};
use rankwise_gpu::{Handle, Stream};
use rankwise_nccl::Cuda;
use rankwise_nccl::cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};

use crate::mover::{Engine, Host};

/// A kernel's parameters hold an input and an output for so many ranks.
const MOST_RANKS: usize = 250;
const BLOCK: usize = 256;

/// The kernels of each device, with the context that keeps them loaded for the life of the process.
type Kernels = HashMap<(usize, Shape), (Handle, Arc<CudaContext>)>;
static KERNELS: LazyLock<Mutex<Kernels>> = LazyLock::new(Mutex::default);

fn failed(error: DriverError) -> Error {
    Error::Backend(format!("CUDA: {error}"))
}

struct Rank {
    stream: Arc<CudaStream>,
    device: Arc<Stream>,
    event: CudaEvent,
}

pub(crate) struct OnGpu {
    ranks: Vec<Rank>,
    /// The rank on whose stream the current call runs.
    leader: AtomicUsize,
}

impl OnGpu {
    pub(crate) fn new(ordinal: usize, size: usize) -> Result<OnGpu> {
        if size > MOST_RANKS {
            return Err(Error::Setup(format!("the simulator puts at most {MOST_RANKS} ranks on a GPU")));
        }
        Cuda::count()
            .and_then(|count| rankwise_gpu::choose_device(Some(ordinal), 0, count))
            .map_err(Error::Setup)?;
        let context = CudaContext::new(ordinal).map_err(failed)?;
        let rank = |_| {
            let stream = context.new_stream()?;
            Ok(Rank {
                device: Stream::without_graphs(Cuda::on(stream.clone())),
                event: context.new_event(None)?,
                stream,
            })
        };
        Ok(OnGpu { ranks: (0..size).map(rank).collect::<Result<_, _>>().map_err(failed)?, leader: 0.into() })
    }

    fn leader(&self) -> &Rank {
        &self.ranks[self.leader.load(Relaxed)]
    }

    /// # Safety
    /// Each of `buffers` has the bytes `range` on this device, aligned to the shape's width.
    unsafe fn launch(
        &self,
        shape: Shape,
        buffers: &[Span],
        range: std::ops::Range<usize>,
    ) -> Result<(), DriverError> {
        let (stream, threads) = (&self.leader().stream, range.len() / shape.width);
        if threads == 0 {
            return Ok(());
        }
        let mut kernels = KERNELS.lock();
        let key = (stream.context().ordinal(), shape);
        if let std::collections::hash_map::Entry::Vacant(place) = kernels.entry(key) {
            // SAFETY: the text is PTX that ends in a zero, and has a kernel of that name.
            let kernel = unsafe {
                result::module::get_function(
                    result::module::load_data(shape.ptx().as_ptr().cast())?,
                    c"reduce".into(),
                )
            }?;
            place.insert((Handle(kernel.cast()), stream.context().clone()));
        }
        let mut values: Vec<_> = [threads as u64]
            .into_iter()
            .chain(buffers.iter().map(|span| span.slice(range.clone()).ptr as u64))
            .collect();
        let mut parameters: Vec<_> =
            values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();
        let (grid, block) = ((threads.div_ceil(BLOCK) as u32, 1, 1), (BLOCK as u32, 1, 1));
        // SAFETY: the kernel has these parameters, and by the caller's promise stays in bounds.
        unsafe {
            result::launch_kernel(
                kernels[&key].0.0.cast(),
                grid,
                block,
                0,
                stream.cu_stream(),
                &mut parameters,
            )
        }
    }

    /// `span`, or else a copy of it on the device, which is added to `copies`.
    ///
    /// # Safety
    /// `span` is valid.
    unsafe fn on_device(&self, span: Span, copies: &mut Vec<DeviceBuffer<u8>>) -> Result<Span> {
        if span.memory != Memory::Host {
            return Ok(span);
        }
        let copy = DeviceBuffer::zeroed(self.leader().device.clone(), span.len)?;
        // SAFETY: by the caller's promise, and the copy is new.
        unsafe { self.leader().device.copy(span, copy.span()) }?;
        Ok(copies.push_mut(copy).span())
    }
}

impl Engine for OnGpu {
    fn device(&self, rank: usize, _: usize) -> Arc<dyn Device> {
        self.ranks[rank].device.clone()
    }

    fn is_real(&self) -> bool {
        true
    }

    fn fence(&self, rank: usize) -> Option<Fence> {
        let event = self.ranks[rank].stream.record_event(None);
        Some(Box::new(|| event.and_then(|event| event.synchronize()).map_err(failed)))
    }

    fn between(&self, parties: &[usize], moves: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.leader.store(parties[0], Relaxed);
        let (leader, others) = (self.leader(), || parties[1..].iter().map(|&party| &self.ranks[party]));
        leader.stream.context().bind_to_thread().map_err(failed)?;
        others()
            .try_for_each(|other| {
                other.event.record(&other.stream).and_then(|()| leader.stream.wait(&other.event))
            })
            .map_err(failed)?;
        moves()?;
        leader
            .event
            .record(&leader.stream)
            .and_then(|()| others().try_for_each(|other| other.stream.wait(&leader.event)))
            .map_err(failed)
    }

    unsafe fn copy(&self, from: Span, to: &[Span]) -> Result<()> {
        // SAFETY: by the caller's promise.
        let copy = |&to: &Span| unsafe {
            if (from.memory, to.memory) == (Memory::Host, Memory::Host) {
                Host.copy(from, &[to])
            } else {
                self.leader().device.copy(from, to)
            }
        };
        to.iter().filter(|to| to.ptr != from.ptr).try_for_each(copy)
    }

    unsafe fn reduce(&self, call: &Signature, inputs: &[Span], outputs: &[Span]) -> Result<()> {
        if inputs.iter().chain(outputs).all(|span| span.memory == Memory::Host) {
            // SAFETY: by the caller's promise.
            return unsafe { Host.reduce(call, inputs, outputs) };
        }
        let (mut copies, len) = (Vec::new(), outputs[0].len);
        // SAFETY: by the caller's promise. A thread reads its bytes of all inputs before it writes any.
        unsafe {
            let buffers = inputs
                .iter()
                .chain(outputs)
                .map(|&span| self.on_device(span, &mut copies))
                .collect::<Result<Vec<_>>>()?;
            let bulk =
                if buffers.iter().all(|span| span.ptr.addr().is_multiple_of(16)) { len / 16 * 16 } else { 0 };
            let shape = |width| Shape {
                dtype: call.dtype,
                op: call.reduce,
                inputs: inputs.len(),
                outputs: outputs.len(),
                width,
            };
            self.launch(shape(16), &buffers, 0..bulk)
                .and_then(|()| self.launch(shape(call.dtype.size()), &buffers, bulk..len))
                .map_err(failed)?;
            buffers[inputs.len()..]
                .iter()
                .zip(outputs)
                .try_for_each(|(&result, &output)| self.copy(result, &[output]))
        }
    }
}
