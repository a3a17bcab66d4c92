//! Each reduction kernel beside a copy, on buffers larger than the cache, in bytes read and written a second.

mod timing;

use std::hint::black_box;
use std::time::Instant;

use rankwise::extend::{Threads, reduce};
use rankwise::{DType, Element, ReduceOp, bf16, f16};
use timing::median;

const BYTES: usize = 256 << 20;

fn row<T: Element>(buffers: &mut [Vec<u64>; 3]) {
    let [a, b, output] = buffers.each_mut().map(|buffer| bytemuck::cast_slice_mut::<u64, T>(buffer));
    print!("{:5}", DType::of::<T>());
    for &op in ReduceOp::ALL.iter().filter(|&&op| op != ReduceOp::Avg || DType::of::<T>().is_float()) {
        let ratios = (0..7).map(|_| {
            let start = Instant::now();
            black_box(&mut *output).copy_from_slice(a);
            let copied = start.elapsed();
            reduce(&[a, b], black_box(output), op, Threads::One);
            1.5 * copied.as_secs_f64() / (start.elapsed() - copied).as_secs_f64()
        });
        print!("  {op} {:3.0}%", 100.0 * median(ratios.collect()));
    }
    println!();
}

fn main() {
    // As any float type, these bytes are near 1.
    let mut buffers = [0x3ff0_3c3c_3f80_3c3c_u64; 3].map(|bits| vec![bits; BYTES / 8]);
    [
        row::<i8>,
        row::<u8>,
        row::<i32>,
        row::<u32>,
        row::<i64>,
        row::<u64>,
        row::<f16>,
        row::<bf16>,
        row::<f32>,
        row::<f64>,
    ]
    .iter()
    .for_each(|row| row(&mut buffers));
}
