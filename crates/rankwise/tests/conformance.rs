//! The conformance suite and the generated programs, on the backend that `RANKWISE_BACKEND` names.

use rankwise::testing::ranks;
use rankwise_conformance::programs::Program;
use rankwise_conformance::simulated;
use rstest::rstest;

fn is_simulated() -> bool {
    std::env::var_os("RANKWISE_BACKEND").is_none()
}

rankwise_conformance::suite!(|size, case| if is_simulated() {
    simulated(size, case)
} else {
    ranks(size, case)
});

/// Past eight ranks, Gloo's ranks compare their calls in a tree; past 17, the watch has two levels.
#[rstest]
fn the_rules_hold_at_larger_sizes(
    #[values(
        "all_reduce_gives_every_rank_the_result",
        "blocks_move_to_where_they_belong",
        "ranks_that_disagree_on_uneven_counts_fail",
        "a_cycle_of_sends_fails"
    )]
    name: &str,
) {
    let case = rankwise_conformance::case(name).unwrap().run;
    if is_simulated() { simulated(19, case) } else { ranks(19, case) }
}

#[rstest]
fn sound_programs_give_the_models_data(#[values(2, 3, 5)] size: usize) {
    let programs = (0..).map(Program::from_seed).filter(|program| program.size() == size);
    let sound: Vec<_> =
        programs.filter_map(|program| Some((program.expected().ok()?, program))).take(25).collect();
    ranks(size, |comm| {
        for (expected, program) in &sound {
            assert!(program.run(&comm)? == expected[comm.rank()], "wrong data from {program:?}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "takes 8 GiB and a minute; CI runs it"]
fn counts_above_2_to_the_31_work() {
    ranks(2, rankwise_conformance::huge);
}
