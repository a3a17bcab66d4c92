//! Sends to oneself, which wait in a local queue.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::panic::Location;
use std::sync::Arc;

use super::Comm;
use crate::device::copy;
use crate::{
    Call, DType, Device, DeviceBuffer, Error, Identity, Memory, Op, Reason, Refusal, Result, Signature, Site,
    Span, Stamp,
};

enum Payload {
    Host(Vec<u8>),
    Device(DeviceBuffer<u8>),
}

#[derive(Default)]
pub(super) struct OwnQueue {
    copies: VecDeque<(Signature, Payload)>,
    owned: VecDeque<(Signature, Box<dyn Any + Send>)>,
}

impl OwnQueue {
    /// The receive among `calls`, all with oneself, that will find nothing.
    pub(super) fn starved(&self, calls: &[Call<'_>]) -> Option<Refusal> {
        let of = |op| calls.iter().map(Call::signature).filter(move |call| call.op == op);
        let call = of(Op::Recv).nth(self.copies.len() + of(Op::Send).count())?.clone();
        Some(Refusal { call, reason: Reason::nothing_queued() })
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
        let (rank, name, Reason { cause, hint }) = (identity.world_rank(), identity.name(), Reason::leak());
        Err(Error::Leak(format!("rank {rank} {cause} on \"{name}\"\n  rank {rank}  {sent}\nhint: {hint}")))
    }
}

impl Comm {
    /// Puts `value` in this rank's queue of owned messages to itself. It is not copied, and this never blocks.
    #[track_caller]
    #[doc(hidden)]
    pub fn send_to_self(&self, value: impl Any + Send) -> Result<()> {
        self.usable()?;
        self.shared.own.lock().owned.push_back((self.own_call(Op::Send), Box::new(value)));
        Ok(())
    }

    /// Takes the oldest value that [`send_to_self`](Self::send_to_self) has queued.
    ///
    /// # Errors
    /// If there is none, or it is no `T`.
    #[track_caller]
    #[doc(hidden)]
    pub fn recv_from_self<T: Any>(&self) -> Result<T> {
        self.usable()?;
        let value = self.shared.own.lock().owned.pop_front_if(|(_, value)| value.is::<T>());
        let call = self.own_call(Op::Recv);
        value
            .and_then(|(_, value)| Some(*value.downcast().ok()?))
            .ok_or_else(|| self.refuse(&call, Reason::nothing_queued(), Error::Invalid))
    }

    #[track_caller]
    fn own_call(&self, op: Op) -> Signature {
        let site = Site::Code(self.site.unwrap_or(Location::caller()));
        Signature {
            peer: self.rank(),
            dtype: DType::U8,
            site,
            label: Some("owned message".into()),
            ..Signature::new(op)
        }
    }
}
