//! What the hardware allows: two pinned threads that only swap flags and copy the bytes that a call must take
//! from the other core. Nothing is checked, logged or added up. Prints `op bytes microseconds`, by the method
//! of docs/performance.md, so it can be the peer of `bench/compare.py`.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
fn main() {
    floor::main();
}

#[cfg(not(target_os = "linux"))]
fn main() {}

#[cfg(target_os = "linux")]
mod floor {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::{Acquire, Release};
    use std::time::Instant;

    use rankwise_core::reduce::{Reduction, Threads};
    use rankwise_core::{DType, ReduceOp};
    use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    const LARGEST: usize = 64 << 20;
    const SLOT: usize = 2 << 20;
    /// A rank has an input, an output, and two slots that start with a flag.
    const REGION: usize = 2 * LARGEST + 2 * SLOT;
    const SMALL: usize = 16 << 10;

    struct Rank {
        regions: usize,
        rank: usize,
        step: u64,
    }

    impl Rank {
        fn at(&self, rank: usize, offset: usize) -> *mut u8 {
            std::ptr::with_exposed_provenance_mut(self.regions + rank * REGION + offset)
        }

        fn slot(&self, rank: usize, step: u64) -> *mut u8 {
            self.at(rank, 2 * LARGEST + step as usize % 2 * SLOT)
        }

        fn meet(&mut self) {
            self.step += 1;
            // SAFETY: a slot starts with a word that is only used as an atomic.
            let flag = |rank| unsafe { AtomicU64::from_ptr(self.slot(rank, self.step).cast()) };
            flag(self.rank).store(self.step, Release);
            while flag(1 - self.rank).load(Acquire) != self.step {}
        }

        /// Each way is one of: the bytes go with the flag; or they are read where they are, by the system's
        /// copy, by vectors, or by vectors past the cache.
        fn call(&mut self, way: usize, gives: usize, takes: usize) {
            let (input, theirs, output) =
                (self.at(self.rank, 0), self.at(1 - self.rank, 0), self.at(self.rank, LARGEST));
            // SAFETY: the lengths fit, and a meeting stands between each write and the peer's read.
            unsafe {
                if way == 0 {
                    input.copy_to(self.slot(self.rank, self.step + 1).add(8), gives);
                    self.meet();
                    return output.copy_from(self.slot(1 - self.rank, self.step).add(8), takes);
                }
                self.meet();
                match way {
                    1 => output.copy_from(theirs, takes),
                    _ => Reduction::new(DType::U8, ReduceOp::Sum).streaming(way == 3).run_raw(
                        &[theirs],
                        output,
                        takes,
                        Threads::One,
                    ),
                }
            }
            self.meet();
        }

        fn times(&mut self, way: usize, bytes: usize, gives: usize, takes: usize) -> Vec<f64> {
            let time = |call: usize| {
                // SAFETY: the peer has read the input before the last meeting.
                unsafe { self.at(self.rank, 0).write_bytes(call as u8, bytes) };
                self.meet();
                let start = Instant::now();
                self.call(way, gives, takes);
                start.elapsed().as_secs_f64() * 1e6
            };
            (0..((128 << 20) / bytes).clamp(12, 1000)).map(time).collect()
        }
    }

    /// The time of the best way for `op` at `bytes`.
    fn cell(regions: usize, op: &str, bytes: usize, step: &mut u64) -> f64 {
        let allowed = sched_getaffinity(None).expect("a process has cores");
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        // Of the smallest size, only what fits the flag's own line.
        let whole = if bytes == 64 { 56 } else { bytes };
        let takes = |rank: usize| match op {
            "all_reduce" => whole,
            "broadcast" => whole * rank,
            _ => bytes / 2,
        };
        let median = |way| {
            let run = |rank: usize| {
                let (mut own, mut state) = (CpuSet::new(), Rank { regions, rank, step: *step });
                own.set(cores[rank]);
                sched_setaffinity(None, &own).expect("the core is allowed");
                (state.times(way, bytes, takes(1 - rank), takes(rank)), state.step)
            };
            let [(first, last_step), (second, _)] = std::thread::scope(|scope| {
                [0, 1]
                    .map(|rank| scope.spawn(move || run(rank)))
                    .map(|thread| thread.join().expect("it does not panic"))
            });
            *step = last_step;
            let mut slowest: Vec<_> =
                first.iter().zip(second).skip(first.len() / 5).map(|(a, b)| a.max(b)).collect();
            slowest.sort_by(f64::total_cmp);
            slowest[slowest.len() / 2]
        };
        (usize::from(bytes > SMALL)..4).map(median).fold(f64::INFINITY, f64::min)
    }

    pub(super) fn main() {
        // SAFETY: a new mapping aliases nothing, and the advice keeps its contents.
        let regions = unsafe {
            let both = ProtFlags::READ | ProtFlags::WRITE;
            let base = mmap_anonymous(std::ptr::null_mut(), 2 * REGION, both, MapFlags::PRIVATE)
                .expect("there is memory");
            let _ = madvise(base, 2 * REGION, Advice::LinuxHugepage);
            base.expose_provenance()
        };
        let mut step = 0;
        for op in ["all_reduce", "reduce_scatter", "broadcast"] {
            for bytes in (6..=26).step_by(4).map(|shift| 1 << shift) {
                println!("{op} {bytes} {:.3}", cell(regions, op, bytes, &mut step));
            }
        }
    }
}
