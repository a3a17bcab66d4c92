//! Whole reports, which are the product's face.

use rankwise::sim::{Sim, Verdict};
use rankwise::{Comm, Failure, ReduceOp};

/// Snapshots the report, with its lines counted from the test's own so that edits above leave it alone.
macro_rules! assert_report {
    ($size:expr, $program:expr) => {
        insta::assert_snapshot!(report($size, line!(), $program))
    };
}

fn report(size: usize, first_line: u32, program: impl Fn(Comm) -> Result<(), Failure> + Sync) -> String {
    let text = Sim::new(size).run(program).unwrap_err().to_string();
    assert!(text.lines().count() <= 20, "{text}");
    (0..20).fold(text, |text, line| {
        text.replace(&format!("{}:{}", file!(), first_line + line), &format!("line+{line}"))
    })
}

#[test]
fn a_rank_that_left_early() {
    assert_report!(4, |comm| {
        if comm.rank() != 2 {
            comm.all_reduce_in_place(&mut [1.0f32], ReduceOp::Sum)?;
        }
        Ok(())
    });
}

#[test]
fn uneven_loops() {
    assert_report!(4, |comm| {
        for _ in 0..if comm.rank() == 2 { 4 } else { 3 } {
            comm.broadcast(&mut [0.0f32; 128], 0)?;
            comm.all_reduce_in_place(&mut [1.0f32], ReduceOp::Avg)?;
        }
        Ok(comm.all_reduce_in_place(&mut [1.0f32], ReduceOp::Sum)?)
    });
}

#[test]
fn uneven_loops_at_the_end_of_the_program() {
    assert_report!(3, |comm| {
        for _ in 0..5 - comm.rank() / 2 {
            comm.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn swapped_calls_of_one_shape() {
    assert_report!(2, |comm| {
        for bucket in [comm.rank(), 1 - comm.rank()] {
            comm.label(["attention", "mlp"][bucket]).all_reduce_in_place(&mut [0i32; 4], ReduceOp::Sum)?;
        }
        Ok(())
    });
}

#[test]
fn swapped_calls_in_a_loop() {
    assert_report!(2, |comm| {
        for step in 0..4 {
            for call in if step == 3 && comm.rank() == 1 { [1, 0] } else { [0, 1] } {
                match call {
                    0 => comm.barrier()?,
                    _ => comm.broadcast(&mut [0u8], 0)?,
                }
            }
        }
        Ok(())
    });
}

#[test]
fn sends_head_on_even_if_the_error_is_ignored() {
    assert_report!(2, |comm| {
        let _ = comm.send(&[0.0f32; 4096], 1 - comm.rank());
        let _ = comm.recv(&mut [0.0f32; 4096], 1 - comm.rank());
        Ok(())
    });
}

#[test]
fn irecv_isend_waitall() {
    assert_report!(2, |comm| {
        let incoming = comm.start().recv([0u8; 4], 1 - comm.rank());
        comm.start().send([0u8; 4], 1 - comm.rank()).wait()?;
        Ok(incoming.wait().map(drop)?)
    });
}

#[test]
fn a_ring_of_4096_sends() {
    assert_report!(4096, |comm| Ok(comm.send(&[0u8], (comm.rank() + 1) % comm.size())?));
}

#[test]
fn a_different_count_on_each_of_4096_ranks() {
    assert_report!(4096, |comm| Ok(comm.broadcast(&mut vec![0u8; comm.rank()], 0)?));
}

#[test]
fn a_world_rank_as_a_subgroups_root() {
    assert_report!(4, |comm| {
        let half = comm.split(Some(comm.rank() / 2), 0)?.unwrap();
        Ok(half.broadcast(&mut [0.0f32; 4], comm.rank() / 2 * 2)?)
    });
}

#[test]
fn a_world_rank_as_a_subgroups_peer() {
    assert_report!(4, |comm| {
        let Some(rest) = comm.split((comm.rank() > 0).then_some(0), 0)? else { return Ok(()) };
        match comm.rank() {
            1 => rest.send(&[0u8], 2)?,
            2 => rest.recv(&mut [0u8], 0)?,
            _ => {}
        }
        Ok(())
    });
}

#[test]
fn a_panic_leads_the_report() {
    assert_report!(4, |comm| {
        assert!(comm.rank() != 2, "the loss is NaN");
        comm.barrier().unwrap();
        Ok(())
    });
}

#[test]
fn an_error_leads_the_report() {
    assert_report!(3, |comm| {
        ["1", "1", "one"][comm.rank()].parse::<u8>()?;
        Ok(comm.barrier()?)
    });
}

#[test]
fn a_leak() {
    assert_report!(1, |comm| Ok(comm.send(&[0i64; 3], 0)?));
}

#[test]
fn a_refused_call_that_nobody_waits_for_fails_its_rank() {
    let report = Sim::new(2).run(|comm| Ok(comm.start().broadcast([0u8], 7).is_done())).unwrap_err();
    assert_eq!(report.verdict, Verdict::Invalid, "{report}");
}

#[test]
fn the_stuck_ranks_are_listed_with_their_calls() {
    let report =
        Sim::new(3).run(|comm| Ok((0..2 + comm.rank() % 2).try_for_each(|_| comm.barrier())?)).unwrap_err();
    assert_eq!(report.stuck.iter().map(|stuck| (stuck.rank, stuck.index)).collect::<Vec<_>>(), [(1, 2)]);
}
