//! The cases, by the kind of rule.

mod exchanges;
mod failures;
mod moves;
mod order;
mod reductions;

pub(crate) use exchanges::*;
pub(crate) use failures::*;
pub(crate) use moves::*;
pub(crate) use order::*;
use rankwise_core::{Comm, Failure, ReduceOp};
pub(crate) use reductions::*;

use crate::Checked;
use crate::memory::memories;

/// No element, one, and an odd number that fills vectors and leaves a tail.
const COUNTS: [usize; 3] = [0, 1, 131];

/// Fails with `what` unless `holds`.
#[track_caller]
fn ensure(holds: bool, what: impl std::fmt::Display) -> Checked {
    if holds { Ok(()) } else { Err(what.into()) }
}

/// A communicator of the same members, which a case may break.
fn duplicate(comm: &Comm) -> Result<Comm, Failure> {
    Ok(comm.split(Some(0), 0)?.ok_or("split gave no communicator for a colour")?)
}

/// Checks an all-reduce and a broadcast of more than 2^31 elements. It is no part of the suite, since it
/// takes up to 6 GiB on each rank.
pub fn huge(comm: Comm) -> Checked {
    const LEN: usize = (1 << 31) + 4099;
    let marks = [0, 1 << 30, (1 << 31) - 1, 1 << 31, LEN - 1];
    let sum = (1..=comm.size()).fold(0u8, |sum, rank| sum.wrapping_add(rank as u8));
    for on in memories(&comm) {
        let mut data = vec![0u8; LEN];
        marks.iter().for_each(|&at| data[at] = comm.rank() as u8 + 1);
        let mut buffer = on.put(&std::mem::take(&mut data))?;
        comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum)?;
        if comm.rank() != 0 {
            ensure(on.get(&buffer)?[LEN - 1] == sum, on.name::<u8>("all_reduce", LEN))?;
            buffer = on.put(&vec![0; LEN])?;
        }
        comm.broadcast(&mut buffer, 0)?;
        let got = on.get(&buffer)?;
        let right = marks.iter().all(|&at| got[at] == sum)
            && got.iter().filter(|&&byte| byte != 0).count() <= marks.len();
        ensure(right, on.name::<u8>("all_reduce and broadcast", LEN))?;
    }
    Ok(())
}
