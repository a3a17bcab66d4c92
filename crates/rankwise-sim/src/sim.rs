//! Setting up and running a simulation.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rankwise_check::{Report, Verdict};
use rankwise_core::wait::{block_on, on_shared_thread, panic_text};
use rankwise_core::{Backend, Comm, Error, Failure, default_timeout};

use crate::backend::{Member, Simulated};
use crate::mover::{Engine, Host};
use crate::schedule::{QUICK, STEADY, Schedule};
use crate::world::{End, World};
use crate::{Fault, Outcome, Placement};

/// A simulated job. Each run starts afresh, and any number may run side by side.
#[derive(Clone, Debug)]
#[must_use = "a simulation does nothing until it is run"]
pub struct Sim {
    size: usize,
    wall_limit: Option<Duration>,
    imitated: Option<Backend>,
    layout: Vec<Placement>,
    #[cfg(feature = "cuda")]
    gpu: Option<usize>,
    schedule: Option<(u64, Duration)>,
    faults: Vec<(usize, u64, Fault)>,
}

/// A simulation that is under way.
struct Job {
    world: Arc<World>,
    comms: Vec<Comm>,
    wall_limit: Duration,
}

impl Sim {
    /// A job of `size` ranks.
    ///
    /// # Panics
    /// If `size` is 0.
    pub fn new(size: usize) -> Sim {
        assert!(size > 0, "a job needs at least one rank");
        Sim {
            size,
            wall_limit: None,
            imitated: None,
            layout: (0..size).map(|rank| Placement { host: 0, process: rank, device: rank }).collect(),
            #[cfg(feature = "cuda")]
            gpu: None,
            schedule: None,
            faults: Vec::new(),
        }
    }

    /// Sets how long no rank may make a call before the simulator prints what each is doing and ends the
    /// process. The default is `RANKWISE_TIMEOUT`, or ten minutes.
    pub fn wall_limit(self, limit: Duration) -> Sim {
        Sim { wall_limit: Some(limit), ..self }
    }

    /// Refuses what `backend` would refuse: device memory if it has no device, layouts that it cannot run on, and
    /// memory that it cannot share.
    pub fn imitate(self, backend: Backend) -> Sim {
        Sim { imitated: Some(backend), ..self }
    }

    /// Says where each rank is, which decides what it can map. By default all are on one host, each with a
    /// process and a device of its own.
    pub fn layout(self, location: impl Fn(usize) -> Placement) -> Sim {
        Sim { layout: (0..self.size).map(location).collect(), ..self }
    }

    /// Puts all ranks on the real CUDA device `ordinal`, each with a stream of its own. It needs the driver alone.
    #[cfg(feature = "cuda")]
    pub fn on_gpu(self, ordinal: usize) -> Sim {
        Sim { gpu: Some(ordinal), ..self }
    }

    fn engine(&self) -> Result<Arc<dyn Engine>, Error> {
        #[cfg(feature = "cuda")]
        if let Some(ordinal) = self.gpu {
            return Ok(Arc::new(crate::gpu::OnGpu::new(ordinal, self.size)?));
        }
        Ok(Arc::new(Host))
    }

    /// Runs under the schedule of `seed`, as [`explore`](Self::explore) does.
    pub fn seed(self, seed: u64) -> Sim {
        Sim { schedule: Some((seed, STEADY)), ..self }
    }

    /// Lets `fault` happen to the world rank `rank` at its call number `call`. Calls are counted from 0
    /// over all communicators, and a group is one call. A run that would succeed without coming to it fails.
    ///
    /// # Panics
    /// If there is no such rank.
    #[track_caller]
    pub fn inject(mut self, rank: usize, call: u64, fault: Fault) -> Sim {
        assert!(rank < self.size, "there is no rank {rank} among {}", self.size);
        self.faults.push((rank, call, fault));
        self
    }

    fn start(&self, records: bool, loose: bool) -> Result<Job, Error> {
        let devices = crate::layout::devices(&self.layout, self.imitated)?;
        let mut world = World::new(self.size, self.engine()?);
        world.schedule = replayed_seed()?
            .map(|seed| (seed, STEADY))
            .or(self.schedule)
            .map(|(seed, unit)| Schedule::new(seed, unit));
        (world.faults, world.records, world.layout) = (self.faults.clone(), records, self.layout.clone());
        world.has_shm = !self.imitated.is_some_and(Backend::has_device)
            || self.layout.iter().all(|at| at.host == self.layout[0].host);
        let (members, world) = (world.members(), Arc::new(world));
        let wall_limit = self.wall_limit.map_or_else(default_timeout, Ok)?;
        let comms = (0..self.size).map(|rank| {
            let device = self
                .imitated
                .is_none_or(Backend::has_device)
                .then(|| world.engine.device(rank, devices[rank]));
            Comm::new(Simulated::world(Member { world: world.clone(), rank, device, loose }, members.clone()))
        });
        Ok(Job { comms: comms.collect(), world, wall_limit })
    }

    /// Runs `program` on a thread for each rank, and gives what each returned.
    ///
    /// # Errors
    /// With a report if a rank returns an error or panics. Also, even if the program ignores the error, if
    /// ranks disagree, if a call can never complete, or if a message to oneself is never received.
    pub fn run<T: Send>(
        &self,
        program: impl Fn(Comm) -> Result<T, Failure> + Sync,
    ) -> Result<Vec<T>, Report> {
        self.on_threads(false, &program).into_result()
    }

    /// As [`run`](Self::run), but keeps each rank's result and calls. Memory grows with the calls.
    pub fn record<T: Send>(&self, program: impl Fn(Comm) -> Result<T, Failure> + Sync) -> Outcome<T> {
        self.on_threads(true, &program)
    }

    fn on_threads<T: Send>(
        &self,
        records: bool,
        program: &(dyn Fn(Comm) -> Result<T, Failure> + Sync),
    ) -> Outcome<T> {
        let Job { world, comms, wall_limit } = match self.start(records, false) {
            Ok(job) => job,
            Err(error) => return self.unstarted(&error),
        };
        let rank_main = |comm: Comm| {
            let ended = catch_unwind(AssertUnwindSafe(|| program(comm.clone())));
            let result = note_end(&world, &comm, ended);
            finish(&world, &comm, result, comm.close())
        };
        let results = std::thread::scope(|scope| {
            let spawn = |comm: Comm| {
                let (handle, rank_main) = (comm.clone(), &rank_main);
                let thread = std::thread::Builder::new().name(format!("rank {}", comm.rank()));
                thread.spawn_scoped(scope, move || rank_main(handle)).map_err(|error| {
                    let failure =
                        Failure::from(format!("cannot start its thread ({error}); run_async needs none"));
                    finish(&world, &comm, note_end(&world, &comm, Ok(Err(failure))), Ok(()))
                })
            };
            let threads: Vec<_> = comms.into_iter().map(spawn).collect();
            world.watch(wall_limit, true);
            let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(|thread| thread.map_or_else(|unstarted| unstarted, join)).collect()
        });
        conclude(&world, results)
    }

    /// As [`run`](Self::run), but each rank is a task on the calling thread, so that a hundred thousand
    /// fit. The ranks make their calls with [`Comm::start`] and await them; a blocking call is an error.
    pub fn run_async<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        program: impl Fn(Comm) -> F,
    ) -> Result<Vec<T>, Report> {
        let Job { world, comms, wall_limit } =
            self.start(false, false).map_err(|error| Report::of_error(&error))?;
        let rank_main = async |comm: Comm| {
            let ended = AssertUnwindSafe(async { program(comm.clone()).await }).catch_unwind().await;
            let result = note_end(&world, &comm, ended);
            let closed = comm.start().synchronize().await.and(comm.close());
            (comm.rank(), finish(&world, &comm, result, closed))
        };
        let mut results: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| world.watch(wall_limit, true));
            on_shared_thread(|| {
                block_on(comms.into_iter().map(rank_main).collect::<FuturesUnordered<_>>().collect())
            })
        });
        results.sort_unstable_by_key(|(rank, _)| *rank);
        conclude(&world, results.into_iter().map(|(_, result)| result).collect()).into_result()
    }

    /// The ranks' communicators, for a test that drives them itself. Faults come as the errors of calls,
    /// and a rank has finished when its last handle is dropped.
    ///
    /// # Panics
    /// If `RANKWISE_TIMEOUT` or `RANKWISE_SEED` is malformed.
    #[must_use]
    pub fn comms(&self) -> Vec<Comm> {
        let Job { world, comms, wall_limit } =
            self.start(false, true).unwrap_or_else(|error| panic!("{error}"));
        std::thread::spawn(move || world.watch(wall_limit, false));
        comms
    }

    /// Runs `program` under the schedules of the seeds below `seeds`, or of `RANKWISE_SEED` alone if that
    /// is set. A schedule varies which rank goes first, the order in which a rank's threads issue calls,
    /// when non-blocking calls complete, and the order of float sums.
    ///
    /// # Errors
    /// With the report of a run that failed, which names its seed. A seed that fails again with its delays
    /// stretched, as a replay has them, is preferred.
    pub fn explore<T: Send>(
        &self,
        seeds: u64,
        program: impl Fn(Comm) -> Result<T, Failure> + Sync,
    ) -> Result<(), Report> {
        let run = |seed, unit| Sim { schedule: Some((seed, unit)), ..self.clone() }.run(&program).map(drop);
        if !matches!(replayed_seed(), Ok(None)) {
            return run(0, STEADY);
        }
        let mut unsteady = Ok(());
        for seed in 0..seeds {
            if let Err(report) = run(seed, QUICK) {
                run(seed, STEADY)?;
                unsteady = unsteady.and(Err(report));
            }
        }
        unsteady
    }

    /// Runs `program` once without `fault`, and then once for each call of each rank with `fault` injected
    /// there. `check` gets the rank, the call's number and the outcome of each of those runs.
    ///
    /// # Errors
    /// If the run without the fault fails.
    ///
    /// # Panics
    /// If `check` does, with the fault and its report.
    #[track_caller]
    pub fn sweep<T: Send>(
        &self,
        fault: Fault,
        program: impl Fn(Comm) -> Result<T, Failure> + Sync,
        mut check: impl FnMut(usize, u64, Outcome<T>),
    ) -> Result<(), Report> {
        let plain = self.record(&program);
        plain.report.map_or(Ok(()), Err)?;
        for (rank, steps) in plain.steps.iter().enumerate() {
            for call in 0..steps.len() as u64 {
                let outcome = self.clone().inject(rank, call, fault).record(&program);
                let report = outcome.report.as_ref().map_or("no report".into(), Report::to_string);
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| check(rank, call, outcome))) {
                    panic!(
                        "{}\nwith {fault:?} at call {call} of rank {rank}, which gave\n{report}",
                        panic_text(&*panic)
                    );
                }
            }
        }
        Ok(())
    }

    fn unstarted<T>(&self, error: &Error) -> Outcome<T> {
        let results = (0..self.size).map(|_| Err(error.into())).collect();
        let report = Some(Report::new(Verdict::Failed, error.to_string()));
        Outcome { results, report, steps: vec![Vec::new(); self.size], elapsed: Duration::ZERO }
    }
}

fn replayed_seed() -> Result<Option<u64>, Error> {
    let text = rankwise_core::variable("RANKWISE_SEED").map(|text| text.to_string_lossy().into_owned());
    let malformed =
        |text: &str| Error::Setup(format!("RANKWISE_SEED is {text:?}, but must be the number from a report"));
    text.map(|text| text.trim().parse().map_err(|_| malformed(&text))).transpose()
}

/// Tells the world how a rank's closure ended, before its remaining calls are waited for.
fn note_end<T>(
    world: &World,
    comm: &Comm,
    ended: std::thread::Result<Result<T, Failure>>,
) -> Result<T, Failure> {
    let panicked = ended.is_err();
    let result = ended.unwrap_or_else(|panic| Err(panic_text(&*panic).into()));
    if let Err(failure) = &result {
        world.fail(comm.rank(), &if panicked { End::Panicked(failure) } else { End::Failed(failure) });
    }
    result
}

fn finish<T>(
    world: &World,
    comm: &Comm,
    mut result: Result<T, Failure>,
    closed: Result<(), Error>,
) -> Result<T, Failure> {
    // The world knows of every other error: this one is of a non-blocking call that nobody waited for.
    if let (Ok(_), Err(error @ (Error::Invalid(_) | Error::Unsupported(_)))) = (&result, closed) {
        result = note_end(world, comm, Ok(Err(error.into())));
    }
    world.finish(comm.rank()).map_or(result, |death| Err(death.into()))
}

fn conclude<T>(world: &World, results: Vec<Result<T, Failure>>) -> Outcome<T> {
    let (report, elapsed) = world.conclude();
    let report = report.or_else(|| {
        let made = |rank: usize| world.own[rank].started.load(std::sync::atomic::Ordering::Relaxed);
        let (rank, call, fault) = world.faults.iter().find(|&&(rank, call, _)| made(rank) <= call)?;
        Some(Report::new(
            Verdict::Invalid,
            format!("rank {rank} never came to call {call}, so the injected {fault:?} did not happen"),
        ))
    });
    let steps = world.own.iter().map(|own| std::mem::take(&mut *own.steps.lock())).collect();
    Outcome { results, report, steps, elapsed }
}
