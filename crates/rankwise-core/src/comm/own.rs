//! Sends to oneself, which wait in a local queue.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use crate::device::copy;
use crate::{
    Call, Device, DeviceBuffer, Error, Fault, Identity, Memory, Op, Refusal, Result, Signature, Span, Stamp,
};

enum Payload {
    Host(Vec<u8>),
    Device(DeviceBuffer<u8>),
}

#[derive(Default)]
pub(super) struct OwnQueue {
    copies: VecDeque<(Signature, Payload)>,
    pub(super) owned: VecDeque<(Signature, Box<dyn std::any::Any + Send>)>,
}

impl OwnQueue {
    /// The receive among `calls`, all with oneself, that will find nothing.
    pub(super) fn starved(&self, calls: &[Call<'_>]) -> Option<Refusal> {
        let of = |op| calls.iter().map(Call::signature).filter(move |call| call.op == op);
        let call = of(Op::Recv).nth(self.copies.len() + of(Op::Send).count())?.clone();
        Some(Refusal { call, fault: Fault::nothing_queued() })
    }

    /// Runs `calls`, all with oneself and none starved: first the sends, then the receives.
    pub(super) fn serve(
        &mut self,
        calls: &mut [Call<'_>],
        identity: &Identity,
        device: Option<&Arc<dyn Device>>,
    ) -> Result<()> {
        let of = |op| calls.iter().filter(move |call| call.signature().op == op);
        let mut sends = of(Op::Send);
        for receive in of(Op::Recv) {
            let queued = self.copies.pop_front();
            let (sent, from) = match &queued {
                Some((sent, Payload::Host(data))) => (sent, Span::of(data)),
                Some((sent, Payload::Device(data))) => (sent, data.span()),
                None => sends
                    .next()
                    .map(|send| (send.signature(), send.spans().0))
                    .expect("no receive is starved"),
            };
            let stamp = |call: &Signature| Stamp::of(&Signature { two_way: false, ..call.clone() }, 0);
            let mut both = stamp(sent);
            both.merge(stamp(receive.signature()));
            if !both.agreed() {
                let rank = identity.world_rank();
                return Err(Error::Mismatch(format!(
                    "rank {rank} disagrees with itself on \"{}\"\n  rank {rank}  {sent}\n  rank {rank}  {}\n\
                     hint: a receive has the type, count and label of its send",
                    identity.name(),
                    receive.signature()
                )));
            }
            // SAFETY: the receive's buffer is borrowed exclusively, and the source is borrowed or ours.
            unsafe { copy(device.map(|device| &**device), from, receive.spans().1) }?;
        }
        for send in sends {
            let payload = match (send.memory(), device) {
                (Memory::Device(_), Some(device)) => {
                    let kept = DeviceBuffer::zeroed(device.clone(), send.spans().0.len)?;
                    // SAFETY: the send's buffer is borrowed, and the target is new.
                    unsafe { copy(Some(&**device), send.spans().0, kept.span()) }?;
                    Payload::Device(kept)
                }
                _ => Payload::Host(send.input::<u8>()?.to_vec()),
            };
            self.copies.push_back((send.signature().clone(), payload));
        }
        Ok(())
    }

    /// Empties the queue, and fails if there was anything in it.
    pub(super) fn drain(&mut self, identity: &Identity) -> Result<()> {
        let OwnQueue { copies, owned } = std::mem::take(self);
        let Some(sent) = copies.front().map(|copy| &copy.0).or(owned.front().map(|value| &value.0)) else {
            return Ok(());
        };
        let (rank, name, Fault { cause, hint }) = (identity.world_rank(), identity.name(), Fault::leak());
        Err(Error::Leak(format!("rank {rank} {cause} on \"{name}\"\n  rank {rank}  {sent}\nhint: {hint}")))
    }
}
