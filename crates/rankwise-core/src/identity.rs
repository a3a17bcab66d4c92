//! A rank's place in a communicator.

use std::sync::Arc;

/// Names a communicator, its members, and one rank's place among them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    name: Arc<str>,
    rank: usize,
    members: Arc<[usize]>,
}

impl Identity {
    /// Rank `rank` of the communicator "world", which has `size` members.
    ///
    /// # Panics
    /// If `rank` is not below `size`.
    pub fn world(rank: usize, size: usize) -> Identity {
        Identity::new("world".into(), rank, (0..size).collect())
    }

    /// The member at position `rank` of `members`, which are world ranks. `name` is unique in the job.
    ///
    /// # Panics
    /// If `rank` is no position in `members`.
    pub fn new(name: Arc<str>, rank: usize, members: Arc<[usize]>) -> Identity {
        assert!(rank < members.len(), "there is no rank {rank} among {} members", members.len());
        Identity { name, rank, members }
    }

    /// The name that reports and traces use.
    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// This rank's position among the members.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The members' world ranks.
    #[inline]
    pub fn members(&self) -> &Arc<[usize]> {
        &self.members
    }

    /// This rank's world rank.
    pub fn world_rank(&self) -> usize {
        self.members[self.rank]
    }

    /// The ranks of the other members.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let rank = self.rank;
        (0..self.size() - 1).map(move |other| other + usize::from(other >= rank))
    }

    /// The name of the communicator of `color` from this one's split number `split`, counted from 0.
    #[doc(hidden)]
    pub fn child_name(&self, split: u64, color: usize) -> Arc<str> {
        format!("{}/{split}.{color}", self.name).into()
    }

    /// The name of the communicator that shrinking this one gives.
    #[doc(hidden)]
    pub fn shrunk_name(&self) -> Arc<str> {
        format!("{}/shrunk", self.name).into()
    }

    /// This rank's place in the child `name`, whose members have the ranks `ranks` here.
    #[doc(hidden)]
    pub fn child(&self, name: Arc<str>, ranks: &[usize]) -> Option<Identity> {
        let rank = ranks.iter().position(|&rank| rank == self.rank)?;
        Some(Identity::new(name, rank, ranks.iter().map(|&rank| self.members[rank]).collect()))
    }
}
