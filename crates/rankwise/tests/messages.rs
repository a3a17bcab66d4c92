//! Messages from a peer that does not keep to the format.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rankwise::exchange::{Exchange, Message};
use rankwise::sim::Sim;

/// What rank 1 makes of a header and a manifest that rank 0 has written by hand.
fn received(claimed: u64, manifest: &[u64]) -> Result<Message, String> {
    let outcome = Sim::new(2).record(|comm| match comm.rank() {
        0 => Ok(comm
            .send(&[claimed, 1], 1)
            .and_then(|()| comm.send(bytemuck::cast_slice::<u64, u8>(manifest), 1))
            .map(|()| Message::default())?),
        _ => Ok(comm.recv_message(0)?),
    });
    outcome.results[1].clone().map_err(|failure| failure.message().into())
}

#[test]
fn absurd_sizes_are_refused_by_their_limits() {
    assert_eq!(received(32, &[3, 0, 0x63_6261, 0]).unwrap().metadata(), b"abc");
    assert!(received(1 << 50, &[]).unwrap_err().contains("the limits are 1 GiB"));
    assert!(received(32, &[0, 1, 1 << 50, 1]).unwrap_err().contains("a frame of 1125899906842624 bytes"));
    assert!(received(16, &[0, u64::MAX]).unwrap_err().contains("malformed"));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_manifest_is_read_or_refused(words in prop::collection::vec(prop_oneof![0..4u64, 0..300u64, any::<u64>()], 1..12)) {
        let error = received(8 * words.len() as u64, &words).err().unwrap_or_default();
        prop_assert!(error.is_empty() || ["failed", "mismatch", "deadlock"].iter().any(|verdict| error.starts_with(verdict)), "{error}");
    }
}
