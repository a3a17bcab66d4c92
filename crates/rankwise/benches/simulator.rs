//! The simulator's mean time for one all-reduce of 64 bytes across all ranks, as `op bytes microseconds`.
//! Its arguments are the numbers of ranks.

use std::time::Instant;

use rankwise::ReduceOp;
use rankwise::sim::Sim;

fn main() {
    let sizes: Vec<usize> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    for size in if sizes.is_empty() { vec![8, 64, 1024] } else { sizes } {
        let calls = 400_000 / size + 1;
        let times = Sim::new(size).run(|comm| {
            let mut output = [0.0f32; 16];
            comm.barrier()?;
            let start = Instant::now();
            for call in 0..calls {
                let value = (call % 13 + 1) as f32;
                comm.all_reduce(&[value; 16], &mut output, ReduceOp::Sum)?;
                assert_eq!(output, [value * size as f32; 16]);
            }
            Ok(start.elapsed())
        });
        let slowest = times.unwrap().into_iter().max().unwrap_or_default();
        println!("all_reduce 64 {:.3}", slowest.as_secs_f64() * 1e6 / calls as f64);
    }
}
