//! Any program gets the same verdict and data from the threaded simulator as from the reference model.
#![no_main]

use rankwise_conformance::programs::Program;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    Program::from_bytes(bytes)
        .check_simulated(|comm| comm)
        .unwrap_or_else(|difference| panic!("{difference}"));
});
