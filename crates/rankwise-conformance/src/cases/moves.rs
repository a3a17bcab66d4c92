//! Collectives that only move data.

use std::fmt::Debug;

use rankwise_core::{Comm, Pod, ReduceOp, bf16};

use super::{COUNTS, reductions};
use crate::Checked;
use crate::memory::{On, blank, memories};
use crate::sample::{bits, for_each_type, same};

/// The block that rank `from` has for rank `to`.
pub(super) fn block<T: Pod>(from: usize, to: usize, count: usize) -> Vec<T> {
    let mut data = bytemuck::zeroed_vec(count);
    for (index, bytes) in bytemuck::cast_slice_mut::<T, u8>(&mut data).chunks_mut(8).enumerate() {
        bytes.copy_from_slice(&bits(from << 20 | to, index).to_le_bytes()[..bytes.len()]);
    }
    data
}

fn joined<T: Pod>(size: usize, block: impl Fn(usize) -> Vec<T>) -> Vec<T> {
    (0..size).flat_map(block).collect()
}

fn rooted<T: Pod + Debug>(on: On<'_>, count: usize, root: usize) -> Checked {
    let (comm, rank, size) = (on.comm, on.comm.rank(), on.comm.size());
    let check = |call: &str, got, expected: &[T]| {
        same(&on.name::<T>(&format!("{call} with root {root}"), count), &on.get(got)?, expected)
    };
    let on_root = |data: Vec<T>| if rank == root { data } else { Vec::new() };
    let (mine, roots) = (block::<T>(rank, 0, count), block::<T>(root, 0, count));
    let only_mine = joined(size, |member| if member == rank { mine.clone() } else { blank(count) });

    let (mut broadcast, mut into) = (on.put(&mine)?, on.blank(count)?);
    comm.broadcast(&mut broadcast, root)?;
    comm.broadcast_into(&on.put(&on_root(mine.clone()))?, &mut into, root)?;
    check("broadcast", &broadcast, &roots)?;
    check("broadcast_into", &into, &roots)?;

    let all = joined(size, |member| block::<T>(member, 0, count));
    let (mut gather, mut gather_in_place) = (on.put(&on_root(blank(count * size)))?, on.put(&only_mine)?);
    comm.gather(&on.put(&mine)?, &mut gather, root)?;
    comm.gather_in_place(&mut gather_in_place, root)?;
    check("gather", &gather, &on_root(all.clone()))?;
    check("gather_in_place", &gather_in_place, if rank == root { &all } else { &only_mine })?;

    let mut scatter = on.blank(count)?;
    let mut scatter_in_place = on.put(&if rank == root { all.clone() } else { blank(count * size) })?;
    comm.scatter(&on.put(&on_root(all.clone()))?, &mut scatter, root)?;
    comm.scatter_in_place(&mut scatter_in_place, root)?;
    check("scatter", &scatter, &mine)?;
    check("scatter_in_place", &scatter_in_place, if rank == root { &all } else { &only_mine })
}

fn unrooted<T: Pod + Debug>(on: On<'_>, count: usize) -> Checked {
    let (comm, rank, size) = (on.comm, on.comm.rank(), on.comm.size());
    let (all, mut output) = (joined(size, |member| block::<T>(member, 0, count)), on.blank(count * size)?);
    comm.all_gather(&on.put(&block::<T>(rank, 0, count))?, &mut output)?;
    same(&on.name::<T>("all_gather", count), &on.get(&output)?, &all)?;

    let mut buffer =
        on.put(&joined(
            size,
            |member| if member == rank { block::<T>(rank, 0, count) } else { blank(count) },
        ))?;
    comm.all_gather_in_place(&mut buffer)?;
    same(&on.name::<T>("all_gather_in_place", count), &on.get(&buffer)?, &all)?;

    comm.all_to_all(&on.put(&joined(size, |to| block::<T>(rank, to + 1, count)))?, &mut output)?;
    same(
        &on.name::<T>("all_to_all", count),
        &on.get(&output)?,
        &joined(size, |from| block(from, rank + 1, count)),
    )
}

/// Blocks of up to three times `unit`. With several ranks, rank 1 receives nothing.
fn uneven<T: Pod + Debug>(on: On<'_>, unit: usize) -> Checked {
    let (comm, rank, size) = (on.comm, on.comm.rank(), on.comm.size());
    let count = |from: usize, to: usize| if to == 1 { 0 } else { (from + 2 * to + 1) % 4 * unit };
    let (send, recv): (Vec<_>, Vec<_>) = (0..size).map(|peer| (count(rank, peer), count(peer, rank))).unzip();
    let mut output = on.blank(recv.iter().sum())?;
    comm.all_to_all_v(
        &on.put(&joined(size, |to| block::<T>(rank, to, send[to])))?,
        &mut output,
        &send,
        &recv,
    )?;
    same(
        &on.name::<T>("all_to_all_v", unit),
        &on.get(&output)?,
        &joined(size, |from| block(from, rank, recv[from])),
    )?;

    let counts: Vec<_> = (0..size).map(|member| count(member, 0)).collect();
    let mut output = on.blank(counts.iter().sum())?;
    comm.all_gather_v(&on.put(&block::<T>(rank, 0, counts[rank]))?, &mut output, &counts)?;
    same(
        &on.name::<T>("all_gather_v", unit),
        &on.get(&output)?,
        &joined(size, |from| block(from, 0, counts[from])),
    )
}

pub(crate) fn blocks_move_to_where_they_belong(comm: Comm) -> Checked {
    fn check<T: Pod + Debug>(on: On<'_>) -> Checked {
        rooted::<T>(on, COUNTS[2], size_of::<T>() % on.comm.size())?;
        unrooted::<T>(on, COUNTS[2])
    }
    for on in memories(&comm) {
        for_each_type!(check(on));
        check::<u16>(on)?;
        check::<[u8; 3]>(on)?;
        COUNTS[..2]
            .iter()
            .try_for_each(|&count| rooted::<f32>(on, count, 0).and_then(|()| unrooted::<f32>(on, count)))?;
        (0..comm.size()).try_for_each(|root| rooted::<i32>(on, 3, root))?;
    }
    Ok(())
}

pub(crate) fn uneven_blocks_move_to_where_they_belong(comm: Comm) -> Checked {
    for on in memories(&comm) {
        for_each_type!(uneven(on, 5));
        COUNTS.into_iter().try_for_each(|unit| uneven::<[u16; 3]>(on, unit))?;
    }
    Ok(())
}

/// Sizes on both sides of where backends change their algorithm.
pub(crate) fn large_buffers_arrive_whole(comm: Comm) -> Checked {
    let last = comm.size() - 1;
    for on in memories(&comm) {
        for count in [3_001, 50_021, 600_011] {
            let block = count / comm.size();
            reductions::all_reduce::<u32>(on, count, ReduceOp::Sum)?;
            reductions::reduce::<i32>(on, count, ReduceOp::Max, last)?;
            reductions::reduce_scatter::<u32>(on, block, ReduceOp::Sum)?;
            rooted::<u32>(on, block, last)?;
            unrooted::<u32>(on, block)?;
            uneven::<u32>(on, block)?;
            super::order::ring(on, count)?;
        }
        reductions::all_reduce::<bf16>(on, 100_003, ReduceOp::Avg)?;
    }
    Ok(())
}
