//! The suite and the generated programs on the simulator, and proof that they can fail.

use std::panic::catch_unwind;

use rankwise_conformance::programs::Program;
use rankwise_conformance::{CASES, simulated};
use rankwise_core::{Call, Communicator, DType, Op, ReduceOp, Result, Wrapper, async_trait, f16};
use rankwise_sim::Verdict;
use rstest::rstest;

rankwise_conformance::suite!(|size, case| simulated(size, case));

#[test]
fn generated_programs_get_the_models_verdict_and_data() {
    let mut verdicts = std::collections::HashMap::<_, u32>::new();
    for seed in 0..3000 {
        let program = Program::from_seed(seed);
        program.check_simulated(|comm| comm).unwrap_or_else(|difference| panic!("seed {seed}: {difference}"));
        *verdicts.entry(program.expected().err().unwrap_or(Verdict::Ok)).or_default() += 1;
    }
    for verdict in [Verdict::Ok, Verdict::Mismatch, Verdict::Deadlock, Verdict::Leak] {
        assert!(
            verdicts.get(&verdict).is_some_and(|&programs| programs >= 3),
            "too few programs are {verdict}: {verdicts:?}"
        );
    }
}

/// A way to get the contract wrong.
#[derive(Clone, Copy, Debug)]
enum Broken {
    LastElementIsWrong,
    LargeBuffersAreCutShort,
    BlocksAreReversed,
    BarrierDoesNotWait,
    HalfMeansOverflow,
    NanWins,
    RanksRoundDifferently,
    GroupedReceivesAreReordered,
    ErrorsAreSwallowed,
}

#[async_trait]
impl Wrapper for Broken {
    async fn collective(&self, call: &mut Call<'_>, inner: &dyn Communicator) -> Result<()> {
        let (signature, size) = (call.signature().clone(), inner.identity().size());
        let is = |op, dtype| signature.op == op && signature.dtype == dtype;
        let had_nan =
            call.input::<f32>().is_ok_and(|input| input.first().is_some_and(|value| value.is_nan()));
        match self {
            Broken::BarrierDoesNotWait if signature.op == Op::Barrier => return Ok(()),
            Broken::ErrorsAreSwallowed => return inner.collective(call).await.or(Ok(())),
            _ => inner.collective(call).await?,
        }
        let Ok(bytes) = call.output::<u8>() else { return Ok(()) };
        match self {
            Broken::LastElementIsWrong if is(Op::ReduceScatter, DType::I64) => {
                bytes.iter_mut().last().into_iter().for_each(|byte| *byte ^= 1)
            }
            Broken::LargeBuffersAreCutShort => bytes.iter_mut().skip(1 << 20).for_each(|byte| *byte = 0),
            Broken::BlocksAreReversed if signature.op == Op::AllToAll => {
                bytes.rotate_left(bytes.len() / size)
            }
            Broken::NanWins if had_nan && signature.reduce == ReduceOp::Max => call.output()?[0] = f32::NAN,
            Broken::RanksRoundDifferently
                if is(Op::AllReduce, DType::F32)
                    && signature.reduce == ReduceOp::Sum
                    && !bytes.is_empty() =>
            {
                bytes[0] ^= inner.identity().rank() as u8 & 1;
            }
            Broken::HalfMeansOverflow
                if is(Op::AllReduce, DType::F16) && signature.reduce == ReduceOp::Avg =>
            {
                let ranks = f16::from_f32(size as f32);
                call.output::<f16>()?.iter_mut().for_each(|mean| *mean = *mean * ranks / ranks);
            }
            _ => {}
        }
        Ok(())
    }

    async fn transfer(&self, calls: &mut [Call<'_>], inner: &dyn Communicator) -> Result<()> {
        if let Broken::GroupedReceivesAreReordered = self {
            calls.sort_by_key(|call| call.signature().count * usize::from(call.signature().op == Op::Recv));
        }
        inner.transfer(calls).await
    }
}

#[rstest]
#[case(Broken::LastElementIsWrong, "reduce_scatter_gives_each_rank_its_block")]
#[case(Broken::LargeBuffersAreCutShort, "large_buffers_arrive_whole")]
#[case(Broken::BlocksAreReversed, "blocks_move_to_where_they_belong")]
#[case(Broken::BarrierDoesNotWait, "an_abort_names_its_rank")]
#[case(Broken::HalfMeansOverflow, "half_precision_means_do_not_overflow")]
#[case(Broken::NanWins, "nan_loses_in_min_and_max")]
#[case(Broken::RanksRoundDifferently, "every_rank_gets_the_same_bits")]
#[case(Broken::GroupedReceivesAreReordered, "grouped_transfers_progress_together")]
#[case(Broken::ErrorsAreSwallowed, "ranks_that_disagree_on_the_label_fail")]
fn a_broken_wrapper_fails_the_suite(#[case] broken: Broken, #[case] name: &str) {
    let case = CASES.iter().find(|case| case.name == name).unwrap();
    assert!(catch_unwind(|| simulated(3, |comm| (case.run)(comm.wrap(broken)))).is_err());
}
