//! The simulator on a real NVIDIA GPU. Run with `--ignored`.
#![cfg(feature = "cuda")]

use rankwise::sim::{Sim, Verdict};
use rankwise::{Comm, DType, Element, Failure, ReduceOp, bf16, f16};
use rankwise_conformance::{CASES, simulated_on};
use rstest::rstest;

#[rstest]
#[ignore = "needs an NVIDIA GPU"]
fn the_conformance_suite_passes(#[values(1, 2, 3, 4, 7, 8)] size: usize) {
    CASES
        .iter()
        .filter(|case| case.least_size <= size)
        .for_each(|case| simulated_on(&Sim::new(size).on_gpu(0), case.run));
}

/// On any bits, subnormal and infinite ones too. Of two NaNs, only that they are NaNs counts.
fn same_bits<T: Element>(comm: &Comm) -> Result<(), Failure> {
    let mut input = vec![T::zeroed(); 20_003];
    fastrand::Rng::with_seed(comm.rank() as u64).fill(bytemuck::cast_slice_mut(&mut input));
    for &op in ReduceOp::ALL.iter().filter(|&&op| op != ReduceOp::Avg || DType::of::<T>().is_float()) {
        // Aligned, not aligned, and with one rank's buffer on the host.
        for (start, on_host) in [(0, false), (1, false), (0, comm.rank() == 1)] {
            let (mut expected, mut got, mut buffer) = (input.clone(), input.clone(), comm.to_device(&input)?);
            comm.all_reduce_in_place(&mut expected[start..], op)?;
            if on_host {
                comm.all_reduce_in_place(&mut got, op)?;
            } else {
                comm.all_reduce_in_place(&mut buffer.slice_mut(start..input.len()), op)?;
                got = comm.to_host(&buffer)?;
            }
            let is_nan = |value: &T| value.partial_cmp(value).is_none();
            let differs = |(a, b): &(&T, &T)| {
                bytemuck::bytes_of(*a) != bytemuck::bytes_of(*b) && !(is_nan(a) && is_nan(b))
            };
            assert_eq!(got.iter().zip(&expected).find(differs), None, "{op} of {}", DType::of::<T>());
        }
    }
    Ok(())
}

#[rstest]
#[ignore = "needs an NVIDIA GPU"]
fn results_have_the_bits_of_the_cpus_kernels(#[values(3, 8)] size: usize) {
    let checks = [
        same_bits::<i8>,
        same_bits::<u8>,
        same_bits::<i32>,
        same_bits::<u32>,
        same_bits::<i64>,
        same_bits::<u64>,
        same_bits::<f16>,
        same_bits::<bf16>,
        same_bits::<f32>,
        same_bits::<f64>,
    ];
    Sim::new(size).on_gpu(0).run(|comm| checks.iter().try_for_each(|check| check(&comm))).unwrap();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cudarcs_buffers_work_and_faults_are_reported() {
    let report = Sim::new(4).on_gpu(0).run(|comm| {
        let stream = comm.cuda_stream().unwrap().fork()?;
        let mut data = stream.clone_htod(&vec![1u32; 1 << 22])?;
        comm.all_reduce_in_place(&mut data, ReduceOp::Sum)?;
        assert!(stream.clone_dtoh(&data)?.iter().all(|&sum| sum == 4));
        Ok(comm.broadcast(&mut data, comm.rank() / 2)?)
    });
    assert_eq!(report.unwrap_err().verdict, Verdict::Mismatch);
}

#[test]
fn a_missing_device_is_a_report() {
    assert!(Sim::new(2).on_gpu(9999).run(|_| Ok(())).unwrap_err().summary.starts_with("setup: there is no"));
}
