//! Alone: eight simulated ranks on one GPU, beside its copy. Under `rankwise run -n 2`: a table from one
//! process's GPU memory to the other's.

mod timing;

use std::time::Instant;

use rankwise::exchange::{Exchange, Frame, Message};
use rankwise::sim::Sim;
use rankwise::{Comm, Failure, ReduceOp};
use timing::median;

/// The mean seconds of `work` over `calls`, until the device is done: the median of several rounds.
fn time(comm: &Comm, calls: usize, mut work: impl FnMut() -> Result<(), Failure>) -> Result<f64, Failure> {
    let round = |_| {
        comm.barrier().and_then(|()| comm.synchronize())?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| work())?;
        comm.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / calls as f64)
    };
    (0..9).map(round).collect::<Result<_, _>>().map(median)
}

fn table(comm: &Comm) -> Result<(), Failure> {
    let stream = comm.cuda_stream().ok_or("the backend is not NCCL")?;
    let columns =
        [512, 256, 128, 64, 64].map(|mebibytes| stream.alloc_zeros::<u8>(mebibytes << 20).map(Frame::new));
    let table = columns.into_iter().try_fold(Message::new(vec![0; 300]), |table, column| {
        column.map(|column| table.with_frame(column))
    })?;
    let seconds = time(comm, 10, || {
        Ok(if comm.rank() == 0 {
            comm.send_message(table.clone(), 1)
        } else {
            comm.recv_message(0).map(drop)
        }?)
    })?;
    println!(
        "rank {}: a table of 1 GiB at {:.0} GB/s; {:?}",
        comm.rank(),
        f64::from(1 << 30) / seconds / 1e9,
        comm.device().map(|device| device.traffic())
    );
    Ok(comm.close()?)
}

fn main() -> Result<(), Failure> {
    if std::env::var_os("RANK").is_some() {
        return table(&rankwise::init()?);
    }
    let copy = Sim::new(1).on_gpu(0).run(|comm| {
        let stream = comm.cuda_stream().ok_or("there is no stream")?;
        let (from, mut to) = (stream.alloc_zeros::<u8>(2 << 30)?, stream.alloc_zeros::<u8>(2 << 30)?);
        time(&comm, 10, || Ok(stream.memcpy_dtod(&from, &mut to)?))
    })?[0];
    for (bytes, calls) in [(1 << 10, 1000), (256 << 20, 10)] {
        let seconds = Sim::new(8).on_gpu(0).run(|comm| {
            let mut data = comm.to_device(&vec![1.0f32; bytes / 4])?;
            time(&comm, calls, || Ok(comm.all_reduce_in_place(&mut data, ReduceOp::Avg)?))
        })?[0];
        let share = (8 * bytes) as f64 / seconds / (2f64.powi(31) / copy);
        println!(
            "8 ranks, {bytes} B: {:.1} us, {:.0}% of the copy's {:.0} GB/s",
            seconds * 1e6,
            100.0 * share,
            2f64.powi(32) / copy / 1e9
        );
    }
    Ok(())
}
