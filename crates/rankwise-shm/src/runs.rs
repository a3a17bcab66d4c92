//! Keeping track of the free parts of a range.

use std::collections::BTreeMap;

/// The free runs of a range of addresses: their lengths, by their starts.
#[derive(Debug, PartialEq)]
pub struct FreeRuns(BTreeMap<usize, usize>);

impl FreeRuns {
    /// `len` addresses from `start`, all free.
    pub fn new(start: usize, len: usize) -> FreeRuns {
        FreeRuns([(start, len)].into())
    }

    /// Takes the first `len` free addresses that start at a multiple of `align`, and gives their start.
    pub fn take(&mut self, len: usize, align: usize) -> Option<usize> {
        let (&start, &run) =
            self.0.iter().find(|&(start, run)| start.next_multiple_of(align) + len <= start + run)?;
        let taken = start.next_multiple_of(align);
        self.0.remove(&start);
        self.0.extend(
            [(start, taken - start), (taken + len, start + run - taken - len)]
                .into_iter()
                .filter(|&(_, run)| run > 0),
        );
        Some(taken)
    }

    /// Gives back what was taken.
    pub fn give(&mut self, start: usize, len: usize) {
        let len = len + self.0.remove(&(start + len)).unwrap_or(0);
        let before = self.0.range(..start).next_back().filter(|&(before, run)| before + run == start);
        let (start, len) = before.map_or((start, len), |(&before, run)| (before, run + len));
        self.0.insert(start, len);
    }
}
