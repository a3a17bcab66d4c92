//! How often a rank has been at each place in the program, for hints.

use std::hash::BuildHasher;

use rankwise_core::{Signature, Site};
use rustc_hash::{FxBuildHasher, FxHashMap};

/// Further places go uncounted, which bounds the memory.
const MOST_PLACES: usize = 512;

/// A call's site, or its shape where the site is unknown.
pub(crate) fn place(call: &Signature) -> u64 {
    match &call.site {
        Site::Code(at) => FxBuildHasher.hash_one((at.line(), at.column(), at.file().len())),
        Site::Text(text) => FxBuildHasher.hash_one(text),
        _ => FxBuildHasher.hash_one((call.op, call.dtype, call.count, call.reduce)),
    }
}

#[derive(Default)]
pub(crate) struct History(FxHashMap<u64, u64>);

impl History {
    pub(crate) fn visit(&mut self, call: &Signature) {
        let (place, has_room) = (place(call), self.0.len() < MOST_PLACES);
        match self.0.get_mut(&place) {
            Some(visits) => *visits += 1,
            None if has_room => drop(self.0.insert(place, 1)),
            None => {}
        }
    }

    pub(crate) fn visits(&self, call: &Signature) -> u64 {
        self.0.get(&place(call)).copied().unwrap_or(0)
    }
}
