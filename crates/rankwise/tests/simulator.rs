//! What the simulator promises beside the rules.

use std::sync::mpsc;
use std::time::Duration;

use rankwise::sim::{Sim, Verdict};
use rankwise::{Backend, Comm, Error, Op, ReduceOp};
use rankwise_check::trace::Reader;

fn sum_of_ranks(comm: &Comm) -> rankwise::Result<u64> {
    let mut sum = [comm.rank() as u64];
    comm.all_reduce_in_place(&mut sum, ReduceOp::Sum).map(|()| sum[0])
}

#[test]
fn a_slow_rank_and_helper_threads_raise_no_alarm() {
    let sums = Sim::new(3).run(|comm| {
        std::thread::sleep(Duration::from_millis(150 * comm.rank() as u64));
        Ok(std::thread::scope(|scope| scope.spawn(|| sum_of_ranks(&comm)).join().unwrap())?)
    });
    assert_eq!(sums.unwrap(), [3; 3]);
}

#[test]
fn tokio_tasks_can_call_and_await() {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap();
    let sums = Sim::new(4).run(|comm| {
        let task = runtime.spawn(async move {
            tokio::time::sleep(Duration::from_millis(40 * comm.rank() as u64)).await;
            comm.start().all_reduce_in_place(vec![1u8], ReduceOp::Sum).await
        });
        Ok(runtime.block_on(task)??[0])
    });
    assert_eq!(sums.unwrap(), [4; 4]);
}

#[test]
fn a_cycle_is_found_while_another_rank_waits_outside_the_library() {
    let (freed, outside) = mpsc::channel();
    let outside = std::sync::Mutex::new(outside);
    let report = Sim::new(3).run(|comm| match comm.rank() {
        2 => Ok(outside.lock().unwrap().recv()?),
        rank => Ok(freed.send(comm.send(&[0u8], 1 - rank).map_or((), |()| panic!("the send completed")))?),
    });
    assert_eq!(report.unwrap_err().verdict, Verdict::Deadlock);
}

#[test]
fn a_rank_stuck_outside_the_library_ends_the_process_with_a_report() {
    const NAME: &str = "a_rank_stuck_outside_the_library_ends_the_process_with_a_report";
    if std::env::var_os(NAME).is_some() {
        let stuck = |comm: Comm| {
            Ok(comm
                .barrier()
                .map(|()| std::thread::sleep(Duration::from_secs(60 * comm.rank() as u64)))
                .and_then(|()| comm.barrier())?)
        };
        return drop(Sim::new(2).wall_limit(Duration::from_secs(2)).run(stuck));
    }
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", NAME])
        .env(NAME, "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success()
            && text.contains("rank 1 made no call for 2s")
            && text.contains("rank 0  barrier"),
        "{text}"
    );
}

#[test]
fn a_hundred_thousand_async_ranks_split_reduce_and_pass_a_token() {
    const SIZE: usize = 100_000;
    let results = Sim::new(SIZE).run_async(async |comm| {
        let half = comm.start().split(Some(comm.rank() % 2), 0).await?.unwrap();
        let [count] = half.start().all_reduce_in_place([1u32], ReduceOp::Sum).await?;
        // One completion sets off a chain through all ranks.
        let incoming = comm.rank().checked_sub(1).map(|left| comm.start().recv([0u8], left));
        (comm.rank() + 1 < SIZE).then(|| comm.start().send([1u8], comm.rank() + 1));
        Ok(count + if let Some(incoming) = incoming { u32::from(incoming.await?[0]) } else { 1 })
    });
    assert!(results.unwrap().iter().all(|&result| result == 50_001));
}

#[test]
fn async_ranks_get_reports_too_and_may_not_block() {
    let report =
        Sim::new(2).run_async(async |comm| Ok(comm.start().send([0u8], 1 - comm.rank()).await?)).unwrap_err();
    assert_eq!(report.verdict, Verdict::Deadlock);
    let report = Sim::new(2).run_async(async |comm| Ok(comm.barrier()?)).unwrap_err();
    assert!(report.to_string().contains("a blocking call in an async rank"), "{report}");
}

#[test]
fn one_thread_can_drive_all_ranks() {
    let mut comms = Sim::new(3).comms();
    let pending: Vec<_> = comms
        .iter()
        .map(|comm| comm.start().all_reduce_in_place([comm.rank() as i32], ReduceOp::Max))
        .collect();
    assert!(pending.into_iter().all(|pending| pending.wait() == Ok([2])));
    comms.pop();
    assert!(matches!(comms[0].barrier(), Err(Error::Deadlock(text)) if text.contains("rank 2")));
}

#[test]
fn simulations_run_side_by_side() {
    let runs: Vec<_> = (1..12)
        .map(|size| std::thread::spawn(move || Sim::new(size).run(|comm| Ok(sum_of_ranks(&comm)?)).unwrap()))
        .collect();
    for (run, size) in runs.into_iter().zip(1u64..) {
        assert_eq!(run.join().unwrap(), vec![size * (size - 1) / 2; size as usize]);
    }
}

#[test]
fn a_recording_has_each_ranks_calls_and_a_trace_with_the_same_verdict() {
    let outcome = Sim::new(2).record(|comm| {
        let own = comm.split(Some(comm.rank()), 0)?.unwrap();
        own.send_recv(&[1u16], 0, &mut [0u16], 0)?;
        own.all_gather_v(&[1u8], &mut [0u8], &[1])?;
        Ok(comm.label("\"\u{1b}").broadcast(&mut [0.0f64; 2], comm.rank())?)
    });
    assert_eq!(
        outcome.calls(1).map(|call| call.op).collect::<Vec<_>>(),
        [Op::Split, Op::Send, Op::Recv, Op::AllGatherV, Op::Broadcast]
    );
    let mut reader = Reader::default();
    reader.read("trace", outcome.trace().as_bytes()).unwrap();
    let (judged, simulated) = (reader.finish().unwrap().judge(), outcome.report.unwrap());
    assert_eq!((judged.to_string(), judged.stuck), (simulated.to_string(), simulated.stuck));
}

#[test]
fn imitating_a_cpu_backend_refuses_device_memory() {
    let program = |comm: Comm| Ok(comm.broadcast(&mut comm.alloc_device::<f32>(4)?, 0)?);
    Sim::new(2).imitate(Backend::Nccl).run(program).unwrap();
    assert!(Sim::new(2).imitate(Backend::Gloo).run(program).unwrap_err().to_string().contains("no device"));
}

#[test]
fn another_ranks_device_memory_is_refused() {
    let comms = Sim::new(2).comms();
    let error = comms[0].send(&comms[1].alloc_device::<u8>(1).unwrap(), 1).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("a buffer is on simulated device 1, but the communicator is on simulated device 0"),
        "{error}"
    );
}
