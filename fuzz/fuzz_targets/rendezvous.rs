//! Any bytes at rank 0's port let no rank in that is outside the job.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    rankwise_rendezvous::Lobby::fuzz(bytes);
});
