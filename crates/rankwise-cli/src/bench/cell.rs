//! Measuring one call at one size.

use std::ops::Range;
use std::time::Instant;

use rankwise::{
    Backend, BufferMut, Comm, DType, DeviceBuffer, Element, HostBuffer, ReduceOp, Result, bf16, f16,
};

use super::work::{Shape, Work};
use super::{Args, Figure, Memory, Method, Row};

/// Inputs repeat after so many elements.
const PERIOD: usize = 251;

pub(super) trait Number: Element {
    fn of(value: f64) -> Self;
    /// Whether this is `expected`, once that has wrapped or been rounded.
    fn is(self, expected: f64) -> bool;
}

macro_rules! numbers {
    ($($int:ty),*; $($float:ty: $of:expr),*) => {
        $(impl Number for $int {
            fn of(value: f64) -> Self { value as i64 as Self }
            fn is(self, expected: f64) -> bool { self == Self::of(expected) }
        })*
        $(impl Number for $float {
            fn of(value: f64) -> Self { $of(value) }
            fn is(self, expected: f64) -> bool { (f64::from(self) - expected).abs() <= expected * 8.0 * f64::from(Self::EPSILON) }
        })*
    };
}

numbers!(i8, u8, i32, u32, i64, u64; f16: f16::from_f64, bf16: bf16::from_f64, f32: (|value| value as f32), f64: std::convert::identity);

/// Element `index` of the input of call `call` on `rank`: small and whole, so that results are exact.
fn value(shape: &Shape, call: usize, rank: usize, index: usize) -> f64 {
    let phase = (call + 7 * rank + index) % PERIOD;
    (1 + if shape.op == ReduceOp::Prod { usize::from(phase.is_multiple_of(32)) } else { phase % 23 }) as f64
}

trait Storage<T: Element>: BufferMut<Elem = T> + Send + Sync + Sized {
    fn new(comm: &Comm, len: usize) -> Result<Self>;
    fn with<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R>;
}

macro_rules! on_host {
    ($($ty:ty: |$comm:pat_param, $len:ident| $new:expr),*) => {$(
        impl<T: Number> Storage<T> for $ty {
            fn new($comm: &Comm, $len: usize) -> Result<Self> { $new }
            fn with<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> { Ok(work(self)) }
        }
    )*};
}

on_host!(HostBuffer<T>: |comm, len| comm.alloc(len), Vec<T>: |_, len| bytemuck::try_zeroed_vec(len).map_err(|()| rankwise::Error::Backend(format!("out of memory: cannot allocate {len} elements"))));

impl<T: Number> Storage<T> for DeviceBuffer<T> {
    fn new(comm: &Comm, len: usize) -> Result<Self> {
        comm.alloc_device(len)
    }

    fn with<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let mut data = self.to_vec()?;
        let result = work(&mut data);
        self.copy_from(&data).map(|()| result)
    }
}

struct Cell<B> {
    shape: Shape,
    /// `None` in place.
    input: Option<B>,
    output: B,
    /// Where the input and the output are in their buffers.
    ranges: (Range<usize>, Range<usize>),
}

impl<T: Number, B: Storage<T> + rankwise::Buffer<Elem = T>> Cell<B> {
    fn new(comm: &Comm, shape: Shape, in_place: bool) -> Result<Self> {
        let (inputs, outputs) = shape.work.blocks(shape.size);
        let range = |blocks: usize| match in_place && blocks < inputs.max(outputs) {
            true => shape.rank * shape.block..(shape.rank + 1) * shape.block,
            false => 0..blocks * shape.block,
        };
        let input = (!in_place).then(|| B::new(comm, inputs * shape.block)).transpose()?;
        let output = B::new(comm, shape.block * if in_place { inputs.max(outputs) } else { outputs })?;
        Ok(Cell { shape, input, output, ranges: (range(inputs), range(outputs)) })
    }

    fn fill(&mut self, call: usize) -> Result<()> {
        let pattern: Vec<T> =
            (0..PERIOD).map(|index| T::of(value(&self.shape, call, self.shape.rank, index))).collect();
        let (buffer, range) = (self.input.as_mut().unwrap_or(&mut self.output), self.ranges.0.clone());
        buffer.with(|data| {
            data[range].chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&pattern[..chunk.len()]))
        })
    }

    /// The seconds of each timed call, or their mean alone.
    fn times(&mut self, args: &Args, comm: &Comm, warm_up: usize, timed: usize) -> Result<Vec<f64>> {
        let (batches, calls) = if args.method == Method::Single { (warm_up + timed, 1) } else { (2, timed) };
        let (mut times, on_device) = (Vec::with_capacity(batches), comm.device().is_some());
        for batch in 0..batches {
            self.fill(batch)?;
            comm.barrier()?;
            let calls = if args.method == Method::Stream && batch == 0 { warm_up } else { calls };
            let start = Instant::now();
            (0..calls).try_for_each(|_| {
                self.shape.run(comm, self.input.as_ref(), &mut self.output, args.non_blocking)
            })?;
            on_device.then(|| comm.synchronize()).transpose()?;
            times.push(start.elapsed().as_secs_f64() / calls as f64);
        }
        Ok(times.split_off(if args.method == Method::Single { warm_up } else { 1 }))
    }

    fn wrong(&mut self, args: &Args, comm: &Comm) -> Result<u64> {
        let (shape, call) = (self.shape, PERIOD / 2);
        self.fill(call)?;
        shape.run(comm, self.input.as_ref(), &mut self.output, args.non_blocking)?;
        comm.synchronize()?;
        let is_wrong = |&(index, got): &(usize, &T)| {
            let (ranks, index) = shape.origin(index);
            let (terms, values) = (ranks.len() as f64, ranks.map(|rank| value(&shape, call, rank, index)));
            let expected = match shape.op {
                ReduceOp::Sum => values.reduce(|a, b| a + b),
                ReduceOp::Prod => values.reduce(|a, b| a * b),
                ReduceOp::Min => values.reduce(f64::min),
                ReduceOp::Max => values.reduce(f64::max),
                ReduceOp::Avg => values.reduce(|a, b| a + b).map(|sum| sum / terms),
            };
            expected.is_some_and(|expected| !got.is(expected))
        };
        let mut wrong = [self
            .output
            .with(|data| data[self.ranges.1.clone()].iter().enumerate().filter(is_wrong).count() as u64)?];
        comm.all_reduce_in_place(&mut wrong, ReduceOp::Sum).map(|()| wrong[0])
    }

    fn figure(args: &Args, comm: &Comm, shape: Shape, bytes: usize, in_place: bool) -> Result<Figure> {
        let mut cell = Self::new(comm, shape, in_place)?;
        let calls = ((128 << 20) / bytes.max(1)).clamp(12, 1000);
        let timed = args.iters.map_or(calls - calls / 5, |iters| iters as usize);
        let mut times = cell.times(
            args,
            comm,
            args.warmup_iters.map_or(timed.div_ceil(4), |iters| iters as usize),
            timed,
        )?;
        comm.all_reduce_in_place(&mut times, ReduceOp::Max)?;
        times.sort_by(f64::total_cmp);
        let seconds = times[times.len() / 2];
        let algbw_gbps = bytes as f64 / seconds / 1e9;
        let wrong = (args.check != 0).then(|| cell.wrong(args, comm)).transpose()?;
        Ok(Figure {
            time_us: seconds * 1e6,
            algbw_gbps,
            busbw_gbps: algbw_gbps * shape.work.bus_factor(shape.size),
            wrong,
        })
    }
}

/// The row for `bytes` bytes, unless that is less than an element for each rank.
pub(super) fn measure<T: Number>(
    args: &Args,
    (comm, backend): (&Comm, Backend),
    work: Work,
    bytes: usize,
    memory: Memory,
) -> Result<Option<Row>> {
    let (inputs, outputs) = work.blocks(comm.size());
    let block = if work == Work::Barrier { 0 } else { bytes / size_of::<T>() / inputs.max(outputs) };
    if block == 0 && work != Work::Barrier {
        return Ok(None);
    }
    let shape = Shape { work, block, op: args.op, root: args.root, rank: comm.rank(), size: comm.size() };
    let size = block * inputs.max(outputs) * size_of::<T>();
    let figure = |in_place| match memory {
        Memory::Alloc => Cell::<HostBuffer<T>>::figure(args, comm, shape, size, in_place),
        Memory::Vec => Cell::<Vec<T>>::figure(args, comm, shape, size, in_place),
        Memory::Device => Cell::<DeviceBuffer<T>>::figure(args, comm, shape, size, in_place),
    };
    let (out_of_place, in_place) =
        (Some(figure(false)?), work.has_in_place().then(|| figure(true)).transpose()?);
    let (reduce, root) = (work.reduces().then_some(args.op), work.has_root().then_some(args.root));
    Ok(Some(Row {
        backend,
        method: args.method,
        op: work,
        ranks: comm.size(),
        size,
        count: block,
        dtype: DType::of::<T>(),
        reduce,
        root,
        memory,
        out_of_place,
        in_place,
    }))
}
