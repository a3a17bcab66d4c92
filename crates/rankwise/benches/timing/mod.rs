//! What the benchmarks share.
#![allow(dead_code, reason = "each uses a part")]

use std::time::{Duration, Instant};

use rankwise::exchange::{Message, SparseAllToAll};
use rankwise::{Comm, ReduceOp, Result};

/// The middle of `values`, which a noisy machine disturbs least.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The time of `work`, after a barrier.
pub fn together(comm: &Comm, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    comm.barrier()?;
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

/// The median seconds that `round` gives on the slowest rank.
pub fn slowest(comm: &Comm, rounds: usize, round: impl FnMut(usize) -> Result<Duration>) -> Result<f64> {
    let mut times = (0..rounds).map(round).map(|time| Ok(time?.as_secs_f64())).collect::<Result<Vec<_>>>()?;
    comm.all_reduce_in_place(&mut times, ReduceOp::Max).map(|()| median(times))
}

/// Sends each of `neighbours` the `count` messages that `message` makes, and takes in as many.
pub fn halo(
    exchange: &SparseAllToAll,
    neighbours: &[usize],
    count: usize,
    message: impl Fn() -> Message,
) -> Result<()> {
    neighbours.iter().try_for_each(|&peer| (0..count).try_for_each(|_| exchange.insert(peer, message())))?;
    exchange.insert_finished()?;
    exchange.wait()?;
    neighbours
        .iter()
        .try_for_each(|&peer| exchange.extract(peer).map(|messages| assert_eq!(messages.len(), count)))
}

/// A message of 64 bytes.
pub fn small() -> Message {
    Message::new(vec![1; 64])
}
