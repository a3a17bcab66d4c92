//! Generates text with a GPT-2 that is split over the job's ranks, and checks it against the whole model.

mod layers;
mod model;
mod stopwatch;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use rankwise::Failure;

use layers::Weights;
use model::{Model, Split};
use stopwatch::Stopwatch;

#[derive(Parser)]
struct Args {
    /// A folder with config.json, tokenizer.json and model.safetensors
    model: PathBuf,
    #[arg(default_value = "The best way to learn a language is")]
    prompt: String,
    /// Split by layers, not by heads
    #[arg(long)]
    pipeline: bool,
    #[arg(long, default_value_t = 64)]
    tokens: usize,
}

fn main() -> Result<(), Failure> {
    let args = Args::parse();
    let read = |name| {
        let path = args.model.join(name);
        std::fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))
    };
    let config = serde_json::from_slice(&read("config.json")?)?;
    let tokenizer = tokenizers::Tokenizer::from_bytes(read("tokenizer.json")?)?;
    let weights =
        candle_core::safetensors::load_buffer(&read("model.safetensors")?, &candle_core::Device::Cpu);
    let (weights, prompt) = (Weights(weights?), tokenizer.encode(args.prompt, false)?);
    if prompt.is_empty() {
        return Err("the prompt is empty".into());
    }

    let (comm, stopwatch) = (rankwise::init()?, Stopwatch::default());
    let timed = comm.wrap(stopwatch.clone());
    let split = if args.pipeline { Split::Pipeline(&timed) } else { Split::Tensor(&timed) };
    let mut model = Model::new(&weights, config, split)?;
    comm.barrier()?;
    let start = Instant::now();
    let text = model.generate(prompt.get_ids(), args.tokens)?;
    let time = start.elapsed();

    let mut share = [100.0 * stopwatch.spent().div_duration_f64(time)];
    comm.all_reduce_in_place(&mut share, rankwise::ReduceOp::Avg)?;
    if comm.rank() == 0 {
        let whole = Model::new(&weights, config, Split::Whole)?.generate(prompt.get_ids(), args.tokens)?;
        println!("{}", tokenizer.decode(&text.tokens, false)?);
        println!("the same text as the whole model's, with logits within {:.1e}", text.compare(&whole)?);
        let rate = args.tokens as f64 / time.as_secs_f64();
        println!("{rate:.1} tokens/s, {:.1}% of the time in calls", share[0]);
    }
    Ok(comm.close()?)
}
