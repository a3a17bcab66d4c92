//! Trains a byte-level language model on a text file, data-parallel, and checks the weights against those
//! of a single rank. It runs on four simulated ranks, or under a launcher on whatever that has started.

mod model;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use model::{CONTEXT, Model};
use rankwise::sim::Sim;
use rankwise::{Comm, Failure, ReduceOp};

/// The windows of one step on all ranks together. Any number of ranks up to 6 divides it.
const BATCH: usize = 120;
const STEPS: usize = 400;
const RATE: f32 = 0.4;

/// Trains a small language model on FILE, data-parallel.
#[derive(Parser)]
struct Args {
    /// Any text.
    file: PathBuf,
    /// Put in a mistake, and see the report.
    #[arg(long)]
    bug: Option<Bug>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Bug {
    /// One rank has a batch more than the others.
    UnevenBatches,
    /// One rank averages its two buckets of gradients in the other order.
    SwappedBuckets,
    /// Only rank 0, which prints it, asks for the final loss.
    MetricsOnRankZero,
}

fn train(comm: &Comm, text: &[u8], bug: Option<Bug>, shows_loss: bool) -> Result<Model, Failure> {
    let is_odd_one = comm.rank() == comm.size() / 2;
    let mut model = Model::random(comm.rank() as u64);
    comm.broadcast(&mut model.embedding, 0)?;
    comm.broadcast(&mut model.readout, 0)?;

    let mut recent = [0.0];
    for step in 0..STEPS + usize::from(bug == Some(Bug::UnevenBatches) && is_odd_one) {
        let mut random = fastrand::Rng::with_seed(step as u64);
        let batch = (0..BATCH.next_multiple_of(comm.size()))
            .map(|_| &text[random.usize(..text.len() - CONTEXT)..][..=CONTEXT]);
        let (loss, mut gradient) =
            model.gradient(&batch.skip(comm.rank()).step_by(comm.size()).collect::<Vec<_>>());

        let mut buckets = [("embedding", &mut gradient.embedding), ("readout", &mut gradient.readout)];
        if bug == Some(Bug::SwappedBuckets) && is_odd_one {
            buckets.reverse();
        }
        for (name, bucket) in buckets {
            comm.label(name).all_reduce_in_place(bucket, ReduceOp::Avg)?;
        }
        model.descend(&gradient, RATE);

        recent = [loss];
        if step % 50 == 1 {
            comm.all_reduce_in_place(&mut recent, ReduceOp::Avg)?;
            if shows_loss && comm.rank() == 0 {
                println!("step {step:3}  loss {:.4}", recent[0]);
            }
        }
    }
    if bug != Some(Bug::MetricsOnRankZero) || comm.rank() == 0 {
        comm.all_reduce_in_place(&mut recent, ReduceOp::Avg)?;
    }
    if shows_loss && comm.rank() == 0 {
        println!("final     loss {:.4}", recent[0]);
    }
    Ok(model)
}

fn run(Args { file, bug }: Args) -> Result<(), Failure> {
    let text = std::fs::read(&file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    if text.len() <= CONTEXT {
        return Err(format!("{} has {} bytes, too few to learn from", file.display(), text.len()).into());
    }
    let is_launched = rankwise_rendezvous::Place::detect()?.launcher != rankwise_rendezvous::Launcher::None;
    let (size, models) = if is_launched || std::env::var_os("RANKWISE_BACKEND").is_some() {
        let comm = rankwise::init()?;
        let model = train(&comm, &text, bug, true)?;
        comm.close()?;
        (comm.size(), Vec::from_iter((comm.rank() == 0).then_some(model)))
    } else {
        (4, Sim::new(4).run(|comm| train(&comm, &text, bug, true))?)
    };
    if !models.is_empty() && BATCH.is_multiple_of(size) {
        let single = &Sim::new(1).run(|comm| train(&comm, &text, None, false))?[0];
        let gaps =
            models.iter().flat_map(|model| model.weights().zip(single.weights()).map(|(a, b)| (a - b).abs()));
        let gap = gaps.max_by(f32::total_cmp).unwrap_or_default();
        if gap.is_nan() || gap > 1e-3 {
            return Err(
                format!("the weights of {size} ranks differ from a single rank's by {gap:.1e}").into()
            );
        }
        println!("the weights of {size} ranks match a single rank's, within {gap:.1e}");
    }
    Ok(())
}

fn main() -> ExitCode {
    run(Args::parse())
        .inspect_err(|failure| eprintln!("{failure:?}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
