//! Transfers, groups, non-blocking calls and subgroups.

use std::time::{Duration, Instant};

use rankwise_core::wait::block_on;
use rankwise_core::{Comm, ReduceOp};

use super::moves::block;
use super::{COUNTS, duplicate, ensure};
use crate::Checked;
use crate::memory::{On, memories};
use crate::sample::same;

fn neighbours(comm: &Comm) -> (usize, usize) {
    ((comm.rank() + comm.size() - 1) % comm.size(), (comm.rank() + 1) % comm.size())
}

pub(super) fn ring(on: On<'_>, count: usize) -> Checked {
    let (rank, (left, right), mut output) = (on.comm.rank(), neighbours(on.comm), on.blank::<u32>(count)?);
    on.comm.send_recv(&on.put(&block::<u32>(rank, right, count))?, right, &mut output, left)?;
    same(&on.name::<u32>("send_recv", count), &on.get(&output)?, &block(left, rank, count))
}

pub(crate) fn transfers_arrive_in_order(comm: Comm) -> Checked {
    let (rank, last) = (comm.rank(), comm.size() - 1);
    for on in memories(&comm) {
        // Down a chain from the first rank to the last, which with one rank is a send to oneself.
        for (message, count) in [131, 0, 131, 1, 70_001].into_iter().enumerate() {
            let expected = block::<f64>(0, message, count);
            let mut buffer = if rank == 0 { on.put(&expected)? } else { on.blank(count)? };
            if rank > 0 {
                comm.recv(&mut buffer, rank - 1)?;
            }
            if rank < last || last == 0 {
                comm.send(&buffer, (rank + 1).min(last))?;
            }
            if last == 0 {
                buffer = on.blank(count)?;
                comm.recv(&mut buffer, 0)?;
            }
            same(&on.name::<f64>("recv", count), &on.get(&buffer)?, &expected)?;
        }
    }
    Ok(())
}

pub(crate) fn grouped_transfers_progress_together(comm: Comm) -> Checked {
    let (rank, size) = (comm.rank(), comm.size());
    for on in memories(&comm) {
        COUNTS.into_iter().try_for_each(|count| ring(on, count))?;
        // Three messages to every rank, with all receives first.
        let messages = || (0..size).flat_map(|peer| [(peer, 7), (peer, 20_011), (peer, 8)]);
        let inputs = messages()
            .map(|(to, count)| on.put(&block::<i32>(rank, to + count, count)))
            .collect::<Result<Vec<_>, _>>()?;
        let mut outputs =
            messages().map(|(_, count)| on.blank::<i32>(count)).collect::<Result<Vec<_>, _>>()?;
        comm.group(|group| {
            outputs.iter_mut().zip(messages()).for_each(|(output, (from, _))| group.recv(output, from));
            inputs.iter().zip(messages()).for_each(|(input, (to, _))| group.send(input, to));
        })?;
        for (output, (from, count)) in outputs.iter().zip(messages()) {
            same(
                &on.name::<i32>("a grouped recv", count),
                &on.get(output)?,
                &block(from, rank + count, count),
            )?;
        }
    }
    Ok(comm.group(|_| {})?)
}

pub(crate) fn grouped_collectives_run_in_order(comm: Comm) -> Checked {
    let (rank, size) = (comm.rank() as u64, comm.size() as u64);
    for on in memories(&comm) {
        let (mut sum, mut most, mut last) = (on.put(&[rank])?, on.put(&[rank])?, on.put(&[rank + 10])?);
        comm.group(|group| {
            group.all_reduce_in_place(&mut sum, ReduceOp::Sum);
            group.label("most").all_reduce_in_place(&mut most, ReduceOp::Max);
            group.barrier();
            group.broadcast(&mut last, comm.size() - 1);
        })?;
        let got = [on.get(&sum)?, on.get(&most)?, on.get(&last)?].concat();
        same(&on.name::<u64>("a group", 1), &got, &[size * (size - 1) / 2, size - 1, size + 9])?;
    }
    Ok(())
}

pub(crate) fn sends_to_oneself_are_queued(comm: Comm) -> Checked {
    for on in memories(&comm) {
        let counts = [0, 1, 300_001];
        for count in counts {
            comm.send(&on.put(&block::<u8>(1, count, count))?, comm.rank())?;
        }
        comm.barrier()?;
        for count in counts {
            let mut output = on.blank::<u8>(count)?;
            comm.recv(&mut output, comm.rank())?;
            same(&on.name::<u8>("recv from oneself", count), &on.get(&output)?, &block(1, count, count))?;
        }
    }
    Ok(())
}

pub(crate) fn non_blocking_calls_keep_their_place(comm: Comm) -> Checked {
    let (rank, size, (left, right)) = (comm.rank() as i64, comm.size() as i64, neighbours(&comm));
    for on in memories(&comm) {
        let sum = comm.start().all_reduce(on.put(&[rank])?, on.blank(1)?, ReduceOp::Sum);
        let ring = comm.start().send_recv(on.put(&[rank])?, right, on.blank::<i64>(1)?, left);
        let mut most = on.put(&[rank])?;
        // One rank's non-blocking call matches another's blocking one.
        if rank % 2 == 0 {
            comm.all_reduce_in_place(&mut most, ReduceOp::Max)?;
        } else {
            comm.scope(|start| start.all_reduce_in_place(&mut most, ReduceOp::Max).wait().map(drop))?;
        }
        let first = comm.start().broadcast(on.put(&[rank + 5])?, 0);
        // Waited for and awaited in another order than they were made in.
        let (first, ring, sum) = (block_on(first)?, ring.wait()?.1, block_on(sum)?.1);
        let got = [on.get(&sum)?, on.get(&ring)?, on.get(&most)?, on.get(&first)?].concat();
        same(
            &on.name::<i64>("non-blocking calls", 1),
            &got,
            &[size * (size - 1) / 2, left as i64, size - 1, 5],
        )?;
    }
    Ok(())
}

pub(crate) fn results_that_nobody_reads_still_complete(comm: Comm) -> Checked {
    for on in memories(&comm) {
        for round in 0..3 {
            let pending = comm.start().all_reduce_in_place(on.put(&[1u32; 1000])?, ReduceOp::Sum);
            match (comm.rank() + round) % 3 {
                0 => same(
                    "a call that others dropped",
                    &on.get(&pending.wait()?)?,
                    &[comm.size() as u32; 1000],
                )?,
                1 => drop(pending),
                _ => std::mem::forget(pending),
            }
        }
    }
    Ok(comm.synchronize()?)
}

pub(crate) fn split_orders_members_by_key(comm: Comm) -> Checked {
    let (rank, size) = (comm.rank(), comm.size());
    // Two colours with their ranks reversed, and a rank that takes no part.
    let color = |rank: usize| (rank != 2).then_some(rank % 2 * usize::MAX);
    let child = comm.split(color(rank), size - rank)?;
    ensure(
        child.is_some() == color(rank).is_some(),
        "a rank gets a communicator exactly if it gives a colour",
    )?;
    if let Some(child) = child {
        let expected: Vec<_> = (0..size)
            .rev()
            .filter(|&other| color(other) == color(rank))
            .map(|other| comm.members()[other])
            .collect();
        same("the members", child.members(), &expected)?;
        for on in memories(&child) {
            let mut all = on.blank(child.size())?;
            child.all_gather(&on.put(&[child.world_rank() as u64])?, &mut all)?;
            same(
                "all_gather on a child",
                &on.get(&all)?,
                &expected.iter().map(|&rank| rank as u64).collect::<Vec<_>>(),
            )?;
            ring(on, 3)?;
        }
        let grandchild = duplicate(&child)?;
        same("the members under equal keys", grandchild.members(), &expected)?;
        grandchild.barrier()?;
        child.close()?;
        grandchild.barrier()?;
    }
    Ok(comm.barrier()?)
}

pub(crate) fn a_label_agrees_with_no_label(comm: Comm) -> Checked {
    let mut sum = [1u32];
    let caller = if comm.rank().is_multiple_of(2) { comm.label("loss") } else { comm.clone() };
    caller.all_reduce_in_place(&mut sum, ReduceOp::Sum)?;
    same("a labelled all_reduce", &sum, &[comm.size() as u32])
}

pub(crate) fn a_barrier_waits_for_the_last_rank(comm: Comm) -> Checked {
    const LATE: Duration = Duration::from_millis(20);
    // Everybody's clock starts before the first barrier ends anywhere, and so before the sleep.
    let start = Instant::now();
    comm.barrier()?;
    if comm.rank() == 1 {
        std::thread::sleep(LATE);
    }
    comm.barrier()?;
    ensure(start.elapsed() >= LATE, "a barrier returned before the last rank had come")
}
