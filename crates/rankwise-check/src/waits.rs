//! Which ranks can never go on, while others may still be running.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::matcher::{Progress, State};
use crate::{CommId, Matcher, agree};

impl Matcher {
    /// The communicators in whose collectives ranks wait, each with one such world rank.
    pub(crate) fn open_collectives(&self) -> Vec<(CommId, usize)> {
        let mut first = FxHashMap::default();
        for rank in (0..self.ranks.len()).rev() {
            first.extend(self.collective_of(rank).map(|comm| (comm, rank)));
        }
        let mut open: Vec<_> = first.into_iter().collect();
        open.sort_unstable_by_key(|&(_, rank)| rank);
        open
    }

    /// The world ranks that are in no call, and that `rank` waits for, directly or through others.
    pub fn waited_for(&self, rank: usize) -> Vec<usize> {
        let (mut seen, mut comms, mut to_visit) =
            (vec![false; self.ranks.len()], FxHashSet::default(), vec![rank]);
        while let Some(rank) = to_visit.pop() {
            if self.collective_of(rank).is_none_or(|comm| comms.insert(comm)) {
                to_visit.extend(
                    self.waits_for(rank)
                        .into_iter()
                        .filter(|&other| !std::mem::replace(&mut seen[other], true)),
                );
            }
        }
        (0..seen.len()).filter(|&other| seen[other] && self.seat(other).is_none()).collect()
    }

    /// The world ranks whose calls can never complete, whatever the running ranks do. Takes time linear in
    /// the ranks and in what they wait for.
    ///
    /// A rank goes on only when all that it waits for have, so this frees the running ranks, then those
    /// that wait for free ranks alone, and so on. All in one collective wait as one.
    pub fn stuck(&self) -> Vec<usize> {
        let size = self.ranks.len();
        let collectives = self.open_collectives();
        let node_of: FxHashMap<_, _> =
            collectives.iter().enumerate().map(|(index, &(comm, _))| (comm, size + index)).collect();
        let mut needs = vec![0usize; size + collectives.len()];
        let mut needed_by = vec![Vec::new(); needs.len()];
        // A need of `None` is never met.
        let mut need = |node: usize, other: Option<usize>| {
            needs[node] += 1;
            other.into_iter().for_each(|other| needed_by[other].push(node));
        };
        let may_come = |rank: usize, comm| (!self.has_left(rank, comm)).then_some(rank);
        for &(comm, rank) in &collectives {
            self.waits_for(rank).into_iter().for_each(|absent| need(node_of[&comm], may_come(absent, comm)));
            if agree::disagreement(self.present(comm)).is_some() {
                need(node_of[&comm], None);
            }
        }
        for (rank, state) in self.ranks.iter().map(|rank| &rank.state).enumerate() {
            match state {
                State::Collective(seat, _) => need(rank, Some(node_of[&seat.comm])),
                State::Transfers(seat, transfers, _) => {
                    for transfer in transfers {
                        match transfer.progress {
                            Progress::Open => {
                                need(rank, may_come(self.members(seat.comm)[transfer.call.peer], seat.comm))
                            }
                            Progress::Clash(_) => need(rank, None),
                            Progress::Done => {}
                        }
                    }
                }
                State::Running | State::Finished => {}
            }
        }
        let mut free: Vec<_> = (0..needs.len()).filter(|&node| needs[node] == 0).collect();
        while let Some(node) = free.pop() {
            for &waiter in &needed_by[node] {
                needs[waiter] -= 1;
                if needs[waiter] == 0 {
                    free.push(waiter);
                }
            }
        }
        (0..size).filter(|&rank| needs[rank] > 0).collect()
    }
}
