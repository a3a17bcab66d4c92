//! Every feature through each interface, at sizes that nothing was tuned for. Run it on 2 ranks under
//! `rankwise run`, or alone for the simulator. It prints `name bytes microseconds`, as `bench/width.c` does for MPI.

mod timing;

use rankwise::exchange::{Exchange, Message, Plan, SparseAllToAll, StartExchange};
use rankwise::extend::Wrapper;
use rankwise::sim::Sim;
use rankwise::{Comm, Failure, ReduceOp, Result};
use timing::{halo, slowest, small, together};

const SIZES: [usize; 3] = [160, 48_000, 9_600_000];

struct Nothing;

impl Wrapper for Nothing {}

/// Prints the time of `work` on fresh input.
fn row(
    comm: &Comm,
    name: &str,
    bytes: usize,
    mut work: impl FnMut(&mut [f64], &mut [f64]) -> Result<()>,
) -> Result<()> {
    if std::env::args().skip(1).any(|word| !word.starts_with('-') && !name.contains(&word)) {
        return Ok(());
    }
    let (mut input, mut output) = (vec![0.0; bytes / 8], vec![0.0; bytes / 8]);
    let time = slowest(comm, ((64 << 20) / bytes.max(1)).clamp(9, 301), |round| {
        input.fill(round as f64);
        together(comm, || work(&mut input, &mut output))
    })?;
    (comm.rank() == 0).then(|| println!("{name} {bytes} {:.3}", time * 1e6));
    Ok(())
}

fn contract(comm: &Comm, bytes: usize) -> Result<()> {
    let (half, other) = (bytes / 16, 1 - comm.rank());
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("it needs nothing");
    macro_rules! rows {
        ($($name:literal |$on:ident, $input:pat_param, $output:pat_param| $call:expr;)*) => {$(
            row(comm, $name, bytes, |$input, $output| { let $on = comm; $call })?;
            row(comm, concat!($name, ",wait"), bytes, |$input, $output| comm.scope(|$on| $call.wait().map(drop)))?;
            row(comm, concat!($name, ",await"), bytes, |$input, $output| {
                comm.scope(|$on| runtime.block_on($call).map(drop))
            })?;
        )*};
    }
    rows! {
        "all_reduce" |on, input, output| on.all_reduce(input, output, ReduceOp::Max);
        "reduce" |on, input, output| on.reduce(input, output, ReduceOp::Max, 1);
        "reduce_scatter" |on, input, output| on.reduce_scatter(input, &mut output[..half], ReduceOp::Max);
        "broadcast" |on, input, _| on.broadcast(input, 1);
        "all_gather" |on, input, output| on.all_gather(&input[..half], output);
        "all_gather_v" |on, input, output| on.all_gather_v(&input[..half], output, &[half; 2]);
        "gather" |on, input, output| on.gather(&input[..half], output, 1);
        "scatter" |on, input, output| on.scatter(input, &mut output[..half], 1);
        "all_to_all" |on, input, output| on.all_to_all(input, output);
        "all_to_all_v" |on, input, output| on.all_to_all_v(input, output, &[half; 2], &[half; 2]);
        "send_recv" |on, input, output| on.send_recv(input, other, output, other);
    }
    row(
        comm,
        "send",
        bytes,
        |input, output| if other == 1 { comm.send(input, 1) } else { comm.recv(output, 0) },
    )?;
    row(comm, "group_of_10", bytes, |input, output| {
        let parts = input.chunks(bytes / 80).zip(output.chunks_mut(bytes / 80));
        comm.group(|group| parts.for_each(|(input, output)| group.all_reduce(input, output, ReduceOp::Max)))
    })?;
    row(comm, "all_reduce,label", bytes, |input, output| {
        comm.label("grads").all_reduce(input, output, ReduceOp::Max)
    })?;
    let wrapped = comm.wrap(Nothing);
    row(comm, "all_reduce,wrapper", bytes, |input, output| wrapped.all_reduce(input, output, ReduceOp::Max))?;
    row(comm, "alloc", bytes, |_, _| comm.alloc::<u8>(bytes).map(|mut buffer| buffer.fill(1)))
}

fn exchanges(comm: &Comm, bytes: usize) -> Result<()> {
    let (other, value) = (1 - comm.rank(), vec![0.1f64; bytes / 8]);
    let message = Message::new(vec![0; 8]).with_frame(value.clone());
    row(comm, "message", bytes, |_, _| match other {
        1 => comm.send_message(message.clone(), 1),
        _ => comm.recv_message(0).map(drop),
    })?;
    row(comm, "message,wait", bytes, |_, _| match other {
        1 => comm.start().send_message(message.clone(), 1).wait(),
        _ => comm.start().recv_message(0).wait().map(drop),
    })?;
    row(comm, "sparse", bytes, |_, _| {
        halo(&SparseAllToAll::new(comm, &[other], &[other])?, &[other], 1, || message.clone())
    })?;
    row(comm, "broadcast_value", bytes, |_, _| comm.broadcast_value(Some(&value), 1).map(drop))?;
    row(comm, "all_gather_value", bytes, |_, _| comm.all_gather_value(&value).map(drop))?;
    let mut plan = Plan::build(comm, value, move |comm, value| {
        value.chunks_mut(bytes / 80).try_for_each(|part| comm.all_reduce_in_place(part, ReduceOp::Max))
    })?;
    row(comm, "group_of_10,plan", bytes, |_, _| plan.replay())
}

fn all(comm: Comm) -> Result<(), Failure> {
    for bytes in SIZES {
        contract(&comm, bytes).and_then(|()| exchanges(&comm, bytes))?;
    }
    row(&comm, "barrier", 0, |_, _| comm.barrier())?;
    row(&comm, "split", 0, |_, _| comm.split(Some(0), comm.rank()).map(drop))?;
    let other = [1 - comm.rank()];
    row(&comm, "halo", 0, |_, _| halo(&SparseAllToAll::new(&comm, &other, &other)?, &other, 1000, small))?;
    Ok(comm.close()?)
}

fn main() -> Result<(), Failure> {
    match rankwise::init()? {
        // For timing a job's start and end from outside.
        comm if std::env::args().any(|word| word == "start") => Ok(comm.close()?),
        comm if comm.size() == 2 => all(comm),
        _ => Ok(Sim::new(2).run(all).map(drop)?),
    }
}
