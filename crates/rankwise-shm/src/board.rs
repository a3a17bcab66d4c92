//! The layout of what a rank keeps for one communicator. Only its owner writes to it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rankwise_core::{Result, Stamp};

use crate::arena::Arena;

/// Seldom written, so that it stays in every peer's cache.
#[repr(C, align(128))]
pub(crate) struct Control {
    /// What the members know this board by, until its owner closes.
    pub(crate) token: AtomicU64,
    /// The first step of the call that the owner has failed in, or 0.
    pub(crate) gave_up: AtomicU64,
    /// Not 0 while the owner sleeps.
    pub(crate) asleep: AtomicU64,
}

/// Announces data. Small data follows at once, so that it arrives with its flag and its signature.
#[repr(C, align(64))]
pub(crate) struct Post {
    pub(crate) flag: AtomicU64,
    stamp: [AtomicU64; 2],
    /// Where the data is: see the users.
    pub(crate) source: AtomicU64,
    inline: [AtomicU64; 4],
}

/// Where in a [`Post`] small data starts.
pub(crate) const INLINE_AT: usize = std::mem::offset_of!(Post, inline);
/// How much data ends with the cache line after a post's own.
pub(crate) const INLINE: usize = 128 - INLINE_AT;

impl Post {
    #[inline]
    pub(crate) fn describe(&self, stamp: Stamp, source: u64) {
        self.stamp.iter().zip(stamp.to_words()).for_each(|(word, value)| word.store(value, Relaxed));
        self.source.store(source, Relaxed);
    }

    #[inline]
    pub(crate) fn stamp(&self) -> Stamp {
        Stamp::from_words([self.stamp[0].load(Relaxed), self.stamp[1].load(Relaxed)])
    }
}

/// How many pieces a sender may be ahead of its receiver.
pub(crate) const PIECES: usize = 4;
/// For each peer: a post of two lines for each piece sent to it, and a word for the pieces taken from it.
const LANE: usize = (PIECES + 1) * 128;

/// A communicator that stages no more than this takes a few pages, and is quick to make.
pub(crate) const FIRST_ROOM: usize = 2048;

/// The sizes of a communicator's boards.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// The bytes that a step can stage.
    pub(crate) room: usize,
    size: usize,
}

impl Layout {
    pub(crate) fn new(size: usize) -> Layout {
        Layout { room: (256 << 10).max(size * 1024), size }
    }

    fn slot(self, parity: usize) -> usize {
        size_of::<Control>() + parity * (128 + self.room)
    }

    pub(crate) fn len(self) -> usize {
        self.slot(2) + self.size * LANE
    }

    /// The parts that are in use until a step stages more than [`FIRST_ROOM`].
    pub(crate) fn first_parts(self) -> [Range<usize>; 3] {
        let end = |parity| self.slot(parity) + 128 + FIRST_ROOM;
        [0..end(0), self.slot(1)..end(1), self.slot(2)..self.len()]
    }
}

/// A member's board. It is valid while its arena is.
#[derive(Clone, Copy)]
pub(crate) struct Board {
    base: *mut u8,
    layout: Layout,
}

// SAFETY: it points into a mapping that all threads share, and its words are atomic.
unsafe impl Send for Board {}

impl Board {
    /// # Safety
    /// The board is not used after `arena` has been dropped.
    pub(crate) unsafe fn at(arena: &Arena, offset: u64, layout: Layout) -> Result<Board> {
        Ok(Board { base: arena.at(offset & !127, layout.len())?.cast_mut(), layout })
    }

    #[inline]
    fn part<T>(&self, offset: usize) -> &T {
        // SAFETY: the callers' offsets are aligned and inside the board, and their types are atomic words.
        unsafe { &*self.base.add(offset).cast() }
    }

    #[inline]
    pub(crate) fn control(&self) -> &Control {
        self.part(0)
    }

    /// The post of `step`. Steps take turns with two, and a rank that has seen all posts of the step before
    /// knows that nobody still reads the one before that.
    #[inline]
    pub(crate) fn post(&self, step: u64) -> &Post {
        self.part(self.layout.slot(step as usize % 2))
    }

    /// Where `step` stages `len` bytes, which are at most the layout's room.
    #[inline]
    pub(crate) fn staged(&self, step: u64, len: usize) -> *mut u8 {
        self.base
            .wrapping_add(self.layout.slot(step as usize % 2) + if len <= INLINE { INLINE_AT } else { 64 })
    }

    #[inline]
    fn lane(&self, peer: usize, part: usize) -> usize {
        assert!(peer < self.layout.size);
        self.layout.slot(2) + peer * LANE + part * 128
    }

    /// The post of piece number `piece` to `peer`, and where [`INLINE`] bytes of it can be.
    #[inline]
    pub(crate) fn piece(&self, peer: usize, piece: u64) -> (&Post, *mut u8) {
        let offset = self.lane(peer, piece as usize % PIECES);
        (self.part(offset), self.base.wrapping_add(offset + INLINE_AT))
    }

    /// How many pieces the owner has taken from `peer`.
    #[inline]
    pub(crate) fn taken(&self, peer: usize) -> &AtomicU64 {
        self.part(self.lane(peer, PIECES))
    }
}
