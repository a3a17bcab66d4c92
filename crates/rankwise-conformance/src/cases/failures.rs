//! Programs that are wrong, and ranks that fail.

use std::time::Duration;

use rankwise_core::{Comm, Error, ReduceOp, Result};

use super::{duplicate, ensure};
use crate::Checked;
use crate::memory::{On, memories};
use crate::sample::same;

/// Fails unless `result` is an error whose text starts with `start` and has all of `parts`.
#[track_caller]
pub(super) fn fails<T>(result: Result<T>, start: &str, parts: &[&str]) -> Checked {
    let text = result.err().map_or("success".into(), |error| error.to_string());
    let is_right = text.starts_with(start) && parts.iter().all(|part| text.contains(part));
    ensure(
        is_right,
        format!("expected an error that starts with {start:?} and has {parts:?}, but got: {text}"),
    )
}

pub(crate) fn wrong_arguments_are_refused_before_anything_moves(comm: Comm) -> Checked {
    let (size, mut data) = (comm.size(), [7i32; 2]);
    let refused = |result: Result<()>, part| fails(result, "invalid", &[part, "failures.rs"]);
    refused(comm.broadcast(&mut data, size), "root")?;
    refused(comm.send(&data, size), "peer")?;
    refused(comm.recv(&mut data, comm.rank()), "itself")?;
    refused(comm.all_reduce_in_place(&mut data, ReduceOp::Avg), "avg")?;
    refused(comm.all_reduce(&[1; 3], &mut data, ReduceOp::Sum), "has 2 elements, but needs 3")?;
    refused(comm.all_gather(&[1; 3], &mut data), "output")?;
    refused(comm.reduce_scatter(&vec![1; 2 * size + 1], &mut data, ReduceOp::Sum), "elements")?;
    refused(comm.all_to_all_v(&[1; 2], &mut data, &vec![1; size + 1], &vec![1; size]), "list of counts")?;
    refused(comm.all_gather_v(&[1; 2], &mut data, &vec![3; size]), "input")?;
    refused(comm.start().broadcast(data, size).wait().map(drop), "root")?;
    let mixed = comm.group(|group| {
        group.barrier();
        group.send(&[1], 0);
    });
    refused(mixed, "mixes")?;
    same("a buffer of refused calls", &data, &[7; 2])?;
    comm.all_reduce_in_place(&mut data, ReduceOp::Sum)?;
    same("all_reduce after refused calls", &data, &[7 * size as i32; 2])
}

pub(crate) fn device_memory_works_or_is_refused(comm: Comm) -> Checked {
    if comm.device().is_none() {
        return fails(comm.alloc_device::<f32>(4), "unsupported", &["device"]);
    }
    let mut buffer = comm.alloc_device::<u32>(4)?;
    same("new device memory", &buffer.to_vec()?, &[0; 4])?;
    buffer.copy_from(&[1, 2, 3, 4])?;
    comm.all_reduce_in_place(&mut buffer.slice_mut(1..3), ReduceOp::Sum)?;
    comm.synchronize()?;
    same("all_reduce on a view", &buffer.to_vec()?, &[1, 2 * comm.size() as u32, 3 * comm.size() as u32, 4])?;
    fails(comm.all_reduce(&[0; 4], &mut buffer, ReduceOp::Sum), "unsupported", &["different memories"])
}

pub(crate) fn an_unreceived_send_to_oneself_is_a_leak(comm: Comm) -> Checked {
    let comm = duplicate(&comm)?;
    comm.send(&[1.0f32; 3], comm.rank())?;
    fails(comm.close(), "leak", &["f32[3]"])
}

/// Checks that `call` is a mismatch on every rank, in the backend's own kind of memory. Its flag is set
/// on the last rank alone.
fn disagree(comm: &Comm, call: impl Fn(On<'_>, bool) -> Result<()>) -> Checked {
    let comm = duplicate(comm)?;
    let on = memories(&comm).last().expect("there is host memory");
    fails(call(on, comm.rank() + 1 == comm.size()).and_then(|()| comm.synchronize()), "mismatch", &["rank"])?;
    ensure(comm.barrier().is_err(), "a communicator went on after a mismatch")
}

pub(crate) fn ranks_that_disagree_on_the_operator_fail(comm: Comm) -> Checked {
    disagree(&comm, |on, odd| {
        on.comm.all_reduce_in_place(&mut on.blank::<f32>(4)?, if odd { ReduceOp::Max } else { ReduceOp::Sum })
    })
}

pub(crate) fn ranks_that_disagree_on_the_type_fail(comm: Comm) -> Checked {
    disagree(&comm, |on, odd| match odd {
        true => on.comm.all_reduce_in_place(&mut on.blank::<i32>(4)?, ReduceOp::Sum),
        false => on.comm.all_reduce_in_place(&mut on.blank::<f32>(4)?, ReduceOp::Sum),
    })
}

pub(crate) fn ranks_that_disagree_on_the_count_fail(comm: Comm) -> Checked {
    disagree(&comm, |on, odd| {
        on.comm.all_reduce_in_place(&mut on.blank::<f32>(if odd { 300_000 } else { 4 })?, ReduceOp::Sum)
    })
}

pub(crate) fn ranks_that_disagree_on_the_root_fail(comm: Comm) -> Checked {
    disagree(&comm, |on, odd| on.comm.broadcast(&mut on.blank::<f32>(4)?, usize::from(odd)))
}

pub(crate) fn ranks_that_disagree_on_the_label_fail(comm: Comm) -> Checked {
    disagree(&comm, |on, odd| {
        on.comm.label(if odd { "mlp" } else { "attention" }).broadcast(&mut on.blank::<f32>(0)?, 0)
    })
}

pub(crate) fn ranks_that_disagree_on_the_operation_fail(comm: Comm) -> Checked {
    disagree(
        &comm,
        |on, odd| if odd { on.comm.barrier() } else { on.comm.broadcast(&mut on.blank::<u8>(1)?, 0) },
    )
}

pub(crate) fn ranks_that_disagree_on_uneven_counts_fail(comm: Comm) -> Checked {
    disagree(&comm, |on, odd| {
        let (send, mut recv) = (vec![1; on.comm.size()], vec![1; on.comm.size()]);
        recv[0] += usize::from(odd);
        on.comm.all_to_all_v(&on.blank::<f32>(send.len())?, &mut on.blank(recv.iter().sum())?, &send, &recv)
    })
}

pub(crate) fn ranks_that_group_differently_fail(comm: Comm) -> Checked {
    disagree(&comm, |on, odd| on.comm.group(|group| (0..2 + usize::from(odd)).for_each(|_| group.barrier())))
}

pub(crate) fn a_receive_that_disagrees_with_its_send_fails(comm: Comm) -> Checked {
    let comm = duplicate(&comm)?;
    match comm.rank() {
        0 => fails(comm.send(&[0u32; 9], 1), "mismatch", &["u32[9]", "u32[8]"]),
        1 => fails(comm.recv(&mut [0u32; 8], 0), "mismatch", &["u32[9]", "u32[8]"]),
        _ => Ok(()),
    }
}

pub(crate) fn an_ignored_refusal_fails_the_others(comm: Comm) -> Checked {
    let (comm, mut data) = (duplicate(&comm)?, [comm.rank() as u32]);
    if comm.rank() == 1 {
        fails(comm.broadcast(&mut data, comm.size()), "invalid", &[])?;
    }
    // Rank 1's second broadcast must not pass for the others' first.
    fails(comm.broadcast(&mut data, 0), "", &["rank 1"])
}

pub(crate) fn a_cycle_of_sends_fails(comm: Comm) -> Checked {
    let comm = duplicate(&comm)?;
    fails(comm.send(&[0u8; 4], (comm.rank() + 1) % comm.size()), "deadlock", &["send_recv", "failures.rs"])
}

pub(crate) fn a_wait_for_a_rank_that_closed_fails(comm: Comm) -> Checked {
    let comm = duplicate(&comm)?;
    match comm.rank() {
        1 => Ok(comm.close()?),
        _ => fails(comm.barrier(), "deadlock", &["rank 1", "failures.rs"]),
    }
}

pub(crate) fn an_abort_names_its_rank(comm: Comm) -> Checked {
    let comm = duplicate(&comm)?;
    if comm.rank() == 1 {
        comm.abort("the data is corrupt");
    }
    let result = comm.barrier();
    ensure(
        matches!(result, Err(Error::Failed { rank, .. }) if rank == comm.members()[1]),
        format!("an abort gave {result:?}"),
    )?;
    fails(result, "failed", &["the data is corrupt"])
}

pub(crate) fn a_time_out_names_the_late_rank(comm: Comm) -> Checked {
    let comm = duplicate(&comm)?;
    if comm.rank() == 1 {
        // Late for as long as it takes the others to give up.
        for _ in 0..3000 {
            if comm.check().is_err() {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        return Err("the others never timed out".into());
    }
    comm.set_timeout(Some(Duration::from_millis(100)));
    let outcome = comm.barrier();
    // On a busy machine others may be late too.
    let named =
        ["for ranks 0-", "for ranks 1"].into_iter().find(|form| format!("{outcome:?}").contains(form));
    fails(outcome, "time-out", &[named.unwrap_or("for rank 1")])
}

pub(crate) fn survivors_of_an_abort_can_shrink(comm: Comm) -> Checked {
    let comm = duplicate(&comm)?;
    if comm.rank() == 0 {
        comm.abort("it gives up");
        return Ok(());
    }
    fails(comm.barrier(), "failed", &["gives up"])?;
    let survivors = comm.shrink()?;
    same("the survivors", survivors.members(), &comm.members()[1..])?;
    let mut count = [1u32];
    survivors.all_reduce_in_place(&mut count, ReduceOp::Sum)?;
    same("all_reduce among the survivors", &count, &[comm.size() as u32 - 1])
}
