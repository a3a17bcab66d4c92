//! rankwise beside NCCL called directly, in one run. Start it under `rankwise run`, with
//! `NCCL_COMM_BLOCKING=0` for NCCL's non-blocking mode.
#![allow(unsafe_code)]

mod timing;

use std::sync::Arc;
use std::time::Instant;

use nccl_sys::{Config, Functions, IN_PROGRESS, SUCCESS, UniqueId};
use rankwise::cudarc::driver::CudaStream;
use rankwise::exchange::Plan;
use rankwise::{Comm, DeviceBuffer, Failure, ReduceOp};
use timing::median;

/// The calls of one batch: few enough that no queue fills, so that their time is the host's.
const BATCH: usize = 40;

/// A communicator of NCCL's own, on the same stream.
struct Direct {
    nccl: &'static Functions,
    raw: nccl_sys::Comm,
    stream: Arc<CudaStream>,
}

impl Direct {
    fn new(comm: &Comm) -> Result<Direct, Failure> {
        let stream = comm.cuda_stream().ok_or("the backend is not NCCL")?.clone();
        let mut direct = Direct { nccl: &nccl_sys::load()?.functions, raw: std::ptr::null_mut(), stream };
        let (mut id, size, rank) = (UniqueId([0; 128]), comm.size() as i32, comm.rank() as i32);
        // SAFETY: the pointer is to a local.
        direct.settle(unsafe { (direct.nccl.GetUniqueId)(&mut id) });
        comm.broadcast(&mut id.0, 0)?;
        // SAFETY: as above.
        let status = unsafe {
            (direct.nccl.CommInitRankConfig)(&mut direct.raw, size, id, rank, &mut Config::new(true))
        };
        direct.settle(status);
        Ok(direct)
    }

    fn settle(&self, mut status: nccl_sys::Status) {
        while status == IN_PROGRESS {
            // SAFETY: the communicator is alive.
            unsafe { (self.nccl.CommGetAsyncError)(self.raw, &mut status) };
        }
        assert_eq!(status, SUCCESS);
    }

    fn sum(&self, input: &DeviceBuffer<f32>, output: &mut DeviceBuffer<f32>) {
        let (from, to, stream) =
            (input.span().ptr.cast(), output.span().ptr.cast(), self.stream.cu_stream().cast());
        // SAFETY: the callers keep the buffers until the stream is done.
        self.settle(unsafe {
            (self.nccl.AllReduce)(from, to, input.len(), nccl_sys::FLOAT32, nccl_sys::SUM, self.raw, stream)
        });
    }
}

/// Runs the `N` sides in turn, and prints each one's median time for one of its `calls`: on the host, and until done.
fn row<const N: usize>(
    comm: &Comm,
    (name, calls): (&str, usize),
    sides: [&str; N],
    mut call: impl FnMut(usize) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let rounds = if comm.size() == 1 && name != "split" { 201 } else { 7 };
    let mut times = [const { (Vec::new(), Vec::new()) }; N];
    for side in (0..N * rounds).map(|round| round % N) {
        comm.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call(side))?;
        times[side].0.push(start.elapsed().as_secs_f64() * 1e6 / calls as f64);
        comm.cuda_stream().ok_or("the backend is not NCCL")?.synchronize()?;
        times[side].1.push(start.elapsed().as_secs_f64() * 1e6 / calls as f64);
    }
    for (side, (host, done)) in sides.into_iter().zip(times).filter(|_| comm.rank() == 0) {
        println!(
            "{} ranks, {name}, {side}: {:.2} us on the host, {:.1} until done",
            comm.size(),
            median(host),
            median(done)
        );
    }
    Ok(())
}

fn all_reduces(comm: &Comm, direct: &Direct, count: usize) -> Result<(), Failure> {
    let (input, mut output) = (comm.alloc_device::<f32>(count)?, comm.alloc_device::<f32>(count)?);
    let (name, event) = (format!("{} B", 4 * count), direct.stream.context().new_event(None)?);
    let calls = if comm.size() > 1 && count > 1 << 20 { 10 } else { BATCH };
    row(comm, (&name, calls), ["ours", "direct"], |side| {
        if side == 0 {
            return Ok(comm.all_reduce(&input, &mut output, ReduceOp::Sum)?);
        }
        direct.sum(&input, &mut output);
        // rankwise asks whether it is being captured, and records an event, for each call.
        Ok(direct.stream.capture_status().and_then(|_| event.record(&direct.stream))?)
    })?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    row(comm, (&format!("{name} one at a time"), 1), ["synchronize", "wait", "await", "direct"], |side| {
        let output = &mut output;
        match side {
            0 => comm.all_reduce(&input, output, ReduceOp::Sum).and_then(|()| comm.synchronize())?,
            1 => comm.scope(|start| start.all_reduce(&input, output, ReduceOp::Sum).wait().map(drop))?,
            2 => comm
                .scope(|start| runtime.block_on(start.all_reduce(&input, output, ReduceOp::Sum)).map(drop))?,
            _ => {
                direct.sum(&input, output);
                direct.stream.synchronize()?;
            }
        }
        Ok(())
    })
}

fn plans(comm: &Comm) -> Result<(), Failure> {
    let step = |comm: &Comm, [input, output]: &mut [_; 2]| {
        (0..100).try_for_each(|_| comm.all_reduce(input, output, ReduceOp::Sum))
    };
    let buffers = || Ok::<_, Failure>([comm.alloc_device::<f32>(16)?, comm.alloc_device::<f32>(16)?]);
    let (mut plan, mut own) = (Plan::build(comm, buffers()?, step)?, buffers()?);
    row(comm, ("100 all-reduces", 1), ["a plan", "one by one"], |side| {
        Ok(if side == 0 { plan.replay() } else { step(comm, &mut own) }?)
    })
}

fn splits(comm: &Comm, direct: &Direct) -> Result<(), Failure> {
    let (split, mut children) = (direct.nccl.CommSplit.ok_or("this NCCL cannot split")?, Vec::new());
    // The children live on, so that only their making is timed.
    row(comm, ("split", 1), ["ours", "direct"], |side| {
        if side == 0 {
            return Ok(comm.split(Some(0), 0).map(|child| children.push(child))?);
        }
        // SAFETY: the slot is never freed, and a null configuration is the parent's.
        let status = unsafe { split(direct.raw, 0, 0, Box::into_raw(Box::default()), std::ptr::null_mut()) };
        // In the non-blocking mode, a split reports success before it is done.
        direct.settle(if status == SUCCESS { IN_PROGRESS } else { status });
        Ok(())
    })
}

fn main() -> Result<(), Failure> {
    let start = Instant::now();
    let (comm, started) = (rankwise::init()?, start.elapsed());
    let direct = Direct::new(&comm)?;
    if comm.rank() == 0 {
        println!(
            "{} ranks: init takes {started:.2?}, and a second communicator, directly, {:.2?}",
            comm.size(),
            start.elapsed() - started
        );
    }
    [16, 16 << 20].into_iter().try_for_each(|count| all_reduces(&comm, &direct, count))?;
    plans(&comm).and_then(|()| splits(&comm, &direct))?;
    Ok(comm.close()?)
}
