//! Messages and the sparse all-to-all. Under `rankwise run -n 2` it measures that backend; alone, how the
//! cost of an exchange grows with the size of a simulated job.

mod timing;

use std::sync::Arc;
use std::time::Instant;

use rankwise::exchange::{Exchange, Message, SparseAllToAll};
use rankwise::sim::Sim;
use rankwise::{Buffer, Comm, Failure};
use timing::median;

/// The median seconds of `work`, on the slowest rank, after `prepare`.
fn time<P>(
    comm: &Comm,
    rounds: usize,
    prepare: impl Fn() -> rankwise::Result<P>,
    mut work: impl FnMut(P) -> rankwise::Result<()>,
) -> Result<f64, Failure> {
    let mut times = Vec::new();
    for _ in 0..rounds {
        let prepared = prepare()?;
        comm.barrier()?;
        let start = Instant::now();
        work(prepared)?;
        times.push(start.elapsed().as_secs_f64());
    }
    comm.all_reduce_in_place(&mut times, rankwise::ReduceOp::Max)?;
    Ok(median(times))
}

fn frames(
    comm: &Comm,
    memory: &str,
    data: impl Buffer<Elem = u8> + Send + Sync + 'static,
    bytes: usize,
) -> Result<(), Failure> {
    let (data, mut landing) = (Arc::new(data), vec![0u8; bytes]);
    let plain = time(
        comm,
        31,
        || Ok(()),
        |()| if comm.rank() == 0 { comm.send(&data, 1) } else { comm.recv(&mut landing, 0) },
    )?;
    let message = || Ok(Message::new(vec![0; 8]).with_frame(data.clone()));
    let framed = time(comm, 31, message, |message| {
        if comm.rank() == 0 { comm.send_message(message, 1) } else { comm.recv_message(0).map(drop) }
    })?;
    (comm.rank() == 0).then(|| {
        println!(
            "a frame of {} MiB in {memory} memory moves at {:.0}% of send and recv",
            bytes >> 20,
            100.0 * plain / framed
        )
    });
    Ok(())
}

/// Sends `count` messages of 64 bytes to each of `neighbours`, and takes in as many.
fn halo(exchange: &SparseAllToAll, neighbours: &[usize], count: usize) -> rankwise::Result<()> {
    neighbours.iter().try_for_each(|&peer| {
        (0..count).try_for_each(|number| exchange.insert(peer, Message::new(vec![number as u8; 64])))
    })?;
    exchange.insert_finished()?;
    exchange.wait()?;
    for &peer in neighbours {
        let messages = exchange.extract(peer)?;
        assert!(messages.len() == count && messages[count - 1].metadata() == [(count - 1) as u8; 64]);
    }
    Ok(())
}

fn on_two_ranks(comm: &Comm) -> Result<(), Failure> {
    for bytes in [4 << 20, 64 << 20] {
        frames(comm, "plain", vec![1; bytes], bytes)?;
        frames(comm, "alloc", comm.alloc(bytes)?, bytes)?;
    }
    let (other, say) = ([1 - comm.rank()], |text: String| (comm.rank() == 0).then(|| println!("{text}")));
    let one = |()| {
        if comm.rank() == 0 {
            comm.send_message(Message::new(vec![0; 64]), 1)
        } else {
            comm.recv_message(0).map(drop)
        }
    };
    let singly = time(comm, 11, || Ok(()), |()| [(); 10_000].into_iter().try_for_each(one))? / 1e4;
    let exchanged = |count, rounds| {
        time(comm, rounds, || Ok(()), |()| halo(&SparseAllToAll::new(comm, &other, &other)?, &other, count))
    };
    let (batched, halo) = (exchanged(100_000, 11)? / 1e5, exchanged(1000, 501)?);
    say(format!(
        "million 64-byte messages a second: {:.1} each way in an exchange, {:.2} one by one",
        1e-6 / batched,
        1e-6 / singly
    ));
    say(format!("halo 64 {:.3}", halo * 1e6));
    Ok(comm.close()?)
}

fn main() -> Result<(), Failure> {
    let comm = rankwise::init()?;
    if comm.size() == 2 {
        return on_two_ranks(&comm);
    }
    for size in [8, 4096] {
        let outcome = Sim::new(size).record(|comm| {
            let ring = [(comm.rank() + 1) % size, (comm.rank() + size - 1) % size];
            time(
                &comm,
                3,
                || SparseAllToAll::new(&comm, &ring, &ring),
                |exchange| halo(&exchange, &ring, 100),
            )
        });
        let transfers = outcome.calls(0).filter(|call| call.op.is_transfer()).count() / 3;
        println!(
            "{size} ranks: {transfers} transfers and {:.0} us a rank for a halo of 100 messages",
            outcome.into_result()?[0] * 1e6 / size as f64
        );
    }
    Ok(())
}
