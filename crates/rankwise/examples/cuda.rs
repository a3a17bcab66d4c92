//! cudarc's buffers on the program's own stream, and a call in the program's own graph.
//! Run it with `rankwise run -n GPUS -- target/release/examples/cuda`.

use rankwise::cudarc::driver::CudaContext;
use rankwise::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use rankwise::{Failure, Init, ReduceOp};

fn main() -> Result<(), Failure> {
    // Without a stream of its own, a program calls `rankwise::init()` and asks `comm.cuda_stream()`.
    rankwise::probe(rankwise::Backend::Nccl)?;
    let local_rank: usize = std::env::var("LOCAL_RANK").map_or(Ok(0), |rank| rank.parse())?;
    let stream = CudaContext::new(local_rank % CudaContext::device_count()?.max(1) as usize)?.new_stream()?;
    let comm = Init::new().cuda_stream(stream.clone()).connect()?;

    // Slices and views are buffers. The call is on the stream, after your kernels and before your next.
    let mut grads = stream.clone_htod(&[1u32; 4])?;
    comm.all_reduce_in_place(&mut grads.slice_mut(..2), ReduceOp::Sum)?;
    comm.synchronize()?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    comm.all_reduce_in_place(&mut grads, ReduceOp::Sum)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;
    graph.launch()?;

    let (sums, size) = (comm.to_host(&grads)?, comm.size() as u32);
    assert_eq!(sums, [size * size, size * size, size, size]);
    println!("rank {} has {sums:?}", comm.rank());
    drop(graph);
    Ok(comm.close()?)
}
