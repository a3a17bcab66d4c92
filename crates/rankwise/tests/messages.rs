//! Messages from a peer that does not keep to the format.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rankwise::exchange::{Exchange, Message, SparseAllToAll};
use rankwise::sim::Sim;

/// What rank 1 makes of a header and a manifest that rank 0 has written by hand.
fn received(claimed: u64, manifest: &[u64]) -> Result<Message, String> {
    let mut header = [&[claimed, 1], manifest].concat();
    header.resize(64, 0);
    let outcome = Sim::new(2).record(|comm| match comm.rank() {
        0 => Ok(comm.send(&header, 1).map(|()| Message::default())?),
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

#[test]
fn metadata_of_every_length_around_the_headers_room_arrives() {
    let all = Sim::new(2).run(|comm| {
        for metadata in (400..600).map(|len| vec![len as u8; len]) {
            match comm.rank() {
                0 => comm.send_message(Message::new(metadata), 1)?,
                _ => assert_eq!(comm.recv_message(0)?.metadata(), metadata),
            }
        }
        Ok(())
    });
    all.unwrap();
}

#[test]
fn a_value_of_another_type_names_its_sender() {
    let report = Sim::new(2).run(|comm| match comm.rank() {
        0 => Ok(comm.broadcast_value::<u32>(None, 1).map(drop)?),
        _ => Ok(comm.broadcast_value(Some(&String::from("text")), 1).map(drop)?),
    });
    let report = report.unwrap_err().to_string();
    assert!(report.contains("what rank 1 has sent is no u32: invalid type: string"), "{report}");
}

#[test]
fn a_dropped_exchange_is_reported_where_it_was_made() {
    let report = Sim::new(2).run(|comm| {
        let other = [1 - comm.rank()];
        let exchange = SparseAllToAll::new(&comm, &other, &other)?;
        (comm.rank() == 0).then(|| std::mem::forget(exchange));
        Ok(comm.barrier()?)
    });
    let report = report.unwrap_err().to_string();
    assert!(report.contains("tests/messages.rs") && !report.contains("sparse.rs"), "{report}");
}

#[test]
fn awaited_rounds_move_one_message_each_under_a_small_budget() {
    let arrivals = Sim::new(2).run_async(async |comm| {
        let other = [1 - comm.rank()];
        let exchange = SparseAllToAll::start_new(&comm, &other, &other).await?;
        (0..2).try_for_each(|_| exchange.insert(other[0], Message::default()))?;
        exchange.insert_finished()?;
        let first = (exchange.start_round(1).await?, exchange.extract_arrived(other[0])?.len());
        Ok([first, (exchange.start_round(1).await?, exchange.extract(other[0])?.len())])
    });
    assert_eq!(arrivals.unwrap(), [[(false, 1), (true, 1)]; 2]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_manifest_is_read_or_refused(words in prop::collection::vec(prop_oneof![0..4u64, 0..300u64, any::<u64>()], 1..12)) {
        let error = received(8 * words.len() as u64, &words).err().unwrap_or_default();
        prop_assert!(error.is_empty() || ["failed", "mismatch", "deadlock"].iter().any(|verdict| error.starts_with(verdict)), "{error}");
    }
}
