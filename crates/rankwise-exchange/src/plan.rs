//! A step that is checked once and replayed many times.

use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_check::Verdict;
use rankwise_check::trace::{Reader, Writer};
use rankwise_core::{
    Call, Comm, Communicator, Device, Error, Event, Graph, Identity, Memory, Result, Signature, Wrapper,
    async_trait,
};

use crate::values::{broadcast, encode, gather};

/// A call, with the addresses of its buffers.
type Line = (Signature, [usize; 2]);

fn line(call: &Call<'_>) -> Line {
    (call.signature().clone(), [call.spans().0.ptr.addr(), call.spans().1.ptr.addr()])
}

/// What a line puts on the stream. Its label and its count of refusals depend on the handle too.
fn work((call, addresses): &Line) -> impl PartialEq {
    (call.op, call.dtype, call.count, &call.counts, call.reduce, call.root, call.peer, addresses)
}

/// A rank's calls and groups.
#[derive(Default, PartialEq)]
struct Script {
    steps: Vec<Vec<Line>>,
    /// Whether a call involves the host, and so cannot be in a graph.
    uses_host: bool,
    refusal: Option<String>,
}

struct Recorder {
    comm: Comm,
    script: Arc<Mutex<Script>>,
}

#[async_trait]
impl Communicator for Recorder {
    fn identity(&self) -> &Identity {
        self.comm.identity()
    }

    /// A rehearsal passes on no call, so only a derived `split` comes here.
    async fn transfer(&self, _: &mut [Call<'_>]) -> Result<()> {
        Err(Error::Unsupported("a plan cannot split its communicator".into()))
    }

    fn device(&self) -> Option<&Arc<dyn Device>> {
        self.comm.device()
    }

    fn observe(&self, event: Event<'_, '_>) {
        let mut script = self.script.lock();
        match event {
            Event::Starting(calls) => {
                let is_own = |call: &Signature| call.op.is_transfer() && call.peer == self.comm.rank();
                script.uses_host |=
                    calls.iter().any(|call| call.memory() == Memory::Host || is_own(call.signature()));
                script.steps.push(calls.iter().map(line).collect());
            }
            Event::Refused(refusal) => drop(script.refusal.get_or_insert(refusal.message(self.identity()))),
            _ => {}
        }
    }
}

/// Notes the calls that go into a graph.
struct Captured(Arc<Mutex<Vec<Line>>>);

#[async_trait]
impl Wrapper for Captured {
    async fn collective(&self, call: &mut Call<'_>, inner: &dyn Communicator) -> Result<()> {
        self.0.lock().push(line(call));
        inner.collective(call).await
    }

    async fn transfer(&self, calls: &mut [Call<'_>], inner: &dyn Communicator) -> Result<()> {
        self.0.lock().extend(calls.iter().map(line));
        inner.transfer(calls).await
    }
}

/// Fails the communicator, since the other members' graphs would wait for this one's.
fn changed(comm: &Comm) -> Error {
    let cause = "a plan's buffers or calls have changed since it was built; write into its buffers, or build it again";
    comm.abort(cause);
    Error::Invalid(cause.into())
}

/// What a rank tells rank 0: its trace or why it has none, and whether it uses the host.
type Submission = (Result<String>, bool);

/// Whether all ranks' scripts can be graphs, or why they do not match.
fn judge(submissions: Vec<Submission>) -> Result<bool> {
    let (mut reader, on_device) = (Reader::default(), submissions.iter().all(|(_, uses_host)| !uses_host));
    let unreadable = |error| Error::Invalid(format!("a rank's plan cannot be read: {error}"));
    for (trace, _) in submissions {
        reader.read("the plan", trace?.as_bytes()).map_err(unreadable)?;
    }
    let report = reader.finish().map_err(unreadable)?.judge();
    if report.verdict == Verdict::Ok { Ok(on_device) } else { Err(report.to_error()) }
}

type Step<B> = dyn Fn(&Comm, &mut B) -> Result<()> + Send + Sync;

/// A step that repeats: recorded once, checked across all ranks before any data moves, and then replayed.
///
/// If all its calls on all ranks are on GPU memory, a replay is the launch of one graph, whose calls the ranks
/// do not compare again.
pub struct Plan<B> {
    graph: Option<Box<dyn Graph>>,
    script: Script,
    comm: Comm,
    step: Box<Step<B>>,
    buffers: B,
}

fn rehearse<B>(comm: &Comm, step: &Step<B>, buffers: &mut B) -> Result<Script> {
    let script = Arc::default();
    let outcome =
        step(&Comm::rehearsal(Recorder { comm: comm.clone(), script: Arc::clone(&script) }), buffers);
    let mut script: Script = std::mem::take(&mut script.lock());
    script.refusal.take().map_or(outcome, |refusal| Err(Error::Invalid(refusal))).map(|()| script)
}

impl<B: 'static> Plan<B> {
    /// Records the calls that `step` makes on `buffers`, and checks them against the other members'.
    /// `step` runs many times. It must make the same calls each time, on the handle that it is given, and do
    /// nothing else.
    ///
    /// Every member must make this call.
    ///
    /// # Errors
    /// On every member, with a report, if a call is invalid on any or if the calls do not match. No data has
    /// moved then, and the communicator goes on.
    #[track_caller]
    pub fn build(
        comm: &Comm,
        mut buffers: B,
        step: impl Fn(&Comm, &mut B) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Plan<B>> {
        let script = rehearse(comm, &step, &mut buffers);
        let trace = script.as_ref().map_err(Error::clone).map(|script| {
            let mut writer = Writer::new(comm.members().iter().max().map_or(1, |last| last + 1));
            writer.declare(comm.identity());
            script
                .steps
                .iter()
                .for_each(|step| writer.calls(comm.identity(), step.iter().map(|(call, _)| call)));
            writer.take()
        });
        let submission: Submission = (trace, script.as_ref().map_or(true, |script| script.uses_host));
        let on_device: Result<bool> = comm.sequence(async |comm| {
            let all = gather(comm.clone(), encode(&submission), Some(0)).await?;
            broadcast(comm.clone(), if comm.rank() == 0 { encode(&judge(all)) } else { Ok(Vec::new()) }, 0)
                .await
        })?;
        let device = comm.device().filter(|_| on_device == Ok(true));
        let captured = Arc::default();
        let noting = comm.wrap(Captured(Arc::clone(&captured)));
        let graph =
            device.map(|device| device.capture(&mut || step(&noting, &mut buffers))).transpose()?.flatten();
        let script = on_device.and(script)?;
        if graph.is_some() && !captured.lock().iter().map(work).eq(script.steps.iter().flatten().map(work)) {
            return Err(changed(comm));
        }
        Ok(Plan { graph, script, comm: comm.clone(), step: Box::new(step), buffers })
    }

    /// Makes the step's calls. Every member must.
    ///
    /// # Errors
    /// If a graph's buffers have been replaced or resized since it was built.
    #[allow(unsafe_code)]
    pub fn replay(&mut self) -> Result<()> {
        let Some(graph) = &self.graph else { return (self.step)(&self.comm, &mut self.buffers) };
        if rehearse(&self.comm, &*self.step, &mut self.buffers)? != self.script {
            return Err(changed(&self.comm));
        }
        // SAFETY: the step has just lent the same memory, which this plan gives out only once the graph is done.
        self.comm.sequence(async |comm| comm.check().and_then(|()| unsafe { graph.launch() }))
    }

    /// The buffers, once all replays are complete. Results that nobody asks for hold nothing up.
    pub fn buffers(&mut self) -> Result<&mut B> {
        self.comm.synchronize().map(|()| &mut self.buffers)
    }

    /// Whether a replay is the launch of one graph.
    pub fn is_graph(&self) -> bool {
        self.graph.is_some()
    }
}

impl<B> Drop for Plan<B> {
    fn drop(&mut self) {
        // The buffers must outlive the graph's work. An error stays with the communicator.
        self.graph.iter().for_each(|_| drop(self.comm.synchronize()));
    }
}
