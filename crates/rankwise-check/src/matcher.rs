//! The rules by which calls complete.

use std::collections::VecDeque;
use std::sync::Arc;

use rankwise_core::{Op, Signature};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::agree;
use crate::history::History;

/// A communicator, as a [`Matcher`] knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CommId(pub(crate) u32);

impl CommId {
    /// The communicator of all ranks.
    pub const WORLD: CommId = CommId(0);
}

/// A member of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Seat {
    /// The communicator.
    pub comm: CommId,
    /// The member's rank in it.
    pub rank: usize,
}

/// A transfer of the rank that has just entered, and the one that it has completed with.
#[derive(Clone, Copy, Debug)]
pub struct Pair {
    /// The position of this rank's transfer in its group.
    pub index: usize,
    /// The other side's world rank.
    pub peer: usize,
    /// The position of the other transfer in its group.
    pub peer_index: usize,
    /// Whether that was the other side's last.
    pub peer_done: bool,
}

pub(crate) struct Comm {
    pub(crate) name: Arc<str>,
    pub(crate) members: Arc<[usize]>,
    arrived: usize,
    pub(crate) completed: u64,
    pub(crate) last_agreed: Option<Signature>,
    /// World ranks that will make no more calls here.
    pub(crate) closed: FxHashSet<usize>,
}

#[derive(PartialEq)]
pub(crate) enum Progress {
    Open,
    Done,
    /// It met this call, which disagrees.
    Clash(Box<Signature>),
}

pub(crate) struct Transfer {
    pub(crate) call: Signature,
    index: usize,
    pub(crate) progress: Progress,
}

impl Transfer {
    fn channel(&self) -> (usize, bool) {
        (self.call.peer, self.call.op == Op::Recv)
    }
}

#[derive(Default)]
pub(crate) enum State {
    #[default]
    Running,
    Finished,
    Collective(Seat, Signature),
    /// The transfers, sorted by channel, and how many are not done.
    Transfers(Seat, Vec<Transfer>, usize),
}

#[derive(Default)]
pub(crate) struct Rank {
    pub(crate) state: State,
    pub(crate) history: History,
}

/// Matches the calls of all ranks, each of which is in one call at a time.
///
/// Calls that disagree never complete, and everything else does as soon as it can, so the end state does
/// not depend on the order in which ranks enter. Callers pass calls that [`Signature::validate`] accepts.
pub struct Matcher {
    pub(crate) ranks: Vec<Rank>,
    pub(crate) comms: FxHashMap<CommId, Comm>,
    declared: u32,
    pub(crate) own: FxHashMap<Seat, VecDeque<Signature>>,
    /// Each stuck rank's next call, where it is known.
    pub(crate) upcoming: FxHashMap<usize, Signature>,
    /// Whether the histories lack the start of the job.
    pub(crate) mid_job: bool,
}

impl Matcher {
    /// A matcher for `size` ranks, all of them running.
    pub fn new(size: usize) -> Matcher {
        let ranks = (0..size).map(|_| Rank::default()).collect();
        let mut matcher = Matcher {
            ranks,
            comms: FxHashMap::default(),
            declared: 0,
            own: FxHashMap::default(),
            upcoming: FxHashMap::default(),
            mid_job: false,
        };
        matcher.declare("world".into(), (0..size).collect());
        matcher
    }

    /// Adds a communicator of these world ranks.
    pub fn declare(&mut self, name: Arc<str>, members: Arc<[usize]>) -> CommId {
        let id = CommId(self.declared);
        self.declared = self.declared.wrapping_add(1);
        let closed = FxHashSet::default();
        self.comms.insert(id, Comm { name, members, arrived: 0, completed: 0, last_agreed: None, closed });
        id
    }

    /// Drops a communicator that all members have closed, unless a rank is stuck in it.
    pub fn forget(&mut self, comm: CommId) {
        if self.members(comm).iter().all(|&rank| self.seat(rank).is_none_or(|seat| seat.comm != comm)) {
            self.comms.remove(&comm);
        }
    }

    /// The world ranks of a communicator's members.
    pub fn members(&self, comm: CommId) -> &Arc<[usize]> {
        &self.comms[&comm].members
    }

    /// A communicator's name, and how many of its collectives have completed.
    pub fn progress(&self, comm: CommId) -> (&Arc<str>, u64) {
        (&self.comms[&comm].name, self.comms[&comm].completed)
    }

    pub(crate) fn world_rank(&self, seat: Seat) -> usize {
        self.members(seat.comm)[seat.rank]
    }

    pub(crate) fn comm_mut(&mut self, comm: CommId) -> &mut Comm {
        self.comms.get_mut(&comm).expect("the communicator was declared")
    }

    /// Where the world rank `rank` is in a call, if it is in one.
    pub fn seat(&self, rank: usize) -> Option<Seat> {
        match self.ranks[rank].state {
            State::Collective(seat, _) | State::Transfers(seat, ..) => Some(seat),
            State::Running | State::Finished => None,
        }
    }

    /// The members that are in a collective of `comm`, by their rank in it.
    pub(crate) fn present(&self, comm: CommId) -> impl Iterator<Item = (usize, &Signature)> + Clone {
        self.members(comm).iter().filter_map(move |&member| match &self.ranks[member].state {
            State::Collective(seat, call) if seat.comm == comm => Some((seat.rank, call)),
            _ => None,
        })
    }

    /// A running rank enters a collective. If that completes it, all members run again, and this gives it.
    pub fn enter_collective(&mut self, seat: Seat, call: Signature) -> Option<&Signature> {
        let comm = self.comms.get_mut(&seat.comm).expect("the communicator was declared");
        let rank = &mut self.ranks[comm.members[seat.rank]];
        rank.history.visit(&call);
        rank.state = State::Collective(seat, call);
        comm.arrived += 1;
        if comm.arrived < comm.members.len() || agree::disagreement(self.present(seat.comm)).is_some() {
            return None;
        }
        let comm = self.comms.get_mut(&seat.comm)?;
        (comm.arrived, comm.completed) = (0, comm.completed + 1);
        for &member in comm.members.iter().rev() {
            if let State::Collective(_, call) = std::mem::take(&mut self.ranks[member].state) {
                comm.last_agreed = Some(call);
            }
        }
        comm.last_agreed.as_ref()
    }

    /// A running rank enters a group of transfers. Those that complete with other ranks are added to
    /// `pairs`. Returns whether all have completed, so that the rank runs again.
    pub fn enter_transfers(
        &mut self,
        seat: Seat,
        calls: impl Iterator<Item = Signature>,
        pairs: &mut Vec<Pair>,
    ) -> bool {
        let members = &self.comms[&seat.comm].members;
        let me = members[seat.rank];
        let mut mine: Vec<_> = calls
            .enumerate()
            .map(|(index, call)| Transfer { call, index, progress: Progress::Open })
            .collect();
        mine.iter().take(1).for_each(|first| self.ranks[me].history.visit(&first.call));
        // Stable, so a channel keeps its order; and a rank's sends to itself come before its receives.
        mine.sort_by_key(Transfer::channel);
        for transfer in &mut mine {
            let (peer, is_recv) = transfer.channel();
            if peer == seat.rank {
                transfer.progress = Self::meet_own(self.own.entry(seat).or_default(), &transfer.call);
                continue;
            }
            let state = &mut self.ranks[members[peer]].state;
            let State::Transfers(their_seat, theirs, open) = state else { continue };
            // The transfers of a channel that have met their partners come first in it.
            let wanted = ((seat.rank, !is_recv), true);
            let at =
                theirs.partition_point(|other| (other.channel(), other.progress == Progress::Open) < wanted);
            let Some(other) = theirs
                .get_mut(at)
                .filter(|other| their_seat.comm == seat.comm && other.channel() == wanted.0)
            else {
                continue;
            };
            if !agree::transfers(&transfer.call, &other.call) {
                transfer.progress = Progress::Clash(Box::new(other.call.clone()));
                other.progress = Progress::Clash(Box::new(transfer.call.clone()));
                continue;
            }
            (transfer.progress, other.progress) = (Progress::Done, Progress::Done);
            *open -= 1;
            pairs.push(Pair {
                index: transfer.index,
                peer: members[peer],
                peer_index: other.index,
                peer_done: *open == 0,
            });
            if *open == 0 {
                *state = State::Running;
            }
        }
        let open = mine.iter().filter(|transfer| transfer.progress != Progress::Done).count();
        if open > 0 {
            self.ranks[me].state = State::Transfers(seat, mine, open);
        }
        open == 0
    }

    fn meet_own(queue: &mut VecDeque<Signature>, call: &Signature) -> Progress {
        if call.op == Op::Send {
            queue.push_back(call.clone());
            return Progress::Done;
        }
        match queue.pop_front() {
            Some(sent) if agree::payloads(&sent, call) => Progress::Done,
            Some(sent) => Progress::Clash(Box::new(sent)),
            None => Progress::Open,
        }
    }

    /// Takes the world rank `rank` out of its call, which has failed.
    pub fn withdraw(&mut self, rank: usize) {
        if let State::Collective(seat, _) = std::mem::take(&mut self.ranks[rank].state) {
            self.comm_mut(seat.comm).arrived -= 1;
        }
    }

    /// The world rank `rank` will make no more calls. If it is stuck in one, it stays there.
    pub fn finish(&mut self, rank: usize) {
        if self.seat(rank).is_none() {
            self.ranks[rank].state = State::Finished;
        }
    }

    /// A member will make no more calls on this communicator.
    pub fn close(&mut self, seat: Seat) {
        let rank = self.world_rank(seat);
        self.comm_mut(seat.comm).closed.insert(rank);
    }

    /// Whether the world rank `rank` will make no more calls on `comm`.
    pub fn has_left(&self, rank: usize, comm: CommId) -> bool {
        match self.seat(rank) {
            Some(seat) if seat.comm == comm => false,
            _ => {
                matches!(self.ranks[rank].state, State::Finished) || self.comms[&comm].closed.contains(&rank)
            }
        }
    }

    /// The calls that the world rank `rank` is in and that have not completed.
    pub fn open_calls(&self, rank: usize) -> impl Iterator<Item = &Signature> {
        let (collective, transfers) = match &self.ranks[rank].state {
            State::Collective(_, call) => (Some(call), &[][..]),
            State::Transfers(_, transfers, _) => (None, &transfers[..]),
            State::Running | State::Finished => (None, &[][..]),
        };
        let open = transfers.iter().filter(|transfer| transfer.progress != Progress::Done);
        collective.into_iter().chain(open.map(|transfer| &transfer.call))
    }

    /// The world ranks that the call of the world rank `rank` still needs.
    pub fn waits_for(&self, rank: usize) -> Vec<usize> {
        let Some(seat) = self.seat(rank) else { return Vec::new() };
        let members = self.members(seat.comm);
        match &self.ranks[rank].state {
            State::Transfers(..) => self.open_calls(rank).map(|call| members[call.peer]).collect(),
            _ => members
                .iter()
                .copied()
                .filter(|&member| self.collective_of(member) != Some(seat.comm))
                .collect(),
        }
    }

    /// The communicator in whose collective the world rank `rank` is.
    pub fn collective_of(&self, rank: usize) -> Option<CommId> {
        match self.ranks[rank].state {
            State::Collective(seat, _) => Some(seat.comm),
            _ => None,
        }
    }
}
