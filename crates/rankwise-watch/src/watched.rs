//! A transport as a communicator.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use rankwise_core::{
    Call, Communicator, Device, Distance, Error, Event, Fence, HostMemory, Identity, Imported, Reason,
    Result, Span, async_trait, derive,
};

use crate::job::Job;
use crate::log::Channel;
use crate::node::QuickLock;
use crate::setup::survivors;
use crate::{Flight, Setup, Transport};

/// How long a transport's bare error waits for the watch to explain it.
const EXPLANATION_TIME: Duration = Duration::from_millis(1500);

pub(crate) struct Watched {
    /// `None` once it is closed.
    transport: QuickLock<Option<Box<dyn Transport>>>,
    job: Arc<Job>,
    id: u64,
    channel: Arc<Channel>,
    /// The communicator that was first shrunk to give this one, and the attempts since.
    lineage: (Arc<str>, u64),
    /// The time-out of the last call on a backend with a device, in milliseconds.
    timeout: AtomicU64,
    closed: AtomicBool,
}

impl Watched {
    /// Makes this rank's end of `identity`: by `own_way`, or if that gives nothing by the connector.
    pub(crate) fn connect(
        job: &Arc<Job>,
        identity: Identity,
        own_way: impl FnOnce(&Setup<'_>) -> Result<Option<Box<dyn Transport>>>,
    ) -> Result<Watched> {
        let setup = Setup::new(job, &identity);
        let transport =
            own_way(&setup).and_then(|made| made.map_or_else(|| job.connector.connect(&setup), Ok));
        let transport = transport.map_err(|error| setup.fail(error))?;
        let channel = Channel::new(identity.clone(), transport.monitor());
        let id = job.log.lock().open(channel.clone());
        job.trace.iter().for_each(|trace| trace.write(|lines| lines.declare(&identity)));
        let (lineage, timeout) = ((identity.name().clone(), 0), (job.timeout.as_millis() as u64).into());
        Ok(Watched {
            transport: QuickLock::new(Some(transport)),
            job: job.clone(),
            id,
            channel,
            lineage,
            timeout,
            closed: false.into(),
        })
    }

    /// Runs `calls` by `run`, which must [`note`](Self::note) them before it waits.
    #[inline(always)]
    fn run(
        &self,
        calls: &mut [Call<'_>],
        run: impl FnOnce(&mut dyn Transport, &mut [Call<'_>], &mut Option<u64>) -> Result<Flight>,
    ) -> Result<()> {
        let (job, mut transport, mut number) = (&*self.job, self.transport.lock(), None);
        let (None, Some(transport)) = (self.channel.failed.get(), transport.as_deref_mut()) else {
            return Err(self.explain(Error::Invalid("the communicator is closed".into()), calls));
        };
        let mut outcome = Ok(());
        if !job.compares {
            let number = self.note(calls, &mut number);
            self.timeout
                .store(calls[0].timeout().map_or(u64::MAX, |timeout| timeout.as_millis() as u64), Relaxed);
            if transport.needs_agreement(calls) {
                outcome = job.await_agreement(&self.channel, number);
            }
        }
        let outcome = outcome.and_then(|()| run(transport, calls, &mut number));
        let number = self.note(calls, &mut number);
        let outcome = match outcome {
            Ok(Flight::Done) => Ok(()),
            Ok(Flight::Enqueued(ticket)) => {
                job.log.lock().enqueued(ticket);
                Ok(())
            }
            Err(error) => Err(self.explain(error, calls)),
        };
        job.log.returned.store(number, Release);
        outcome
    }

    /// The `number` of `calls` in the log, where they are entered if they have none.
    #[inline(always)]
    fn note(&self, calls: &[Call<'_>], number: &mut Option<u64>) -> u64 {
        *number.get_or_insert_with(|| self.job.log.lock().begin(self.id, calls))
    }

    /// The best account of why `calls` have failed. They stay open meanwhile, so that a pool shows them.
    #[cold]
    fn explain(&self, error: Error, calls: &[Call<'_>]) -> Error {
        if self.channel.failed.get().is_none() && matches!(error, Error::Mismatch(_) | Error::Backend(_)) {
            let silence = self.job.tell(|node| {
                node.ask(true);
                node.silence
            });
            // The news of a loss may have to wait until a frozen rank on its way has been given up.
            let is_loss = matches!(error, Error::Backend(_)) && self.channel.monitor.errors_are_losses();
            let patience = EXPLANATION_TIME + if is_loss { silence } else { Duration::ZERO };
            self.job.wait(Some(Instant::now() + patience), |_| self.channel.failed.get().map(drop));
        }
        self.abort(&error);
        self.channel.failed.get().unwrap_or(&error).during(self.job.rank, calls[0].signature())
    }

    fn shrink_now(&self) -> Result<Watched> {
        let (lineage, mut generation) = self.lineage.clone();
        let mut members = self.channel.identity.clone();
        loop {
            members = survivors(&self.job, &members, &lineage, &mut generation)?;
            match Watched::connect(&self.job, members.clone(), |_| Ok(None)) {
                Ok(mut child) => {
                    self.job.forget_cause();
                    child.lineage = (lineage, generation);
                    return Ok(child);
                }
                // Another rank has gone meanwhile.
                Err(Error::Failed { rank, .. }) if rank != self.job.rank => {}
                Err(error) => return Err(error),
            }
        }
    }
}

#[async_trait]
impl Communicator for Watched {
    fn identity(&self) -> &Identity {
        &self.channel.identity
    }

    async fn transfer(&self, calls: &mut [Call<'_>]) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        self.run(calls, |transport, calls, number| {
            self.note(calls, number);
            transport.transfer(calls)
        })
    }

    async fn collective(&self, call: &mut Call<'_>) -> Result<()> {
        self.collective_now(call)
    }

    fn collective_now(&self, call: &mut Call<'_>) -> Result<()> {
        self.run(std::slice::from_mut(call), |transport, calls, number| {
            transport.collective_noted(&mut calls[0], &mut |call| {
                _ = self.note(std::slice::from_ref(call), number)
            })
        })
    }

    async fn split(
        self: Arc<Self>,
        call: &mut Call<'_>,
        number: u64,
    ) -> Result<Option<Arc<dyn Communicator>>> {
        let mut table = Vec::new();
        self.collective(&mut derive::choices(call, self.identity(), &mut table)?).await?;
        let own_way = |child: Option<(usize, &Setup<'_>)>| {
            self.transport.lock().as_mut().map_or(Ok(None), |transport| transport.split(child))
        };
        let Some((identity, ranks)) = derive::child(self.identity(), &table, number) else {
            return own_way(None).map(|_| None);
        };
        // A child's lowest member stands for its colour, which may be too large for a vendor's library.
        let color = ranks.into_iter().min().unwrap_or_default();
        Ok(Some(Arc::new(Watched::connect(&self.job, identity, |setup| own_way(Some((color, setup))))?)))
    }

    async fn shrink(&self) -> Result<Arc<dyn Communicator>> {
        let failure = self.channel.failed.get().map(|cause| (self.identity().name().clone(), cause.clone()));
        self.job.tell(|node| node.recovering = failure);
        let child = self.shrink_now();
        self.channel.shrunk.get_or_init(|| ());
        self.job.tell(|node| node.recovering = None);
        Ok(Arc::new(child?))
    }

    fn enqueues(&self) -> bool {
        true
    }

    fn distance(&self, peer: usize) -> Distance {
        let Job { rank, hosts, processes, .. } = &*self.job;
        match () {
            () if processes[peer] == processes[*rank] => Distance::Process,
            () if hosts[peer] == hosts[*rank] => Distance::Host,
            () => Distance::Remote,
        }
    }

    fn export(&self, span: Span) -> Result<Option<Vec<u8>>, Reason> {
        self.job.connector.export(span).map(Some).ok_or_else(Reason::unexportable)
    }

    fn import(&self, ticket: &[u8], len: usize, on_device: bool) -> Result<Imported> {
        self.job.connector.import(ticket, len, on_device)
    }

    fn alloc(&self, bytes: usize) -> Result<HostMemory> {
        self.job.connector.alloc(bytes)
    }

    fn device(&self) -> Option<&Arc<dyn Device>> {
        self.job.connector.device()
    }

    fn fence(&self) -> Option<Fence> {
        if self.job.compares || self.closed.load(Relaxed) {
            return None;
        }
        let (job, id, channel) = (self.job.clone(), self.id, self.channel.clone());
        let (call, ticket) = (job.log.lock().started, channel.monitor.ticket());
        let timeout =
            Some(self.timeout.load(Relaxed)).filter(|&millis| millis != u64::MAX).map(Duration::from_millis);
        Some(Box::new(move || {
            job.await_agreement(&channel, call)?;
            job.await_device(id, &channel, ticket?, timeout)
        }))
    }

    fn check(&self) -> Result<()> {
        self.channel.failed.get().cloned().map_or(Ok(()), Err)
    }

    fn abort(&self, error: &Error) {
        self.job.tell(|node| node.fail(self.id, error, Instant::now()));
        self.job.note_cause(self.channel.failed.get().unwrap_or(error).seen_from_afar(self.job.rank));
    }

    fn close(&self) -> Result<()> {
        if self.closed.load(Relaxed) {
            return Ok(());
        }
        let job = &self.job;
        let is_busy = job.log.lock().open_on(self.id).is_some();
        let settled = match job.cause() {
            // Those that wait for this rank here should hear why it has left.
            Some(cause) if is_busy || job.log.lock().channels().count() > 1 && std::thread::panicking() => {
                self.abort(&cause);
                Ok(())
            }
            _ => self.fence().filter(|_| is_busy).map_or(Ok(()), |fence| fence()),
        };
        self.closed.store(true, Relaxed);
        let is_last = {
            let (mut node, mut log) = (job.desk.node.lock(), job.log.lock());
            log.fail(self.id);
            log.close(self.id);
            node.forget_stamps(self.identity().name());
            node.has_closed = true;
            log.channels().next().is_none()
        };
        job.tell(|node| node.withdraw_if_closed(self.identity().name(), Instant::now()));
        drop(self.transport.lock().take());
        if is_last {
            job.leave();
        }
        settled
    }

    fn recent_calls(&self) -> Option<String> {
        Some(self.job.log.lock().record(self.job.rank, self.job.hosts.len(), true))
    }

    fn observes_calls(&self) -> bool {
        self.job.trace.is_some()
    }

    fn observe(&self, event: Event<'_, '_>) {
        let identity = self.identity();
        match (event, &self.job.trace) {
            (Event::Starting(calls), Some(trace)) => {
                trace.write(|lines| lines.calls(identity, calls.iter().map(Call::signature)))
            }
            (Event::Refused(refusal), trace) => {
                self.job.note_cause(Error::Invalid(refusal.message(identity)).seen_from_afar(self.job.rank));
                trace
                    .iter()
                    .filter(|_| refusal.shows_in_a_trace(identity))
                    .for_each(|trace| trace.write(|lines| lines.calls(identity, [&refusal.call])));
            }
            (Event::Leaked(leak), _) => tracing::warn!("{leak}"),
            _ => {}
        }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        // Only `close` can report an error.
        let _ = self.close();
    }
}
