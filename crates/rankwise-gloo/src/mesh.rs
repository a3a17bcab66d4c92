//! A communicator whose ranks all talk over Gloo.
#![allow(unsafe_code)]

use std::sync::Arc;

use gloo_sys::{Buffer, Mesh, Move, Reducer, SharedPtr, UniquePtr};
use rankwise_core::derive::{Rounds, routes};
use rankwise_core::reduce::{Reduction, Threads};
use rankwise_core::{Call, DType, Error, Identity, Op, ReduceOp, Result, Signature, Span, Stamp};
use rankwise_watch::{Flight, Monitor, Transport};

use crate::failed;
use crate::letters::Letters;

/// The slots of transfers: their stamps each way, and their payloads. Gloo's collectives use 1 to 8.
const SEND_STAMP: u64 = 0x21 << 56;
const RECV_STAMP: u64 = 0x22 << 56;
const PAYLOAD: u64 = 0x23 << 56;
/// Up to this many bytes, an all-reduce takes Gloo's algorithm with the fewest steps, and above its ring.
const FEW_STEPS_UP_TO: usize = 1 << 20;

struct Interrupter(SharedPtr<Mesh>);

impl Monitor for Interrupter {
    fn errors_are_losses(&self) -> bool {
        true
    }

    fn interrupt(&self) {
        self.0.interrupt();
    }
}

pub(crate) struct Flat {
    /// `None` after an error, when receives may be half done.
    letters: Option<Letters>,
    mesh: SharedPtr<Mesh>,
    identity: Identity,
}

/// A send or a receive that has been started. Dropping it makes Gloo let go of its memory.
struct Started(UniquePtr<Buffer>, Op);

impl Started {
    fn wait(&self) -> Result<()> {
        if self.1 == Op::Send { self.0.wait_send() } else { self.0.wait_recv() }.map_err(failed)
    }
}

impl Flat {
    pub(crate) fn new(mesh: SharedPtr<Mesh>, identity: Identity) -> Result<Flat> {
        Ok(Flat { letters: Some(Letters::new(&mesh, &identity)?), mesh, identity })
    }

    /// # Safety
    /// `span` outlives the result, and all that `peer` moves in `slot` is as long.
    unsafe fn start(&self, op: Op, span: Span, peer: usize, slot: u64) -> Result<Started> {
        // SAFETY: by the caller's promise.
        unsafe {
            let buffer = self.mesh.buffer(span.ptr, span.len).map_err(failed)?;
            if op == Op::Send {
                buffer.send(peer as i32, slot, span.len)
            } else {
                buffer.recv(peer as i32, slot)
            }
            .map_err(failed)?;
            Ok(Started(buffer, op))
        }
    }

    /// Starts the payloads of `calls`. A payload's slot is a hash of its type and length, so a send and a
    /// receive that disagree never meet.
    fn start_payloads(&self, calls: &[Call<'_>]) -> Result<Vec<Started>> {
        let payloads = calls.iter().map(|call| {
            (call, if call.signature().op == Op::Send { call.spans().0 } else { call.spans().1 })
        });
        let start = |(call, span): (&Call<'_>, Span)| {
            let Signature { op, peer, .. } = *call.signature();
            // SAFETY: the callers drop the result while they borrow the call, and the slot says the length.
            unsafe { self.start(op, span, peer, PAYLOAD | call.stamp().to_words()[0] >> 8) }
        };
        payloads.filter(|(_, span)| span.len > 0).map(start).collect()
    }

    /// Everything is started before anything is waited for, so that no transfer holds up another.
    fn run_transfers(&mut self, calls: &mut [Call<'_>]) -> Result<()> {
        let mut stamps: Vec<_> = calls.iter().flat_map(|call| [call.stamp().to_words(); 2]).collect();
        let all = Span::of_mut(&mut stamps);
        let payloads = self.start_payloads(calls)?;
        let mut exchanges = Vec::new();
        for (index, call) in calls.iter().map(Call::signature).enumerate() {
            let (own, theirs) =
                if call.op == Op::Send { (SEND_STAMP, RECV_STAMP) } else { (RECV_STAMP, SEND_STAMP) };
            for (op, slot, at) in [(Op::Recv, theirs, 32 * index + 16), (Op::Send, own, 32 * index)] {
                // SAFETY: `stamps` is declared before `exchanges`, and all stamps are equally long.
                exchanges.push(unsafe { self.start(op, all.slice(at..at + 16), call.peer, slot) }?);
            }
        }
        exchanges.into_iter().try_for_each(|exchange| exchange.wait())?;
        for (call, pair) in calls.iter().zip(stamps.chunks(2)) {
            let mut stamp = call.stamp();
            stamp.merge(Stamp::from_words(pair[1]));
            stamp.verdict(call.signature())?;
        }
        payloads.iter().try_for_each(Started::wait)
    }

    /// Checks that the ranks agree. If the call fits a letter this runs it too, and says so.
    fn agree(&self, letters: &mut Letters, call: &mut Call<'_>) -> Result<bool> {
        let (rank, (input, output)) = (self.identity.rank(), call.spans());
        let Signature { op, dtype, reduce, count, root, .. } = *call.signature();
        let block = count * dtype.size();
        let fits = !op.has_counts() && block <= letters.room;
        let routes: Vec<_> = routes(call, rank).collect();
        let payload = |member: usize| match op {
            _ if !fits => Span::EMPTY,
            Op::ReduceScatter => input.slice(member * block..(member + 1) * block),
            Op::Reduce if member != root => Span::EMPTY,
            Op::AllReduce | Op::Reduce => input,
            _ => routes[member].0,
        };
        let open = |mut payloads: Vec<*const u8>| {
            if !fits || block == 0 {
                return;
            }
            payloads.insert(rank, payload(rank).ptr);
            // SAFETY: each payload has room for a block, and this rank's own is its output or apart from it.
            unsafe {
                match op.reduces() {
                    true => {
                        Reduction::new(dtype, reduce).run_raw(&payloads, output.ptr, output.len, Threads::One)
                    }
                    false => payloads
                        .iter()
                        .zip(&routes)
                        .for_each(|(&from, (_, to))| std::ptr::copy(from, to.ptr, to.len)),
                }
            }
        };
        // SAFETY: the payloads are blocks of the borrowed input, which fit, and `attempt` stops at an error.
        let merged = unsafe { letters.exchange(call.stamp(), payload, open) }?;
        call.agree(merged).map(|()| fits)
    }

    fn run_collective(&mut self, letters: &mut Letters, call: &mut Call<'_>) -> Result<()> {
        if self.agree(letters, call)? {
            return Ok(());
        }
        let (Signature { op, dtype, reduce, count, root, .. }, (input, output)) =
            (call.signature().clone(), call.spans());
        let used = |span: Span| if span.len == 0 { std::ptr::null_mut() } else { span.ptr };
        let move_blocks = |kind| {
            // SAFETY: the spans are those of the borrowed call, on which all ranks agree.
            unsafe {
                self.mesh.move_blocks(kind, used(input), used(output), count * dtype.size(), root as i32)
            }
            .map_err(failed)
        };
        let is_alone = self.identity.size() == 1;
        match op {
            Op::Broadcast if !is_alone => move_blocks(Move::Broadcast),
            Op::AllGather | Op::Split if !is_alone => move_blocks(Move::AllGather),
            Op::Gather if !is_alone => move_blocks(Move::Gather),
            Op::Scatter if !is_alone => move_blocks(Move::Scatter),
            Op::AllToAll if !is_alone => move_blocks(Move::AllToAll),
            // Gloo combines two at a time in the element type, which would round halves at every step.
            Op::AllReduce
                if !is_alone && reduce != ReduceOp::Avg && !matches!(dtype, DType::F16 | DType::Bf16) =>
            {
                let reduction = Reduction::new(dtype, reduce).streaming(false);
                // SAFETY: Gloo passes three runs of `bytes` bytes, and the output is an input or apart.
                let reducer =
                    |out, a, b, bytes| unsafe { reduction.run_raw(&[a, b], out, bytes, Threads::One) };
                let few_steps = input.len <= FEW_STEPS_UP_TO && self.identity.size().is_power_of_two();
                // SAFETY: as for `move_blocks`.
                unsafe {
                    self.mesh.all_reduce(
                        input.ptr,
                        output.ptr,
                        input.len,
                        dtype.size(),
                        few_steps,
                        &Reducer(&reducer),
                    )
                }
                .map_err(failed)
            }
            _ => {
                let mut rounds = Rounds::new(call, &self.identity, None)?;
                while let Some(calls) = rounds.next()? {
                    self.start_payloads(&calls)?.iter().try_for_each(Started::wait)?;
                }
                Ok(())
            }
        }
    }

    fn attempt(&mut self, call: impl FnOnce(&mut Flat, &mut Letters) -> Result<()>) -> Result<Flight> {
        let mut letters =
            self.letters.take().ok_or_else(|| Error::Backend("the communicator has failed".into()))?;
        // Gloo's thread would spin on a message whose buffer has gone.
        call(self, &mut letters).inspect_err(|_| self.mesh.disconnect())?;
        self.letters = Some(letters);
        Ok(Flight::Done)
    }
}

impl Transport for Flat {
    fn collective(&mut self, call: &mut Call<'_>) -> Result<Flight> {
        call.require_collective_of(&self.identity).and_then(|()| call.require_host())?;
        self.attempt(|flat, letters| flat.run_collective(letters, call))
    }

    fn transfer(&mut self, calls: &mut [Call<'_>]) -> Result<Flight> {
        calls.iter().try_for_each(|call| {
            call.require_transfer_of(&self.identity).and_then(|()| call.require_host())
        })?;
        self.attempt(|flat, _| flat.run_transfers(calls))
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        Arc::new(Interrupter(self.mesh.clone()))
    }
}
