//! `testing::ranks` as a user meets it, in the simulator and as processes.

use std::time::Duration;

use rankwise::testing::ranks;
use rankwise::{Error, ReduceOp};

#[test]
fn a_test_may_borrow_and_run_several_jobs() {
    for size in [1, 3] {
        let weights = vec![2u32; 5];
        ranks(size, |comm| {
            let mut sums = [0; 5];
            comm.all_reduce(&weights, &mut sums, ReduceOp::Sum)?;
            assert_eq!(sums, [2 * size as u32; 5]);
            Ok(())
        });
    }
}

#[test]
#[should_panic(expected = "failed: rank 2 panicked: the loss is NaN")]
fn a_panic_on_one_rank_fails_the_test_with_its_message() {
    ranks(3, |comm| {
        assert!(comm.rank() != 2, "the loss is NaN");
        Ok(comm.barrier()?)
    });
}

#[test]
#[should_panic(expected = "invalid digit")]
fn an_error_of_any_type_fails_the_test() {
    ranks(2, |comm| Ok(["1", "x"][comm.rank()].parse::<u8>().map(drop)?));
}

#[test]
#[should_panic(expected = "mismatch: ranks disagree on call 1")]
fn a_mismatch_fails_the_test_even_if_it_is_ignored() {
    ranks(2, |comm| comm.broadcast(&mut [0u8], comm.rank()).or(Ok(())));
}

#[test]
fn a_slow_rank_is_waited_for() {
    ranks(3, |comm| {
        std::thread::sleep(Duration::from_millis(if comm.rank() == 1 { 1300 } else { 0 }));
        Ok(comm.barrier()?)
    });
}

#[test]
fn an_abort_from_another_thread_ends_a_wait_without_a_time_out() {
    ranks(2, |comm| {
        comm.set_timeout(None);
        let aborter = comm.clone();
        if comm.rank() == 0 {
            std::thread::spawn(move || {
                (std::thread::sleep(Duration::from_millis(100)), aborter.abort("shutting down"))
            });
            assert!(matches!(comm.recv(&mut [0u8], 1), Err(Error::Failed { rank: 0, .. })));
        }
        let mut checks =
            (0..3000).map(|_| std::thread::sleep(Duration::from_millis(10))).map(|()| comm.check());
        assert!(checks.any(|check| check.is_err_and(|error| error.to_string().contains("shutting down"))));
        Ok(())
    });
}

#[test]
fn a_rank_may_wait_for_others_while_they_shrink_without_it() {
    ranks(3, |comm| {
        let team = comm.split(Some(0), comm.rank())?.expect("every rank has a colour");
        if comm.rank() == 0 {
            team.abort("it gives up");
            drop(team);
        } else {
            assert!(matches!(team.barrier(), Err(Error::Failed { rank: 0, .. })));
            std::thread::sleep(Duration::from_millis(if comm.rank() == 2 { 1300 } else { 0 }));
            assert_eq!(team.shrink()?.members(), [1, 2]);
            team.close()?;
        }
        Ok(comm.barrier()?)
    });
}
