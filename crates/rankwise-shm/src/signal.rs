//! The orderings that the ranks' flags rely on. They are generic so that loom can check these very lines.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

/// A word that one rank writes and the others read.
pub(crate) trait Word {
    fn get(&self, order: Ordering) -> u64;
    fn set(&self, value: u64, order: Ordering);
    fn fence(order: Ordering);

    /// Publishes what this rank has written, and that it is done with what it has read.
    #[inline]
    fn post(&self, value: u64) {
        self.set(value, Release);
    }

    /// The last value posted, with all that was written before it.
    #[inline]
    fn posted(&self) -> u64 {
        self.get(Acquire)
    }
}

impl Word for std::sync::atomic::AtomicU64 {
    #[inline]
    fn get(&self, order: Ordering) -> u64 {
        // Only a relaxed load is allowed on memory that is mapped read-only.
        let value = self.load(Relaxed);
        if order != Relaxed {
            Self::fence(order);
        }
        value
    }

    #[inline]
    fn set(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn fence(order: Ordering) {
        std::sync::atomic::fence(order);
    }
}

/// Sleeps in `block` unless `ready`. Either this sees a peer's post, or that peer's [`sleepers`] sees `note`.
pub(crate) fn doze<W: Word>(own: &W, note: u64, ready: impl FnOnce() -> bool, block: impl FnOnce()) {
    own.set(note, Relaxed);
    W::fence(SeqCst);
    if !ready() {
        block();
    }
    own.set(0, Relaxed);
}

/// The notes of those among `peers` that sleep, or are about to. Call it after posting.
#[inline]
pub(crate) fn sleepers<'a, W: Word + 'a>(
    peers: impl Iterator<Item = (usize, &'a W)>,
) -> impl Iterator<Item = (usize, u64)> {
    W::fence(SeqCst);
    peers.map(|(peer, word)| (peer, word.get(Relaxed))).filter(|(_, note)| *note != 0)
}

/// Says that this rank has left its call at `step`, before its caller may change its buffers.
pub(crate) fn give_up<W: Word>(own: &W, step: u64) {
    own.set(step, Relaxed);
    W::fence(Release);
}

/// Whether what was just read of a peer's buffer was read while that peer was still in the call.
#[inline]
pub(crate) fn stayed<W: Word>(gave_up: &W, step: u64) -> bool {
    W::fence(Acquire);
    !(1..=step).contains(&gave_up.get(Relaxed))
}

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::atomic::AtomicU64;
    use loom::sync::{Arc, mpsc};

    use super::*;

    impl Word for AtomicU64 {
        fn get(&self, order: Ordering) -> u64 {
            self.load(order)
        }

        fn set(&self, value: u64, order: Ordering) {
            self.store(value, order);
        }

        fn fence(order: Ordering) {
            loom::sync::atomic::fence(order);
        }
    }

    #[test]
    fn no_wake_is_lost() {
        loom::model(|| {
            let (words, (bell, rings)) = (Arc::new([AtomicU64::new(0), AtomicU64::new(0)]), mpsc::channel());
            let theirs = words.clone();
            let poster = loom::thread::spawn(move || {
                theirs[0].post(1);
                sleepers([(0, &theirs[1])].into_iter()).for_each(|_| bell.send(()).unwrap());
                bell
            });
            // A lost wake would leave this asleep, which loom reports as a deadlock.
            doze(&words[1], 1, || words[0].posted() == 1, || rings.recv().unwrap());
            let _bell = poster.join().unwrap();
            while rings.try_recv().is_ok() {}
        });
    }

    /// Two slots in turn are enough: loom fails if a slot is written while the peer reads it.
    #[test]
    #[allow(unsafe_code)]
    fn a_slot_is_not_reused_while_a_peer_reads_it() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let boards = Arc::new([0; 2].map(|_| [0; 2].map(|_| (AtomicU64::new(0), UnsafeCell::new(0)))));
            let run = move |rank: usize| {
                for step in 1..=3u64 {
                    let ((flag, data), (their_flag, their_data)) =
                        (&boards[rank][step as usize % 2], &boards[1 - rank][step as usize % 2]);
                    // SAFETY: that this is exclusive is what loom checks.
                    data.with_mut(|data| unsafe { *data = step });
                    flag.post(step);
                    while their_flag.posted() != step {
                        loom::thread::yield_now();
                    }
                    // SAFETY: as above.
                    assert_eq!(their_data.with(|data| unsafe { *data }), step);
                }
            };
            let other = run.clone();
            let other = loom::thread::spawn(move || other(1));
            run(0);
            other.join().unwrap();
        });
    }

    #[test]
    fn a_reader_never_accepts_data_from_after_its_owner_gave_up() {
        loom::model(|| {
            let words = Arc::new([AtomicU64::new(7), AtomicU64::new(0)]);
            let theirs = words.clone();
            let owner = loom::thread::spawn(move || {
                give_up(&theirs[1], 1);
                theirs[0].store(8, Relaxed);
            });
            let data = words[0].load(Relaxed);
            assert!(data == 7 || !stayed(&words[1], 1));
            owner.join().unwrap();
        });
    }
}
