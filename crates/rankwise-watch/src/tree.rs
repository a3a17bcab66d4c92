//! Who talks to whom.
//!
//! The ranks form a tree in which none has more than 16 children. A rank whose ancestors have gone attaches
//! to the nearest that is left, or else to the lowest rank that is, which is the root.

const FAN_OUT: usize = 16;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Tree {
    pub(crate) parent: Option<usize>,
    pub(crate) children: Vec<usize>,
}

impl Tree {
    pub(crate) fn of(rank: usize, size: usize, is_there: impl Fn(usize) -> bool) -> Tree {
        let root = (0..rank).find(|&lower| is_there(lower)).unwrap_or(rank);
        let parent = |rank: usize| {
            let ancestors = std::iter::successors(Some(rank), |rank| Some(rank.checked_sub(1)? / FAN_OUT));
            (rank != root).then(|| ancestors.skip(1).find(|&ancestor| is_there(ancestor)).unwrap_or(root))
        };
        let children = (rank + 1..size).filter(|&other| is_there(other) && parent(other) == Some(rank));
        Tree { parent: parent(rank), children: children.collect() }
    }

    pub(crate) fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.parent.into_iter().chain(self.children.iter().copied())
    }
}
