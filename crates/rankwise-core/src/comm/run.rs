//! The way of a call from its arguments to the backend.

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Comm, Shared};
use crate::call::{Buffers, Manner, NO_SPANS};
use crate::wait::{block_on, may_block};
use crate::{
    Access, Call, Distance, Error, Event, Memory, MemoryKind, Mover, Reason, Refusal, Result, Signature, Site,
};

/// Fails the communicator if a call unwinds, since the other ranks may be in it.
struct Unwinding<'a>(&'a Comm);

impl Drop for Unwinding<'_> {
    fn drop(&mut self) {
        self.0.fail(Error::failed(self.0.world_rank(), "panicked inside a call"));
    }
}

impl Comm {
    #[inline(always)]
    pub(super) fn draft<'a>(&self, signature: Signature, site: &'static Location<'static>) -> Call<'a> {
        let Shared { refused, timeout, identity, .. } = &*self.shared;
        let timeout = Some(timeout.load(Relaxed)).filter(|&nanos| nanos != u64::MAX);
        // Built in one piece: filling it in and then moving it would stall a small call.
        let signature = Signature {
            site: Site::Code(self.site.unwrap_or(site)),
            label: self.label.clone(),
            refused: if signature.op.is_transfer() { 0 } else { refused.load(Relaxed) },
            ..signature
        };
        let manner =
            Manner { timeout: timeout.map(Duration::from_nanos), may_block: false, direct: self.direct };
        Call::new(signature, (identity.rank(), identity.size()), manner, NO_SPANS)
    }

    /// Checks the arguments of a drafted call.
    #[inline(always)]
    pub(super) fn admit<'a>(&self, call: &mut Call<'a>, buffers: Buffers<'a>) -> Result<()> {
        if let Err(reason) = call.fit(buffers, self.shared.identity.members()) {
            return Err(self.refuse(call.signature(), reason, Error::Invalid));
        }
        let (input, output) = call.spans();
        if input.memory == Memory::Host && output.memory == Memory::Host {
            return Ok(());
        }
        self.check_memory(call).map_err(|reason| self.refuse(call.signature(), reason, Error::Unsupported))
    }

    fn check_memory(&self, call: &Call<'_>) -> Result<(), Reason> {
        let (input, output) = call.spans();
        if input.len > 0 && output.len > 0 && input.memory != output.memory {
            let cause = "the input and the output are in different memories";
            return Err(Reason::new(cause, "put both on the host, or both on the communicator's device"));
        }
        match (call.memory(), self.device().map(|device| device.id())) {
            (Memory::Device(given), Some(ours)) if given != ours => Err(Reason::new(
                format!("a buffer is on {given}, but the communicator is on {ours}"),
                "allocate on the communicator's device",
            )),
            (Memory::Device(_), None) => {
                MemoryKind::Device.check(Access::Transfer, Mover::Cpu, Distance::Process)
            }
            _ => Ok(()),
        }
    }

    #[cold]
    pub(super) fn refuse(&self, call: &Signature, reason: Reason, kind: fn(String) -> Error) -> Error {
        if !call.op.is_transfer() {
            self.shared.refused.fetch_add(1, Relaxed);
        }
        let refusal = Refusal { call: call.clone(), reason };
        self.backend.observe(Event::Refused(&refusal));
        kind(refusal.message(&self.shared.identity))
    }

    /// Ends the communicator, and gives the error that ended it.
    #[cold]
    pub(super) fn fail(&self, error: Error) -> Error {
        if self.shared.ended.set(error.clone()).is_ok() {
            self.backend.abort(&error);
        }
        error
    }

    #[inline]
    pub(super) fn usable(&self) -> Result<()> {
        self.shared.ended.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    #[inline(always)]
    pub(super) fn run_one(
        &self,
        signature: Signature,
        buffers: Buffers<'_>,
        site: &'static Location<'static>,
    ) -> Result<()> {
        let mut call = self.draft(signature, site);
        self.admit(&mut call, buffers)?;
        self.run_blocking(std::slice::from_mut(&mut call))
    }

    #[inline(never)]
    pub(super) fn run_blocking(&self, calls: &mut [Call<'_>]) -> Result<()> {
        calls.iter_mut().for_each(|call| call.manner.may_block = true);
        if self.shared.observed {
            self.backend.observe(Event::Issuing(calls));
        }
        self.in_turn(|| match self.begin(calls)? {
            [] => Ok(()),
            [call] if !call.signature().op.is_transfer() => {
                let _span = self.span(call).entered();
                self.backend.collective_now(call).map_err(|error| self.fail(error))
            }
            calls => block_on(self.pass_on(calls)),
        })
    }

    /// Runs `work` on this thread, after the rank's earlier calls.
    #[inline(always)]
    pub(super) fn in_turn<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        may_block()?;
        self.lane.may_wait()?;
        let _turn = self.lane.turn();
        let unwinding = Unwinding(self);
        let result = work();
        std::mem::forget(unwinding);
        result
    }

    #[inline(always)]
    fn span(&self, call: &Call<'_>) -> tracing::Span {
        let Signature { op, site, .. } = call.signature();
        tracing::debug_span!("call", %op, comm = self.name(), rank = self.rank(), %site)
    }

    /// Starts a call or a group whose turn it is, and gives the calls that are left for the backend.
    #[inline(always)]
    pub(super) fn begin<'c, 'a>(&self, calls: &'c mut [Call<'a>]) -> Result<&'c mut [Call<'a>]> {
        self.usable()?;
        let rehearses = self.shared.rehearses.load(Relaxed);
        let is_own =
            |call: &Call<'_>| call.signature().op.is_transfer() && call.signature().peer == self.rank();
        if !rehearses && calls.iter().any(is_own) {
            return self.serve_own(calls).map(|others| &mut calls[..others]);
        }
        if self.shared.observed && !calls.is_empty() {
            self.backend.observe(Event::Starting(calls));
        }
        Ok(if rehearses { &mut [] } else { calls })
    }

    pub(super) async fn pass_on(&self, calls: &mut [Call<'_>]) -> Result<()> {
        let Some(first) = calls.first() else { return Ok(()) };
        let (span, is_transfer) = (self.span(first), first.signature().op.is_transfer());
        let work = async {
            if is_transfer {
                return self.backend.transfer(calls).await;
            }
            for call in calls {
                self.backend.collective(call).await?;
            }
            Ok(())
        };
        tracing::Instrument::instrument(work, span).await.map_err(|error| self.fail(error))
    }

    /// Runs the transfers with oneself, moves the others to the front, and counts those.
    fn serve_own(&self, calls: &mut [Call<'_>]) -> Result<usize> {
        let is_own = |call: &Call<'_>| call.signature().peer == self.rank();
        calls.sort_by_key(is_own);
        let others = calls.partition_point(|call| !is_own(call));
        let mut own = self.shared.own.lock();
        if let Some(Refusal { call, reason }) = own.starved(&calls[others..]) {
            return Err(self.refuse(&call, reason, Error::Invalid));
        }
        self.backend.observe(Event::Starting(calls));
        own.serve(&mut calls[others..], &self.shared.identity, self.backend.device())
            .map_err(|error| self.fail(error))?;
        Ok(others)
    }
}
