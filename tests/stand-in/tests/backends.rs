//! The NCCL and RCCL backends, through their real loading path, with a thread for each rank.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwise::exchange::Plan;
use rankwise::{Backend, Comm, Failure, Init, MemoryStore, ReduceOp};

fn job(
    init: Init,
    size: usize,
    rank: impl Fn(Comm) -> Result<(), Failure> + Sync,
) -> Vec<Result<(), Failure>> {
    let store = Arc::new(MemoryStore::default());
    std::thread::scope(|scope| {
        let start = |number| {
            let (init, rank) = (init.clone().store(number, size, store.clone()), &rank);
            scope.spawn(move || rank(init.connect()?))
        };
        (0..size).map(start).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn on(backend: Backend) -> Init {
    Init::new().backend(backend).timeout(Duration::from_secs(60))
}

fn passes(results: Vec<Result<(), Failure>>) {
    assert!(results.iter().all(Result::is_ok), "{results:#?}");
}

fn all_fail_with(results: Vec<Result<(), Failure>>, text: &str) {
    assert!(
        results.iter().all(|result| result.as_ref().is_err_and(|failure| failure.message().contains(text))),
        "{results:#?}"
    );
}

mod nccl {
    rankwise_conformance::suite!(|size, case| super::passes(super::job(
        super::on(rankwise::Backend::Nccl),
        size,
        case
    )));
}

mod rccl {
    rankwise_conformance::suite!(|size, case| super::passes(super::job(
        super::on(rankwise::Backend::Rccl),
        size,
        case
    )));
}

#[test]
fn a_gpu_build_uses_the_gpu_of_its_local_rank_unasked() {
    passes(job(Init::new(), 3, |comm| {
        assert_eq!(comm.device().map(|device| device.id().ordinal), Some(comm.rank() as u32));
        Ok(())
    }));
}

#[test]
fn two_ranks_on_one_gpu_get_an_explanation() {
    all_fail_with(job(on(Backend::Rccl).device(1), 2, |_| Ok(())), "ranks 0 and 1 are on the same GPU");
    all_fail_with(job(on(Backend::Nccl).device(10), 1, |_| Ok(())), "no device 10");
}

#[test]
fn a_start_that_fails_has_the_librarys_message_and_one_that_hangs_times_out() {
    all_fail_with(
        job(on(Backend::Nccl), 9, |_| Ok(())),
        "NCCL: invalid usage: the stand-in was told to fail",
    );
    all_fail_with(
        job(on(Backend::Rccl).timeout(Duration::from_secs(5)), 10, |_| Ok(())),
        "was not connected",
    );
}

#[test]
fn a_buffer_on_another_gpu_is_refused() {
    let buffers = Mutex::new(HashMap::new());
    passes(job(on(Backend::Nccl), 2, |comm| {
        buffers.lock().unwrap().insert(comm.rank(), comm.alloc_device::<f32>(4)?);
        comm.barrier()?;
        let mut theirs = buffers.lock().unwrap().remove(&(1 - comm.rank())).unwrap();
        let error = comm.all_reduce_in_place(&mut theirs, ReduceOp::Sum).unwrap_err().to_string();
        assert!(error.contains(&format!("a buffer is on CUDA device {}", 1 - comm.rank())), "{error}");
        Ok(())
    }));
}

#[test]
fn calls_of_a_known_kind_return_before_their_peers_come_and_outlive_their_buffers() {
    let issued = std::sync::Barrier::new(2);
    passes(job(on(Backend::Rccl), 2, |comm| {
        let mut sum = comm.to_device(&[1u32; 8])?;
        comm.all_reduce_in_place(&mut sum, ReduceOp::Sum)?;
        let dropped = comm.to_device(&[5u32; 8])?;
        (comm.rank() == 1).then(|| issued.wait());
        comm.all_reduce(&dropped, &mut sum, ReduceOp::Sum)?;
        drop(dropped);
        (comm.rank() == 0).then(|| issued.wait());
        assert_eq!(comm.to_host(&sum)?, [10; 8]);
        Ok(())
    }));
}

#[test]
fn a_disagreement_beside_the_stream_shows_without_a_wait() {
    passes(job(on(Backend::Nccl), 2, |comm| {
        let mut data = comm.to_device(&[1.0f32; 8])?;
        comm.all_reduce_in_place(&mut data, ReduceOp::Sum)?;
        comm.all_reduce_in_place(&mut data, [ReduceOp::Sum, ReduceOp::Max][comm.rank()])?;
        let mut checks =
            (0..3000).map(|_| std::thread::sleep(Duration::from_millis(10))).map(|()| comm.check());
        let error = checks.find_map(Result::err).unwrap().to_string();
        assert!(
            error.starts_with("mismatch") && error.contains("max") && error.contains("backends.rs"),
            "{error}"
        );
        Ok(())
    }));
}

#[test]
fn a_step_whose_graph_would_not_be_what_was_checked_is_refused() {
    passes(job(on(Backend::Nccl), 2, |comm| {
        let allocates = |comm: &Comm, _: &mut ()| {
            comm.all_reduce_in_place(&mut comm.alloc_device::<u8>(1)?, ReduceOp::Sum)
        };
        assert!(Plan::build(&comm, (), allocates).err().unwrap().to_string().contains("cannot allocate"));
        let swaps =
            Plan::build(&comm, [comm.to_device(&[1u32])?, comm.to_device(&[0])?], |comm, [from, to]| {
                std::mem::swap(from, to);
                comm.all_reduce(from, to, ReduceOp::Sum)
            });
        assert!(swaps.err().unwrap().to_string().contains("changed since it was built"));
        Ok(())
    }));
}

#[test]
fn a_plan_on_device_memory_is_a_graph_that_keeps_its_buffers() {
    passes(job(on(Backend::Rccl), 2, |comm| {
        assert!(comm.broadcast(&mut [0u8], 9).is_err());
        let mut plan = Plan::build(&comm.label("step"), comm.to_device(&[1u32])?, |comm, sum| {
            comm.all_reduce_in_place(sum, ReduceOp::Sum)
        })?;
        assert!(plan.is_graph());
        (0..700).try_for_each(|_| plan.replay())?;
        *plan.buffers()? = comm.to_device(&[1, 2])?;
        comm.barrier()?;
        assert!(plan.replay().unwrap_err().to_string().contains("changed since it was built"));
        Ok(())
    }));
}
