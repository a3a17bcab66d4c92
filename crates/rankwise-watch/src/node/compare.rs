//! Comparing the ranks' calls for a backend that cannot, beside its stream.
//!
//! Each party sends the stamps of its calls, in batches, to the judge of their stream: the party with the
//! lowest rank. The judge says how many calls agree, and asks for a pool if two do not.

use std::collections::{HashMap, VecDeque};

use rankwise_core::{Op, Stamp};

use super::Node;
use crate::message::{Message, Stream};

/// A judge's view of one stream.
#[derive(Default)]
struct Docket {
    agreed: u64,
    /// The calls after those: their merged stamps, and from how many parties.
    open: VecDeque<(Stamp, usize)>,
    /// How many stamps each party has sent.
    sent: HashMap<usize, u64>,
}

#[derive(Default)]
pub(super) struct Comparisons {
    shipped: u64,
    /// For each of this rank's streams, how many of its calls were shipped, and how many agree.
    streams: HashMap<Stream, (u64, u64)>,
    /// The shipped calls that are not known to agree: the entry, the stream, and the number there.
    unconfirmed: VecDeque<(u64, Stream, u64)>,
    dockets: HashMap<Stream, Docket>,
}

impl Node {
    /// From now on a call is complete only once its stamps are known to agree.
    pub(crate) fn compare_stamps(&mut self) {
        self.comparisons = Some(Comparisons::default());
        self.log.lock().reached.agreed = 0;
    }

    pub(crate) fn ship_stamps(&mut self) {
        let Some(state) = &mut self.comparisons else { return };
        let mut batches: HashMap<Stream, (usize, usize, Vec<[u64; 2]>)> = HashMap::new();
        let log = self.log.lock();
        for entry in log.after(state.shipped) {
            let Some(identity) = log.comms.get(&entry.comm).map(|comm| &comm.identity) else { continue };
            for call in entry.calls() {
                let peer = identity.members()[call.peer];
                let (ends, judge, parties) = match call.op {
                    Op::Send => (Some((self.rank, peer)), self.rank.min(peer), 2),
                    Op::Recv => (Some((peer, self.rank)), self.rank.min(peer), 2),
                    _ => (None, identity.members()[0], identity.size()),
                };
                let stream = (identity.name().clone(), ends);
                let (shipped, _) = state.streams.entry(stream.clone()).or_default();
                *shipped += 1;
                state.unconfirmed.push_back((entry.number, stream.clone(), *shipped));
                batches
                    .entry(stream)
                    .or_insert((judge, parties, Vec::new()))
                    .2
                    .push(Stamp::of(call, identity.rank()).to_words());
            }
        }
        state.shipped = log.started;
        drop(log);
        for (stream, (judge, parties, stamps)) in batches {
            match judge == self.rank {
                true => self.judge(judge, stream, parties, stamps),
                false => self.outbox.push((judge, Message::Stamps { stream, parties, stamps })),
            }
        }
        self.confirm();
    }

    pub(super) fn judge(&mut self, from: usize, stream: Stream, parties: usize, stamps: Vec<[u64; 2]>) {
        let Some(state) = &mut self.comparisons else { return };
        let Docket { agreed, open, sent } = state.dockets.entry(stream.clone()).or_default();
        let (before, next) = (*agreed, sent.entry(from).or_insert(*agreed));
        let mut differ = false;
        for stamp in stamps.into_iter().map(Stamp::from_words) {
            match open.get_mut((*next - before) as usize) {
                Some((merged, count)) => {
                    merged.merge(stamp);
                    *count += 1;
                    differ |= *count >= parties && !merged.agreed();
                }
                None => open.push_back((stamp, 1)),
            }
            *next += 1;
        }
        while open.pop_front_if(|(merged, count)| *count >= parties && merged.agreed()).is_some() {
            *agreed += 1;
        }
        let calls = *agreed;
        if calls > before {
            let others = sent.keys().filter(|&&party| party != self.rank);
            self.outbox
                .extend(others.map(|&party| (party, Message::Agreed { stream: stream.clone(), calls })));
            self.note_agreed(stream, calls);
        }
        if differ {
            self.ask(true);
        }
    }

    pub(super) fn note_agreed(&mut self, stream: Stream, calls: u64) {
        if let Some((_, agreed)) = self.comparisons.as_mut().and_then(|state| state.streams.get_mut(&stream))
        {
            *agreed = calls;
        }
        self.confirm();
    }

    /// Moves the log's mark past the calls that agree, and those whose communicator has failed here.
    fn confirm(&mut self) {
        let Some(Comparisons { shipped, streams, unconfirmed, .. }) = &mut self.comparisons else { return };
        let mut log = self.log.lock();
        let has_failed = |entry: u64| {
            log.after(entry - 1).next().is_none_or(|first| first.number != entry || first.failed)
        };
        let is_over = |(entry, stream, number): &mut (u64, Stream, u64)| {
            streams.get(stream).is_none_or(|(_, agreed)| agreed >= number) || has_failed(*entry)
        };
        while unconfirmed.pop_front_if(is_over).is_some() {}
        log.reached.agreed = unconfirmed.front().map_or(*shipped, |(entry, ..)| entry - 1);
    }

    /// Drops what is kept about a communicator that this rank has closed.
    pub(crate) fn forget_stamps(&mut self, comm: &str) {
        if let Some(state) = &mut self.comparisons {
            state.streams.retain(|stream, _| &*stream.0 != comm);
            state.dockets.retain(|stream, _| &*stream.0 != comm);
        }
    }
}
