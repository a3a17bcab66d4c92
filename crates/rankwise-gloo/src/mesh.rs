//! A communicator whose ranks all talk over TCP: in letters if a call is small, and else through Gloo.
#![allow(unsafe_code)]

use std::sync::Arc;

use gloo_sys::{Buffer, Mesh, Move, Reducer, SharedPtr, UniquePtr};
use rankwise_core::derive::{Rounds, routes};
use rankwise_core::reduce::{Reduction, Threads};
use rankwise_core::{Call, DType, Error, Identity, Op, ReduceOp, Result, Signature, Span};
use rankwise_watch::{Flight, Monitor, Transport};

use crate::failed;
use crate::letters::{Alarm, Letters, Topic};

/// The slot of transfers. Gloo's collectives use 1 to 8.
const PAYLOAD: u64 = 0x23 << 56;
/// Up to this many bytes, a transfer goes in its letter.
const SHORT: usize = 64 << 10;
/// Up to this many bytes, an all-reduce takes Gloo's algorithm with the fewest steps, and above its ring.
const FEW_STEPS_UP_TO: usize = 1 << 20;

struct Interrupter(SharedPtr<Mesh>, Arc<Alarm>);

impl Monitor for Interrupter {
    fn errors_are_losses(&self) -> bool {
        true
    }

    fn interrupt(&self) {
        self.0.interrupt();
        self.1.ring();
    }
}

pub(crate) struct Flat {
    /// `None` after an error, when receives may be half done.
    letters: Option<Letters>,
    alarm: Arc<Alarm>,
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
    pub(crate) fn new(mesh: SharedPtr<Mesh>, letters: Letters, identity: Identity) -> Flat {
        Flat { alarm: letters.alarm.clone(), letters: Some(letters), mesh, identity }
    }

    /// Starts the payload of a transfer. Its slot is a hash of its type and length, so a send and a receive that
    /// disagree never meet.
    ///
    /// # Safety
    /// The result is dropped while `call` is borrowed.
    unsafe fn start(&self, call: &Call<'_>) -> Result<Started> {
        let (Signature { op, peer, .. }, span) = (call.signature(), call.payload());
        let slot = PAYLOAD | call.stamp().to_words()[0] >> 8;
        // SAFETY: by the caller's promise, and the slot says the length.
        unsafe {
            let buffer = self.mesh.buffer(span.ptr, span.len).map_err(failed)?;
            if *op == Op::Send {
                buffer.send(*peer as i32, slot, span.len)
            } else {
                buffer.recv(*peer as i32, slot)
            }
            .map_err(failed)?;
            Ok(Started(buffer, *op))
        }
    }

    /// Everything is started before anything is waited for, so that no transfer holds up another.
    fn run_transfers(&self, letters: &mut Letters, calls: &mut [Call<'_>]) -> Result<()> {
        let is_short = |call: &Call<'_>| call.payload().len <= SHORT;
        let topics = |call: &Call<'_>| {
            if call.signature().op == Op::Send {
                (Topic::Send, Topic::Recv)
            } else {
                (Topic::Recv, Topic::Send)
            }
        };
        let mut long = Vec::new();
        for call in &*calls {
            letters.write(
                call.signature().peer,
                topics(call).0,
                call.stamp(),
                if is_short(call) { call.input()? } else { &[] },
            )?;
            // SAFETY: `long` is dropped in this function.
            long.extend((!is_short(call)).then(|| unsafe { self.start(call) }).transpose()?);
        }
        for call in calls {
            let (theirs, mut stamp) = (letters.read(call.signature().peer, topics(call).1)?, call.stamp());
            stamp.merge(theirs.stamp);
            stamp.verdict(call.signature())?;
            if is_short(call) {
                let output = call.output::<u8>()?;
                output.copy_from_slice(theirs.payload(output.len())?);
            }
        }
        letters.finish().and_then(|()| long.iter().try_for_each(Started::wait))
    }

    /// Checks that the ranks agree. If the call fits a letter this runs it too, and says so.
    fn agree(&self, letters: &mut Letters, call: &mut Call<'_>) -> Result<bool> {
        let (rank, (input, output)) = (self.identity.rank(), call.spans());
        let Signature { op, dtype, reduce, count, root, .. } = *call.signature();
        let block = count * dtype.size();
        let fits = !op.has_counts() && block <= letters.room;
        let routes: Vec<_> = routes(call, rank).collect();
        let payload = |member: usize| match op {
            _ if !fits || block == 0 => Span::EMPTY,
            Op::ReduceScatter => input.slice(member * block..(member + 1) * block),
            Op::Reduce if member != root => Span::EMPTY,
            Op::AllReduce | Op::Reduce => input,
            _ => routes[member].0,
        };
        // SAFETY: the spans are parts of the borrowed input, which nothing writes during the exchange.
        let bytes = |span: Span| unsafe { std::slice::from_raw_parts(span.ptr, span.len) };
        let (merged, opened) = letters.exchange(call.stamp(), |peer| bytes(payload(peer)))?;
        call.agree(merged)?;
        if !fits || block == 0 {
            return Ok(fits);
        }
        let wanted = |peer: usize| if op.reduces() { output.len } else { routes[peer].1.len };
        let sources = self
            .identity
            .peers()
            .zip(&opened)
            .map(|(peer, letter)| Ok(letter.payload(wanted(peer))?.as_ptr()));
        let mut sources = sources.collect::<Result<Vec<_>>>()?;
        sources.insert(rank, payload(rank).ptr);
        // SAFETY: each source is as long as its target, and this rank's own is its output or apart from it.
        unsafe {
            match op.reduces() {
                true => Reduction::new(dtype, reduce).run_raw(&sources, output.ptr, output.len, Threads::One),
                false => sources
                    .iter()
                    .zip(&routes)
                    .for_each(|(&from, (_, to))| std::ptr::copy(from, to.ptr, to.len)),
            }
        }
        Ok(true)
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
                while let Some(mut calls) = rounds.next()? {
                    self.run_transfers(letters, &mut calls)?;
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
        self.attempt(|flat, letters| flat.run_transfers(letters, calls))
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        Arc::new(Interrupter(self.mesh.clone(), self.alarm.clone()))
    }
}
