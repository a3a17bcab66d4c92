//! The rules of rankwise as cases, listed once, that any backend or wrapper can be held to.
//!
//! One line makes a test of each case at each size. Its argument runs a case on that many ranks, and
//! panics if a rank's closure fails:
//!
//! ```
//! rankwise_conformance::suite!(|size, case| rankwise_conformance::simulated(size, case));
//! ```
//!
//! Expected values come from plain loops. Each case about data runs on `Vec`s, on `Comm::alloc` memory,
//! and on device memory if the backend has a device.

mod cases;
mod memory;
pub mod programs;
mod sample;

pub use cases::huge;
use rankwise_core::{Comm, Failure};
use rankwise_sim::Sim;
#[doc(hidden)]
pub use rstest::rstest;

/// What a case gives on each rank.
pub type Checked = Result<(), Failure>;

/// One rule.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Case {
    /// The promise that it checks.
    pub name: &'static str,
    /// The fewest ranks that it needs.
    pub least_size: usize,
    /// Checks the rule. Every rank calls it. A case that breaks a communicator splits off one of its own.
    pub run: fn(Comm) -> Checked,
}

/// Hands the list of cases to `$then`, each with the sizes that it runs at.
#[doc(hidden)]
#[macro_export]
macro_rules! list {
    ($then:ident $($before:tt)*) => {
        $crate::$then! {
            $($before)*;
            (1, 2, 3, 4, 7, 8):
                all_reduce_gives_every_rank_the_result,
                reduce_writes_only_the_root,
                reduce_scatter_gives_each_rank_its_block,
                blocks_move_to_where_they_belong,
                uneven_blocks_move_to_where_they_belong,
                large_buffers_arrive_whole,
                every_rank_gets_the_same_bits,
                half_precision_means_do_not_overflow,
                nan_loses_in_min_and_max,
                transfers_arrive_in_order,
                grouped_transfers_progress_together,
                grouped_collectives_run_in_order,
                sends_to_oneself_are_queued,
                non_blocking_calls_keep_their_place,
                results_that_nobody_reads_still_complete,
                split_orders_members_by_key,
                a_label_agrees_with_no_label,
                wrong_arguments_are_refused_before_anything_moves,
                device_memory_works_or_is_refused,
                an_unreceived_send_to_oneself_is_a_leak,
                messages_arrive_whole_and_in_their_memory,
                a_message_to_oneself_keeps_its_addresses,
                serde_values_reach_every_rank,
                a_sparse_exchange_keeps_each_sources_order,
                a_streamed_exchange_keeps_its_budget,
                misuse_of_an_exchange_is_refused,
                a_plan_replays_its_step;
            (2, 3, 4, 7, 8):
                a_barrier_waits_for_the_last_rank,
                ranks_that_disagree_on_the_operator_fail,
                ranks_that_disagree_on_the_type_fail,
                ranks_that_disagree_on_the_count_fail,
                ranks_that_disagree_on_the_root_fail,
                ranks_that_disagree_on_the_label_fail,
                ranks_that_disagree_on_the_operation_fail,
                ranks_that_disagree_on_uneven_counts_fail,
                ranks_that_group_differently_fail,
                a_receive_that_disagrees_with_its_send_fails,
                an_ignored_refusal_fails_the_others,
                a_cycle_of_sends_fails,
                a_wait_for_a_rank_that_closed_fails,
                an_abort_names_its_rank,
                a_time_out_names_the_late_rank,
                survivors_of_an_abort_can_shrink,
                sharing_works_or_is_refused_on_both_ranks,
                neighbours_that_disagree_are_named,
                dropping_an_exchange_fails_its_neighbours,
                a_faulty_plan_is_refused_on_every_rank;
        }
    };
}

/// Makes a test of each case at each size. `$run` takes a number of ranks and a `fn(Comm) -> Checked`,
/// runs that on so many ranks, and panics if it fails on any.
#[macro_export]
macro_rules! suite {
    ($run:expr) => {
        $crate::list!(tests $run);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! tests {
    ($run:expr; $($sizes:tt: $($name:ident),*;)*) => {$($(
        #[$crate::rstest]
        fn $name(#[values $sizes] size: usize) {
            let run: fn(usize, fn(_) -> $crate::Checked) = $run;
            run(size, $crate::case(stringify!($name)).expect("the case is listed").run);
        }
    )*)*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! table {
    (; $(($least:literal, $($more:literal),*): $($name:ident),*;)*) => {
        &[$($(Case { name: stringify!($name), least_size: $least, run: cases::$name },)*)*]
    };
}

/// Every case.
pub const CASES: &[Case] = list!(table);

/// The case called `name`.
pub fn case(name: &str) -> Option<&'static Case> {
    CASES.iter().find(|case| case.name == name)
}

/// Runs `case` in the simulator. Unlike `Sim::run`, this lets a case expect a mismatch or a deadlock.
///
/// # Panics
/// If the case fails on any rank.
pub fn simulated(size: usize, case: impl Fn(Comm) -> Checked + Sync) {
    simulated_on(&Sim::new(size), case);
}

/// As [`simulated`], on a simulation with settings.
pub fn simulated_on(sim: &Sim, case: impl Fn(Comm) -> Checked + Sync) {
    let outcome = sim.record(case);
    let failure =
        outcome.results.iter().enumerate().find_map(|(rank, result)| Some((rank, result.as_ref().err()?)));
    if let Some((rank, failure)) = failure {
        panic!(
            "rank {rank}: {failure:?}\n{}",
            outcome.report.map(|report| report.to_string()).unwrap_or_default()
        );
    }
}
