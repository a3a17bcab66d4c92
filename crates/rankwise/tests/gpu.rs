//! What only a real NVIDIA GPU can show. Run with `RANKWISE_BACKEND=nccl RANKWISE_SHARE_GPU=1` and `--ignored`.
#![cfg(feature = "nccl")]
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use rankwise::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use rankwise::cudarc::driver::{CudaContext, CudaSlice, DevicePtr};
use rankwise::exchange::{Exchange, Frame, Message, Plan};
use rankwise::testing::ranks;
use rankwise::{Backend, Comm, DeviceSlice, Error, Init, Mover, ReduceOp, Result};
use rstest::rstest;

/// Long enough that a call which did not wait for its producer would read zeros.
const LONG: usize = 32 << 20;

#[rstest]
#[ignore = "needs an NVIDIA GPU"]
fn cudarcs_buffers_are_ordered_across_streams_and_may_be_freed(#[values(false, true)] own_context: bool) {
    ranks(2, |comm| {
        // A context value without streams of its own tracks nothing.
        let stream = if own_context {
            CudaContext::new(0)?.default_stream()
        } else {
            comm.cuda_stream().unwrap().context().new_stream()?
        };
        let source = stream.clone_htod(&vec![comm.rank() as f32 + 1.0; LONG])?;
        for _ in 0..3 {
            let (mut input, mut output) =
                (stream.alloc_zeros::<f32>(LONG)?, stream.alloc_zeros::<f32>(LONG)?);
            (0..20).try_for_each(|_| stream.memcpy_dtod(&source, &mut input))?;
            comm.all_reduce(&input.slice(1..), &mut output.slice_mut(1..), ReduceOp::Sum)?;
            drop(input);
            // This takes the freed memory over, and clears it.
            let _reuse = stream.alloc_zeros::<f32>(LONG)?;
            let sums = stream.clone_dtoh(&output)?;
            comm.synchronize()?;
            assert!(sums[0] == 0.0 && sums[1..].iter().all(|&sum| sum == 3.0));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn calls_are_captured_in_the_programs_own_graph() {
    ranks(2, |comm| {
        let stream = comm.cuda_stream().unwrap();
        let mut data = stream.clone_htod(&[1u32; 4])?;
        stream.synchronize()?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        comm.all_reduce_in_place(&mut data, ReduceOp::Sum)?;
        std::thread::sleep(Duration::from_millis(200));
        let graph = stream
            .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?
            .unwrap();
        (0..3).try_for_each(|_| graph.launch())?;
        assert_eq!(comm.to_host(&data)?, [8; 4]);
        let mut plan = Plan::build(&comm, data, |comm, data| comm.all_reduce_in_place(data, ReduceOp::Sum))?;
        plan.replay()?;
        assert!(plan.is_graph() && comm.to_host(plan.buffers()?)? == [16; 4]);
        Ok(())
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_raw_pointer_works_on_the_programs_own_stream() {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let comm = Init::new().backend(Backend::Nccl).cuda_stream(stream.clone()).connect().unwrap();
    let (input, mut output) = (stream.clone_htod(&[7i64; 3]).unwrap(), comm.alloc_device(3).unwrap());
    // SAFETY: `input` lives until the end, and is used on this stream alone.
    let raw = unsafe {
        DeviceSlice::from_raw(input.device_ptr(&stream).0 as *mut i64, 3, comm.device().unwrap().id())
    };
    comm.all_reduce(&raw, &mut output, ReduceOp::Max).unwrap();
    assert!(comm.cuda_stream() == Some(&stream) && comm.to_host(&output).unwrap() == [7; 3]);
}

fn sum<T: rankwise::Element>(comm: &Comm, count: usize, op: ReduceOp) -> Result<()> {
    comm.all_reduce_in_place(&mut comm.alloc_device::<T>(count)?, op)
}

fn exchange(comm: &Comm, grouped: bool) -> Result<()> {
    let (peer, input, mut output) =
        (1 - comm.rank(), comm.alloc_device::<u8>(64 << 20)?, comm.alloc_device::<u8>(64 << 20)?);
    if grouped {
        comm.send_recv(&input, peer, &mut output, peer)
    } else {
        comm.send(&input, peer).and_then(|()| comm.recv(&mut output, peer))
    }
}

/// The sound calls come first, so that the faulty ones are of a known kind and reach the GPU.
#[rstest]
#[case::operator("mismatch", |comm: &Comm| sum::<f32>(comm, 1000, [ReduceOp::Sum, ReduceOp::Max][comm.rank()]))]
#[case::dtype("mismatch", |comm: &Comm| [sum::<f32>, sum::<i32>][comm.rank()](comm, 1000, ReduceOp::Sum))]
#[case::count("mismatch", |comm: &Comm| sum::<f32>(comm, [1000, 1 << 22][comm.rank()], ReduceOp::Sum))]
#[case::cycle("deadlock", |comm: &Comm| exchange(comm, false))]
#[ignore = "needs an NVIDIA GPU"]
fn a_fault_on_the_stream_gets_its_report(#[case] verdict: &str, #[case] fault: fn(&Comm) -> Result<()>) {
    ranks(2, |world| {
        let comm = world.split(Some(0), 0)?.unwrap();
        [1000, 1 << 22].into_iter().try_for_each(|count| sum::<f32>(&comm, count, ReduceOp::Sum))?;
        exchange(&comm, true).and_then(|()| comm.synchronize())?;
        let start = Instant::now();
        fault(&comm)?;
        let report = comm.synchronize().unwrap_err().to_string();
        println!("after {:.2?}: {report}", start.elapsed());
        assert!(report.starts_with(verdict) && report.contains("gpu.rs"));
        // The stuck kernel was aborted, or this would wait behind it.
        Ok(sum::<f32>(&world, 1000, ReduceOp::Sum).and_then(|()| world.synchronize())?)
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_survivors_of_a_killed_rank_hear_of_it_and_go_on() {
    let rank = |comm: Comm| {
        sum::<f32>(&comm, 1000, ReduceOp::Sum).and_then(|()| comm.synchronize())?;
        comm.barrier()?;
        if comm.rank() == 1 {
            std::process::abort();
        }
        let start = Instant::now();
        let error = sum::<f32>(&comm, 1000, ReduceOp::Sum).and_then(|()| comm.synchronize()).unwrap_err();
        println!("after {:.2?}: {error}", start.elapsed());
        assert!(matches!(error, Error::Failed { rank: 1, .. }));
        let survivors = comm.shrink()?;
        let mut count = survivors.to_device(&[1u32])?;
        survivors.all_reduce_in_place(&mut count, ReduceOp::Sum)?;
        assert_eq!(survivors.to_host(&count)?, [2]);
        Ok(())
    };
    let report = std::panic::catch_unwind(|| ranks(3, rank)).unwrap_err().downcast::<String>().unwrap();
    assert!(
        report.starts_with("failed: rank 1 ended with signal: 6") && report.lines().count() == 1,
        "{report}"
    );
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn device_frames_go_straight_to_the_receiver_and_outlive_the_senders_buffers() {
    ranks(2, |comm| {
        let (stream, device) = (comm.cuda_stream().unwrap(), comm.device().unwrap());
        let mut kept = Vec::new();
        for round in 0..4u32 {
            if comm.rank() == 0 {
                // A view into a larger allocation from cudarc's pool.
                let whole = Frame::new(stream.clone_htod(&[vec![99; 3], vec![round; LONG]].concat())?);
                comm.send_message(Message::default().with_frame(whole.slice(12..whole.len())), 1)?;
                stream.memset_zeros(&mut whole.into_buffer::<CudaSlice<u32>>().unwrap())?;
            } else {
                kept.push(comm.recv_message(0)?);
            }
        }
        let traffic = device.traffic();
        assert_eq!(
            (traffic.through_host, traffic.by_library, traffic.pushed),
            (0, 0, [16 * LONG as u64, 0][comm.rank()])
        );
        kept.iter().zip(0..).try_for_each(|(message, round)| {
            Ok(message.frames()[0].to_vec::<u32>(&comm).map(|data| assert!(data == vec![round; LONG]))?)
        })
    });
}

#[rstest]
#[ignore = "needs an NVIDIA GPU"]
fn a_peers_death_amid_frames_and_mappings_leaves_the_survivor_whole(#[values(0, 1)] victim: usize) {
    let rank = |comm: Comm| {
        let frame = Frame::new(comm.alloc_device::<u8>(1 << 30)?);
        let mut owned = comm.alloc_shareable::<u32>(4)?;
        owned.copy_from(&[7; 4])?;
        let (_shared, mapping) = if comm.rank() == victim {
            (Some(comm.share(owned, 1 - victim)?), None)
        } else {
            (None, Some(comm.map_shared(victim, Mover::Gpu)?))
        };
        let pass = || {
            if comm.rank() == 0 {
                comm.send_message(Message::default().with_frame(frame.clone()), 1)
            } else {
                comm.recv_message(0).map(drop)
            }
        };
        pass()?;
        (comm.rank() == victim).then(|| {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(50));
                std::process::abort()
            })
        });
        let error = std::iter::repeat_with(pass).take(100_000).find_map(Result::err);
        assert!(matches!(error, Some(Error::Failed { rank, .. }) if rank == victim), "{error:?}");
        let alone = comm.shrink()?;
        // The dead rank's memory is still mapped, and this rank's device still works.
        assert_eq!(
            bytemuck::pod_collect_to_vec::<u8, u32>(&alone.to_host(mapping.as_ref().unwrap())?),
            [7; 4]
        );
        std::mem::forget(mapping);
        Ok(())
    };
    let report = std::panic::catch_unwind(|| ranks(2, rank)).unwrap_err().downcast::<String>().unwrap();
    assert!(
        report.starts_with(&format!("failed: rank {victim} ended with signal: 6"))
            && report.lines().count() == 1,
        "{report}"
    );
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cudarcs_pool_cannot_be_shared_and_the_error_says_what_can() {
    ranks(2, |comm| {
        let pooled = comm.cuda_stream().unwrap().alloc_zeros::<u8>(4)?;
        let outcome = if comm.rank() == 0 {
            comm.share(pooled, 1).map(drop)
        } else {
            comm.map_shared(0, Mover::Gpu).map(drop)
        };
        assert!(outcome.unwrap_err().to_string().contains("alloc_shareable"));
        Ok(())
    });
}
