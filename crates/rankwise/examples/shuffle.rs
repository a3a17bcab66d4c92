//! Groups a CSV file by a column: each rank takes some of its rows and shuffles them by key, and the counts
//! are checked against a single process's.
//!
//! `cargo run --features arrow --example shuffle -- FILE COLUMN` runs on four simulated ranks, and under a
//! launcher on whatever that has started.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::{DataType, Field, Schema};
use rankwise::exchange::{Exchange, Message, SparseAllToAll};
use rankwise::sim::Sim;
use rankwise::{Comm, Failure};

type Counts = BTreeMap<String, u64>;

/// All columns are read as text, so that keys stay as they are written.
fn read(path: &str) -> Result<impl Iterator<Item = Result<RecordBatch, arrow_schema::ArrowError>>, Failure> {
    let open = || File::open(path).map_err(|error| format!("cannot read {path}: {error}"));
    let (header, _) =
        arrow_csv::reader::Format::default().with_header(true).infer_schema(open()?, Some(0))?;
    let fields: Vec<_> =
        header.fields().iter().map(|field| Field::new(field.name(), DataType::Utf8, true)).collect();
    Ok(arrow_csv::ReaderBuilder::new(Arc::new(Schema::new(fields)))
        .with_header(true)
        .with_batch_size(256)
        .build(open()?)?)
}

fn keys<'a>(batch: &'a RecordBatch, column: &str) -> Result<impl Iterator<Item = &'a str>, Failure> {
    Ok(batch
        .column(batch.schema().index_of(column)?)
        .as_string::<i32>()
        .iter()
        .map(Option::unwrap_or_default))
}

fn count(counts: &mut Counts, batch: &RecordBatch, column: &str) -> Result<(), Failure> {
    keys(batch, column)?.for_each(|key| *counts.entry(key.into()).or_default() += 1);
    Ok(())
}

fn group_by(comm: &Comm, path: &str, column: &str) -> Result<Counts, Failure> {
    let all: Vec<_> = (0..comm.size()).collect();
    let exchange = SparseAllToAll::new(comm, &all, &all)?;
    let owner = |key| BuildHasherDefault::<DefaultHasher>::default().hash_one(key) as usize % comm.size();
    for batch in read(path)?.skip(comm.rank()).step_by(comm.size()) {
        let batch = batch?;
        let owners: Vec<_> = keys(&batch, column)?.map(|key| owner(key.to_owned())).collect();
        for &peer in &all {
            let wanted: BooleanArray = owners.iter().map(|&owner| Some(owner == peer)).collect();
            exchange.insert(
                peer,
                Message::from_batch(&arrow_select::filter::filter_record_batch(&batch, &wanted)?)?,
            )?;
        }
    }
    exchange.insert_finished()?;
    exchange.wait()?;
    let mut counts = Counts::new();
    for peer in all {
        exchange
            .extract(peer)?
            .iter()
            .try_for_each(|message| count(&mut counts, &message.to_batch()?, column))?;
    }
    // Each key is on one rank, so joining the ranks' counts adds nothing up.
    Ok(comm.all_gather_value(&counts)?.into_iter().flatten().collect())
}

fn main() -> Result<(), Failure> {
    let [_, path, column] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: shuffle FILE COLUMN".into());
    };
    let mut single = Counts::new();
    read(path)?.try_for_each(|batch| count(&mut single, &batch?, column))?;
    let comm = rankwise::init()?;
    let counts = if comm.size() > 1 {
        group_by(&comm, path, column)?
    } else {
        Sim::new(4).run(|comm| group_by(&comm, path, column))?.remove(0)
    };
    assert!(counts == single, "the shuffled counts differ from a single process's");
    if comm.rank() == 0 {
        counts.iter().take(20).for_each(|(key, count)| println!("{count:8}  {key:?}"));
        println!("{} groups, the same as in a single process", counts.len());
    }
    Ok(comm.close()?)
}
