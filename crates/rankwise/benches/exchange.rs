//! Messages and the sparse all-to-all. Under `rankwise run -n 2` it measures that backend; alone, how the
//! cost of an exchange grows with the size of a simulated job.

mod timing;

use std::sync::Arc;

use rankwise::exchange::{Exchange, Message, SparseAllToAll};
use rankwise::sim::Sim;
use rankwise::{Buffer, Comm, Failure};
use timing::{halo, slowest, small, together};

fn pass(comm: &Comm, message: Message) -> rankwise::Result<()> {
    if comm.rank() == 0 { comm.send_message(message, 1) } else { comm.recv_message(0).map(drop) }
}

fn frames(
    comm: &Comm,
    memory: &str,
    data: impl Buffer<Elem = u8> + Send + Sync + 'static,
    bytes: usize,
) -> Result<(), Failure> {
    let (data, mut landing) = (Arc::new(data), vec![0u8; bytes]);
    let plain = slowest(comm, 31, |_| {
        together(comm, || if comm.rank() == 0 { comm.send(&data, 1) } else { comm.recv(&mut landing, 0) })
    })?;
    let framed = slowest(comm, 31, |_| {
        let message = Message::new(vec![0; 8]).with_frame(data.clone());
        together(comm, || pass(comm, message))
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

fn on_two_ranks(comm: &Comm) -> Result<(), Failure> {
    for bytes in [4 << 20, 64 << 20] {
        frames(comm, "plain", vec![1; bytes], bytes)?;
        frames(comm, "alloc", comm.alloc(bytes)?, bytes)?;
    }
    let other = [1 - comm.rank()];
    let singly = slowest(comm, 11, |_| together(comm, || (0..10_000).try_for_each(|_| pass(comm, small()))))?;
    let batched = slowest(comm, 11, |_| {
        together(comm, || halo(&SparseAllToAll::new(comm, &other, &other)?, &other, 100_000, small))
    })?;
    if comm.rank() == 0 {
        let (batched, singly) = (0.1 / batched, 0.01 / singly);
        println!(
            "million 64-byte messages a second: {batched:.1} each way in an exchange, {singly:.2} one by one"
        );
    }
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
            Ok(slowest(&comm, 3, |_| {
                let exchange = SparseAllToAll::new(&comm, &ring, &ring)?;
                together(&comm, || halo(&exchange, &ring, 100, small))
            })?)
        });
        let transfers = outcome.calls(0).filter(|call| call.op.is_transfer()).count() / 3;
        println!(
            "{size} ranks: {transfers} transfers and {:.0} us a rank for a halo of 100 messages",
            outcome.into_result()?[0] * 1e6 / size as f64
        );
    }
    Ok(())
}
