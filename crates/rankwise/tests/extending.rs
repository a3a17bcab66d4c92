//! Wrappers and backends of a user's own.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use rankwise::extend::{Call, Communicator, Identity, Wrapper, async_trait};
use rankwise::sim::{Sim, Verdict};
use rankwise::{Comm, Op, ReduceOp, Result, f16};
use rankwise_conformance::{case, simulated};
use rstest::rstest;

struct Log(Arc<Mutex<Vec<Op>>>);

#[async_trait]
impl Wrapper for Log {
    async fn collective(&self, call: &mut Call<'_>, inner: &dyn Communicator) -> Result<()> {
        self.0.lock().unwrap().push(call.signature().op);
        inner.collective(call).await
    }
}

#[test]
fn a_wrapper_on_one_rank_sees_grouped_calls_and_those_of_children() {
    let log = Arc::default();
    let run = Sim::new(2).run(|comm| {
        let comm = if comm.rank() == 0 { comm.wrap(Log(Arc::clone(&log))) } else { comm };
        comm.group(|group| (0..2).for_each(|_| group.barrier()))?;
        Ok(comm.split(Some(0), 0)?.unwrap().start().broadcast([0u8], 0).wait()?)
    });
    assert!(run.is_ok() && *log.lock().unwrap() == [Op::Barrier, Op::Barrier, Op::Broadcast]);
}

struct Compress;

#[async_trait]
impl Wrapper for Compress {
    async fn all_reduce(&self, call: &mut Call<'_>, inner: &dyn Communicator) -> Result<()> {
        let input: Vec<_> = call.input::<f32>()?.iter().copied().map(f16::from_f32).collect();
        let mut output = input.clone();
        inner.collective(&mut call.with_buffers(&input, &mut output)?).await?;
        call.output::<f32>()?.iter_mut().zip(output).for_each(|(wide, narrow)| *wide = narrow.into());
        Ok(())
    }
}

#[test]
fn a_wrapper_can_compress() {
    let sums = Sim::new(2).run(|comm| {
        Ok(comm.wrap(Compress).start().all_reduce_in_place([2049.0f32], ReduceOp::Sum).wait()?)
    });
    assert_eq!(sums.unwrap(), [[4096.0]; 2]);
}

struct AsBits;

#[async_trait]
impl Wrapper for AsBits {
    async fn all_reduce(&self, call: &mut Call<'_>, inner: &dyn Communicator) -> Result<()> {
        inner.collective(&mut call.with_buffers(&[0xffu16], &mut [0])?).await
    }
}

#[test]
fn a_wrapper_cannot_reduce_a_type_that_travels_as_bytes() {
    let report =
        Sim::new(2).run(|comm| Ok(comm.wrap(AsBits).all_reduce_in_place(&mut [1u32], ReduceOp::Sum)?));
    assert!(report.unwrap_err().to_string().contains("u16, which cannot be reduced"));
}

/// Starts the call on a buffer of its own, forgets it, and frees the buffer.
struct Careless;

#[async_trait]
impl Wrapper for Careless {
    async fn broadcast(&self, call: &mut Call<'_>, inner: &dyn Communicator) -> Result<()> {
        let (input, mut output) = (vec![7u8; 1 << 20], vec![0u8; 1 << 20]);
        let mut own = call.with_buffers(&input, &mut output)?;
        let mut future = std::mem::ManuallyDrop::new(inner.collective(&mut own));
        let _ = pin!(&mut *future).poll(&mut Context::from_waker(Waker::noop()));
        Ok(())
    }

    async fn barrier(&self, _: &mut Call<'_>, _: &dyn Communicator) -> Result<()> {
        panic!("the wrapper is broken")
    }
}

#[test]
fn a_forgotten_call_harms_no_memory() {
    let comms = Sim::new(2).comms();
    comms[0].wrap(Careless).start().broadcast([0u8], 0).wait().unwrap();
    assert!(comms[1].start().broadcast(vec![0u8; 1 << 20], 0).wait().unwrap().iter().all(|&byte| byte == 7));
}

#[rstest]
fn a_wrapper_that_panics_fails_the_job(#[values(false, true)] blocking: bool) {
    let report = Sim::new(2).run(|comm| {
        let comm = if comm.rank() == 1 { comm.wrap(Careless) } else { comm };
        Ok(if blocking { comm.barrier() } else { comm.start().barrier().wait() }?)
    });
    let report = report.unwrap_err();
    assert!(
        report.verdict == Verdict::Failed
            && report.summary.starts_with("rank 1 ")
            && report.summary.contains("is broken"),
        "{report}"
    );
}

/// A backend of the two required methods, which borrows the simulator's transfers.
struct Minimal(Comm);

#[async_trait]
impl Communicator for Minimal {
    fn identity(&self) -> &Identity {
        self.0.identity()
    }

    async fn transfer(&self, calls: &mut [Call<'_>]) -> Result<()> {
        let inputs = calls.iter().map(|call| Ok(call.input::<u8>()?.to_vec())).collect::<Result<Vec<_>>>()?;
        self.0.group(|group| {
            for (call, input) in calls.iter_mut().zip(&inputs) {
                match (call.signature().op, call.signature().peer) {
                    (Op::Send, peer) => group.send(input, peer),
                    (_, peer) => group.recv(call.output::<u8>().unwrap(), peer),
                }
            }
        })
    }
}

#[rstest]
fn the_rest_is_derived_from_two_methods(
    #[values(
        "all_reduce_gives_every_rank_the_result",
        "reduce_writes_only_the_root",
        "reduce_scatter_gives_each_rank_its_block",
        "blocks_move_to_where_they_belong",
        "large_buffers_arrive_whole",
        "split_orders_members_by_key",
        "non_blocking_calls_keep_their_place",
        "ranks_that_disagree_on_the_operator_fail"
    )]
    name: &str,
) {
    simulated(3, |comm| (case(name).unwrap().run)(Comm::new(Minimal(comm))));
}
