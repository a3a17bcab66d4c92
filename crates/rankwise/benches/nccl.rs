//! rankwise beside NCCL called directly, in one run. Start it under `rankwise run`, with
//! `NCCL_COMM_BLOCKING=0` for NCCL's non-blocking mode.
#![allow(unsafe_code)]

mod timing;

use std::time::Instant;

use nccl_sys::{Config, IN_PROGRESS, SUCCESS, UniqueId};
use rankwise::exchange::Plan;
use rankwise::{Failure, ReduceOp};
use timing::median;

/// The calls of one batch: few enough that no queue fills, so that their time is the host's.
const BATCH: usize = 40;

fn main() -> Result<(), Failure> {
    let (comm, nccl) = (rankwise::init()?, &nccl_sys::load()?.functions);
    let stream = comm.cuda_stream().ok_or("the backend is not NCCL")?;
    let (mut id, mut raw, event) =
        (UniqueId([0; 128]), std::ptr::null_mut(), stream.context().new_event(None)?);
    let settle = |raw, mut status| {
        while status == IN_PROGRESS {
            // SAFETY: the communicator is alive.
            unsafe { (nccl.CommGetAsyncError)(raw, &mut status) };
        }
        assert_eq!(status, SUCCESS);
    };
    // SAFETY: the pointers are to locals.
    settle(raw, unsafe { (nccl.GetUniqueId)(&mut id) });
    comm.broadcast(&mut id.0, 0)?;
    // SAFETY: as above.
    let status = unsafe {
        (nccl.CommInitRankConfig)(
            &mut raw,
            comm.size() as i32,
            id,
            comm.rank() as i32,
            &mut Config::new(true),
        )
    };
    settle(raw, status);

    let rounds = if comm.size() == 1 { 201 } else { 7 };
    for (count, calls) in [(16, BATCH), (16 << 20, 3)] {
        let (input, mut output) = (comm.alloc_device::<f32>(count)?, comm.alloc_device::<f32>(count)?);
        let (from, to) = (input.span().ptr.cast(), output.span().ptr.cast());
        let mut times = [const { Vec::new() }; 4];
        for side in (0..2 * rounds).map(|round| round % 2) {
            comm.barrier()?;
            let start = Instant::now();
            for _ in 0..calls {
                if side == 0 {
                    comm.all_reduce(&input, &mut output, ReduceOp::Sum)?;
                    continue;
                }
                // SAFETY: the buffers outlive the stream's work.
                settle(raw, unsafe {
                    (nccl.AllReduce)(
                        from,
                        to,
                        count,
                        nccl_sys::FLOAT32,
                        nccl_sys::SUM,
                        raw,
                        stream.cu_stream().cast(),
                    )
                });
                // rankwise asks whether it is being captured, and records an event, for each call.
                stream.capture_status().and_then(|_| event.record(stream))?;
            }
            times[side].push(start.elapsed().as_secs_f64() * 1e6 / calls as f64);
            stream.synchronize()?;
            times[2 + side].push(start.elapsed().as_secs_f64() * 1e6 / calls as f64);
        }
        let [host, direct_host, whole, direct_whole] = times.map(median);
        if comm.rank() == 0 {
            println!(
                "{} ranks, {} B: host {host:.2} us, directly {direct_host:.2}; done in {whole:.1} us, directly {direct_whole:.1}",
                comm.size(),
                4 * count
            );
        }
    }

    let step = |comm: &rankwise::Comm, [input, output]: &mut [_; 2]| {
        (0..100).try_for_each(|_| comm.all_reduce(input, output, ReduceOp::Sum))
    };
    let buffers = || Ok::<_, Failure>([comm.alloc_device::<f32>(16)?, comm.alloc_device::<f32>(16)?]);
    let (mut plan, mut own, mut times) =
        (Plan::build(&comm, buffers()?, step)?, buffers()?, [const { Vec::new() }; 4]);
    for side in (0..2 * rounds).map(|round| round % 2) {
        comm.barrier()?;
        let start = Instant::now();
        if side == 0 { plan.replay() } else { step(&comm, &mut own) }?;
        times[side].push(start.elapsed().as_secs_f64() * 1e6);
        comm.synchronize()?;
        times[2 + side].push(start.elapsed().as_secs_f64() * 1e6);
    }
    let [host, single_host, whole, single_whole] = times.map(median);
    if comm.rank() == 0 {
        println!(
            "a plan of 100 all-reduces: host {host:.0} us, one by one {single_host:.0}; done in {whole:.0} us, one by one {single_whole:.0}"
        );
    }
    drop(plan);
    Ok(comm.close()?)
}
