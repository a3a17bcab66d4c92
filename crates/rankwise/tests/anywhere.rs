//! `testing::ranks` as a user meets it, in the simulator and as processes.

use std::time::Duration;

use rankwise::exchange::{Exchange, Message, StartExchange};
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

#[test]
fn a_call_inside_another_is_refused_and_does_not_hang() {
    ranks(2, |comm| {
        let outer = comm.clone();
        let nested = [
            comm.sequence(async |_| comm.barrier()),
            comm.sequence(async |_| comm.synchronize()),
            comm.sequence(async |_| comm.start().barrier().wait()),
            comm.sequence(async |_| comm.start().barrier().await),
            comm.start().sequence(async move |_| outer.barrier()).wait(),
        ];
        for outcome in nested {
            assert!(outcome.unwrap_err().to_string().contains("would wait for ever"));
        }
        let split = comm.sequence(async |inner| inner.start().split(Some(0), 0).await);
        assert!(split.unwrap_err().to_string().contains("cannot make a communicator"));
        Ok(comm.barrier()?)
    });
}

#[test]
fn wrong_arguments_that_every_rank_ignores_do_no_harm() {
    ranks(2, |comm| {
        assert!(comm.broadcast(&mut [0u8], 9).is_err() && comm.start().broadcast([0u8], 9).wait().is_err());
        Ok(comm.barrier()?)
    });
}

#[test]
fn messages_to_oneself_keep_their_order_behind_a_call_that_waits() {
    ranks(2, |comm| {
        let (me, other) = (comm.rank(), 1 - comm.rank());
        let waiting = (me == 0).then(|| comm.start().recv([0u8], other));
        comm.start().send_message(Message::new(vec![1]), me);
        comm.send_message(Message::new(vec![2]), me)?;
        waiting.map_or_else(|| comm.send(&[0u8], other), |waiting| waiting.wait().map(drop))?;
        assert_eq!(
            [comm.recv_message(me)?, comm.recv_message(me)?].map(|message| message.metadata()[0]),
            [1, 2]
        );
        Ok(())
    });
}

#[test]
#[should_panic(expected = "rank 0 has sent a message with another label")]
fn two_labels_of_a_message_must_agree() {
    ranks(2, |comm| match comm.rank() {
        0 => (0..2).try_for_each(|_| Ok(comm.label("keys").send_message(Message::default(), 1)?)),
        _ => Ok(comm.recv_message(0).and_then(|_| comm.label("values").recv_message(0)).map(drop)?),
    });
}

#[test]
fn ranks_may_differ_in_memory_and_in_working_in_place() {
    ranks(2, |comm| {
        // Each way is a kind of memory and a form. The second length is past the last bound of `shm`'s algorithms.
        for (len, ways) in
            [140_001, 4_200_001].into_iter().flat_map(|len| (0..16).map(move |ways| (len, ways)))
        {
            let way = ways >> (2 * comm.rank());
            let (mut shared, mut plain) = (comm.alloc::<u32>(2 * len)?, vec![0; 2 * len]);
            let (input, output) =
                if way & 1 == 0 { &mut shared[..] } else { &mut plain[..] }.split_at_mut(len);
            input.iter_mut().zip(0..).for_each(|(value, index)| *value = index << comm.rank());
            match way & 2 {
                0 => comm.all_reduce(input, output, ReduceOp::Sum)?,
                _ => {
                    comm.all_reduce_in_place(input, ReduceOp::Sum).map(|()| output.copy_from_slice(input))?
                }
            }
            assert!(
                output.iter().zip(0..).all(|(&sum, index)| sum == 3 * index),
                "{len} elements, ways {ways:04b}"
            );
        }
        Ok(())
    });
}
