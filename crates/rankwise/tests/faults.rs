//! Seeded schedules and injected faults.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rankwise::sim::{Fault, Sim, Verdict};
use rankwise::{Comm, Error, Failure, ReduceOp};

fn reduce(comm: &Comm, label: &str) -> rankwise::Result<()> {
    comm.label(label).all_reduce_in_place(&mut [1.0f32], ReduceOp::Sum)
}

/// Two threads issue a collective each. The second is let go just before the first makes its call.
fn racing_threads(comm: Comm) -> Result<(), Failure> {
    std::thread::scope(|scope| {
        let metrics = scope.spawn(|| {
            std::thread::sleep(Duration::from_micros(300));
            reduce(&comm, "metrics")
        });
        Ok(reduce(&comm, "gradients").and(metrics.join().unwrap())?)
    })
}

/// Each bucket's second call is made when its first is seen to be done, the last bucket looked at first.
fn calls_in_order_of_completion(comm: Comm) -> Result<(), Failure> {
    let mut pending: Vec<_> = ["a", "b"]
        .map(|label| (label, comm.label(label).start().all_reduce_in_place([1u8], ReduceOp::Sum)))
        .into();
    std::thread::sleep(Duration::from_micros(300));
    while !pending.is_empty() {
        match pending.iter().rposition(|(_, call)| call.is_done()) {
            Some(done) => drop(comm.label(pending.remove(done).0).start().barrier()),
            None => std::thread::yield_now(),
        }
    }
    Ok(comm.synchronize()?)
}

#[test]
fn exploration_finds_races_that_a_plain_run_passes_and_a_seed_replays_them() {
    for program in [racing_threads, calls_in_order_of_completion] {
        assert!((0..50).any(|_| Sim::new(2).run(program).is_ok()));
        let found = Sim::new(2).explore(100, program).unwrap_err();
        assert_eq!(found.verdict, Verdict::Mismatch);
        assert!(found.to_string().ends_with(&format!("replay: RANKWISE_SEED={}", found.seed.unwrap())));
        let replays = (0..5).map(|_| Sim::new(2).seed(found.seed.unwrap()).run(program));
        assert!(replays.filter_map(Result::err).any(|replayed| replayed.verdict == found.verdict));
    }
}

#[test]
fn exploration_passes_a_sound_program_and_varies_the_order_of_sums() {
    let sum = |comm: Comm| {
        let mut value = [[1e8f32, 1.0, -1e8][comm.rank()]];
        Ok(comm.all_reduce_in_place(&mut value, ReduceOp::Sum).map(|()| value[0])?)
    };
    Sim::new(3).explore(10, sum).unwrap();
    let sums = |seed| Sim::new(3).seed(seed).run(sum).unwrap();
    let all: Vec<_> = (0..12).map(sums).collect();
    assert!(all.contains(&vec![0.0; 3]) && all.contains(&vec![1.0; 3]), "{all:?}");
    assert!((0..12).map(sums).eq(all));
}

fn three_barriers(comm: Comm) -> Result<(), Failure> {
    Ok((0..3).try_for_each(|_| comm.barrier())?)
}

#[test]
fn a_stall_takes_no_real_time_and_times_out_at_ten_minutes() {
    let stalled =
        |seconds| Sim::new(3).inject(1, 2, Fault::Stall(Duration::from_secs(seconds))).record(three_barriers);
    assert!(stalled(599).report.is_none() && stalled(599).elapsed == Duration::from_secs(599));
    let report = stalled(3600).report.unwrap().to_string();
    assert!(report.contains("has waited 600.0s on \"world\" for rank 1"), "{report}");
}

#[test]
fn a_slow_rank_is_late_for_every_call_and_a_lifted_time_out_waits() {
    let outcome = Sim::new(2).inject(0, 1, Fault::Slow(Duration::from_secs(3600))).record(|comm| {
        comm.set_timeout(None);
        three_barriers(comm)
    });
    assert_eq!((outcome.report, outcome.elapsed), (None, Duration::from_secs(7200)));
}

#[test]
fn a_failed_call_is_named_by_the_others_at_every_call() {
    let runs = AtomicUsize::new(0);
    let check = |culprit: usize, _, outcome: rankwise::sim::Outcome<()>| {
        runs.fetch_add(1, SeqCst);
        assert!(outcome.report.unwrap().summary.starts_with(&format!("rank {culprit} ")));
        assert!(
            outcome
                .results
                .iter()
                .all(|result| result.as_ref().is_err_and(|failure| failure.message().contains("injected")))
        );
    };
    Sim::new(3).sweep(Fault::Fail, three_barriers, check).unwrap();
    assert_eq!(runs.into_inner(), 9);
}

#[test]
fn survivors_shrink_and_go_on_wherever_a_rank_is_killed() {
    let program = |mut comm: Comm| {
        let step = |comm: &Comm| {
            let (mut count, next) = ([1u32], (comm.rank() + 1) % comm.size());
            comm.send_recv(&[0u8], next, &mut [0u8], (comm.rank() + comm.size() - 1) % comm.size())?;
            comm.all_reduce_in_place(&mut count, ReduceOp::Sum).map(|()| count[0])
        };
        loop {
            match step(&comm).and_then(|_| step(&comm)) {
                Err(Error::Failed { .. }) => comm = comm.shrink()?,
                count => return Ok((count?, comm.members().to_vec())),
            }
        }
    };
    let check = |victim: usize, _, outcome: rankwise::sim::Outcome<(u32, Vec<usize>)>| {
        let survivors: Vec<_> = (0..4).filter(|&rank| rank != victim).collect();
        assert!(outcome.results[victim].is_err() && outcome.report.unwrap().summary.contains("killed"));
        assert!(
            survivors
                .iter()
                .all(|&rank| outcome.results[rank].as_ref().ok() == Some(&(3, survivors.clone()))),
            "{:?}",
            outcome.results
        );
    };
    Sim::new(4).sweep(Fault::Kill, program, check).unwrap();
}

#[test]
fn a_fault_that_is_never_reached_fails_the_run() {
    let report = Sim::new(2).inject(1, 1, Fault::Kill).run(|comm| Ok(comm.barrier()?)).unwrap_err();
    assert!(report.summary.contains("rank 1 never came to call 1"), "{report}");
}

#[test]
#[should_panic = "with Kill at call 0 of rank 0"]
fn a_sweep_names_the_fault_that_fails_its_check() {
    Sim::new(2)
        .sweep(Fault::Kill, |comm| Ok(comm.barrier()?), |_, _, outcome| assert!(outcome.report.is_none()))
        .unwrap();
}

#[test]
fn the_cause_of_a_failed_call_is_printed_once() {
    let report = Sim::new(3).inject(1, 2, Fault::Fail).run(three_barriers).unwrap_err().to_string();
    assert_eq!(report.matches("an injected fault").count(), 1, "{report}");
}
