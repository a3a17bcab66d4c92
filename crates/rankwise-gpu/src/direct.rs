//! The transfers of messages between the ranks of one host, without the vendor's library.
//!
//! Host memory goes over shared memory. For device memory the receiver sends a ticket to its buffer, the
//! sender copies into that, once, and says that it has. Where it cannot, for lack of peer access or because
//! the two share a process, it says so, and both turn to the library.

use rankwise_core::{Call, Memory, Op, Result, Span};
use rankwise_watch::Transport;

use crate::Stream;
use crate::pool::Ticket;

/// A transfer's operation, peer and buffer.
pub(crate) type Transfer = (Op, usize, Span);

/// Moves `transfers`, which are in host memory, on behalf of `call`.
///
/// # Safety
/// The spans are valid, and those of receives are not otherwise used meanwhile.
unsafe fn over_shm(
    shm: &mut dyn Transport,
    call: &Call<'_>,
    transfers: impl Iterator<Item = Transfer>,
) -> Result<()> {
    // SAFETY: by the caller's promise.
    shm.transfer(
        &mut transfers.map(|(op, peer, span)| unsafe { call.transfer(op, span, peer) }).collect::<Vec<_>>(),
    )
    .map(drop)
}

/// Runs `transfers`, and gives those that are left for the library. `drain` waits for the stream.
///
/// # Safety
/// The spans are lent to `call`'s group, in host memory or on `stream`'s device.
pub(crate) unsafe fn run(
    shm: &mut dyn Transport,
    stream: &Stream,
    call: &Call<'_>,
    transfers: Vec<Transfer>,
    drain: impl Fn() -> Result<()>,
) -> Result<Vec<Transfer>> {
    let (on_host, on_device): (Vec<_>, Vec<_>) =
        transfers.into_iter().partition(|(.., span)| span.memory == Memory::Host || span.len == 0);
    // SAFETY: by the caller's promise.
    unsafe {
        over_shm(
            shm,
            call,
            on_host
                .into_iter()
                .map(|(op, peer, span)| (op, peer, if span.len == 0 { Span::EMPTY } else { span })),
        )
    }?;
    if on_device.is_empty() {
        return Ok(on_device);
    }
    let receives = || on_device.iter().filter(|(op, ..)| *op == Op::Recv);
    // A buffer's last user may still be on the stream, and the peer knows nothing of that.
    receives().next().map_or(Ok(()), |_| drain())?;
    // SAFETY: by the caller's promise.
    let pushed = unsafe { push(shm, stream, call, &on_device, drain) };
    let pushed =
        pushed.inspect_err(|_| receives().for_each(|&(.., span)| stream.pool.lock().retire(span)))?;
    Ok(on_device
        .into_iter()
        .zip(pushed)
        .filter(|(_, pushed)| *pushed == [0])
        .map(|(transfer, _)| transfer)
        .collect())
}

/// Gives, for each transfer, whether its sender has copied it.
///
/// # Safety
/// As for [`run`], and the spans are on the device.
unsafe fn push(
    shm: &mut dyn Transport,
    stream: &Stream,
    call: &Call<'_>,
    transfers: &[Transfer],
    drain: impl Fn() -> Result<()>,
) -> Result<Vec<[u8; 1]>> {
    let ticket = |&(op, _, span): &Transfer| {
        stream.pool.lock().export(span).filter(|_| op == Op::Recv).unwrap_or_default()
    };
    let mut offers: Vec<[Ticket; 2]> =
        transfers.iter().map(|transfer| [ticket(transfer), [transfer.2.len as u64; 9]]).collect();
    let backward = |op| if op == Op::Send { Op::Recv } else { Op::Send };
    pass_notes(shm, call, transfers, backward, &mut offers)?;

    let mut pushed = vec![[0]; transfers.len()];
    for ((&(op, _, from), [ticket, len]), pushed) in transfers.iter().zip(offers).zip(&mut pushed) {
        // Lengths that differ are a mismatch, which the watch reports.
        let is_possible = op == Op::Send && ticket != Ticket::default() && len[0] == from.len as u64;
        if let Some(Ok(ptr)) =
            is_possible.then(|| stream.pool.lock().import(&*stream.runtime, ticket, from.len))
        {
            // SAFETY: the source is lent, and the target is mapped for its length until the pool goes.
            unsafe { stream.runtime.copy(from, Span { ptr, ..from }) }?;
            stream.traffic.lock().pushed += from.len as u64;
            *pushed = [1];
        }
    }
    pushed.contains(&[1]).then(drain).transpose()?;
    pass_notes(shm, call, transfers, |op| op, &mut pushed)?;
    Ok(pushed)
}

/// Passes a note for each transfer between its two ranks, in the direction that `way` makes of the transfer's.
fn pass_notes<T: rankwise_core::Pod, const N: usize>(
    shm: &mut dyn Transport,
    call: &Call<'_>,
    transfers: &[Transfer],
    way: impl Fn(Op) -> Op,
    notes: &mut [[T; N]],
) -> Result<()> {
    let notes = transfers.iter().zip(notes).map(|(&(op, peer, _), note)| (way(op), peer, Span::of_mut(note)));
    // SAFETY: each transfer has its own note, which is borrowed for this call.
    unsafe { over_shm(shm, call, notes) }.map(drop)
}
