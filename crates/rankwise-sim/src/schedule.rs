//! Seeded schedules: the delays and orders that real hardware leaves open.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_core::Call;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// The unit of delay in a search: about what starting a thread takes, several times over.
pub(crate) const QUICK: Duration = Duration::from_micros(300);
/// The unit of delay in a replay, long enough to outweigh a busy machine's own.
pub(crate) const STEADY: Duration = Duration::from_millis(10);
/// A call's first visits may all be delayed, and later ones ever more rarely, so that long loops stay quick.
const EARLY_VISITS: u64 = 4;

pub(crate) struct Schedule {
    pub(crate) seed: u64,
    unit: Duration,
    visits: Mutex<FxHashMap<u64, u64>>,
}

impl Schedule {
    pub(crate) fn new(seed: u64, unit: Duration) -> Schedule {
        Schedule { seed, unit, visits: Mutex::default() }
    }

    /// Random numbers that depend on the seed, on `key` and on how often it has come up, and that count.
    /// So a thread's draws do not depend on how it interleaves with others.
    fn draw(&self, key: impl Hash) -> (fastrand::Rng, u64) {
        let key = FxBuildHasher.hash_one(key);
        let visits = *self.visits.lock().entry(key).and_modify(|visits| *visits += 1).or_insert(1);
        (fastrand::Rng::with_seed(FxBuildHasher.hash_one((self.seed, key, visits))), visits)
    }

    /// Perhaps holds up the thread that is at `moment` of `calls` on `rank`.
    pub(crate) fn delay(&self, rank: usize, moment: &str, calls: &[Call<'_>]) {
        let (mut random, visits) =
            self.draw((rank, moment, calls.first().map(|call| call.signature().to_string())));
        if random.u64(..visits * visits) < EARLY_VISITS * EARLY_VISITS {
            std::thread::sleep(self.unit * random.u32(..5).saturating_sub(1));
        }
    }

    /// The order in which a reduction on the communicator `name` adds up its `size` inputs.
    pub(crate) fn order(&self, name: &str, size: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..size).collect();
        self.draw(name).0.shuffle(&mut order);
        order
    }
}
