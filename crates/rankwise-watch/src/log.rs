//! A rank's recent calls, and its communicators.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rankwise_check::trace::{Position, Writer};
use rankwise_core::{Call, Error, Identity, Signature};

use crate::Monitor;

/// The ring keeps this many calls that are complete, and all that are not.
const RING: usize = 64;
/// How many closed communicators are remembered, for members that are still finishing a call there.
const CLOSED: usize = 64;

/// What a communicator's handle shares with the watch thread.
pub(crate) struct Channel {
    pub(crate) identity: Identity,
    pub(crate) monitor: Arc<dyn Monitor>,
    pub(crate) failed: OnceLock<Error>,
    /// When the monitor first gave an error.
    pub(crate) faulty_since: OnceLock<Instant>,
    /// Set once this rank has done its part of a shrink.
    pub(crate) shrunk: OnceLock<()>,
}

impl Channel {
    pub(crate) fn new(identity: Identity, monitor: Arc<dyn Monitor>) -> Arc<Channel> {
        Arc::new(Channel {
            identity,
            monitor,
            failed: OnceLock::new(),
            faulty_since: OnceLock::new(),
            shrunk: OnceLock::new(),
        })
    }
}

pub(crate) struct CommLog {
    pub(crate) identity: Identity,
    /// `None` once it is closed.
    pub(crate) channel: Option<Arc<Channel>>,
    /// The calls that have left the ring.
    evicted: Position,
}

pub(crate) enum Calls {
    One(Signature),
    Many(Vec<Signature>),
}

/// A collective, or a group of transfers.
pub(crate) struct Entry {
    pub(crate) number: u64,
    pub(crate) comm: u64,
    calls: Calls,
    pub(crate) timeout: Option<Duration>,
    /// What the device must finish.
    ticket: u64,
    pub(crate) failed: bool,
}

impl Entry {
    pub(crate) fn calls(&self) -> &[Signature] {
        match &self.calls {
            Calls::One(call) => std::slice::from_ref(call),
            Calls::Many(calls) => calls,
        }
    }
}

/// How far a rank's calls have come. A call is complete when it is behind all three.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reached {
    /// The last call that has returned from its transport.
    pub(crate) returned: u64,
    /// The last call whose stamps are known to agree.
    pub(crate) agreed: u64,
    /// The last ticket that the device has finished.
    pub(crate) ticket: u64,
}

impl Reached {
    fn is_past(&self, entry: &Entry) -> bool {
        entry.failed || entry.number <= self.returned.min(self.agreed) && entry.ticket <= self.ticket
    }
}

#[derive(Default)]
pub(crate) struct Log {
    entries: VecDeque<Entry>,
    /// The number of the last call, counted from 1.
    pub(crate) started: u64,
    pub(crate) reached: Reached,
    pub(crate) comms: BTreeMap<u64, CommLog>,
    closed: VecDeque<u64>,
    opened: u64,
}

impl Log {
    pub(crate) fn open(&mut self, channel: Arc<Channel>) -> u64 {
        self.opened += 1;
        self.comms.insert(
            self.opened,
            CommLog {
                identity: channel.identity.clone(),
                channel: Some(channel),
                evicted: Position::default(),
            },
        );
        self.opened
    }

    pub(crate) fn close(&mut self, comm: u64) {
        self.comms.entry(comm).and_modify(|comm| comm.channel = None);
        self.closed.push_back(comm);
        if self.closed.len() > CLOSED {
            self.comms.remove(&self.closed.pop_front().unwrap_or_default());
        }
    }

    pub(crate) fn channels(&self) -> impl Iterator<Item = (u64, &Arc<Channel>)> {
        self.comms.iter().filter_map(|(&id, comm)| Some((id, comm.channel.as_ref()?)))
    }

    /// Adds a call, and gives its number.
    #[inline(always)]
    pub(crate) fn begin(&mut self, comm: u64, calls: &[Call<'_>]) -> u64 {
        let timeout = calls.first().and_then(Call::timeout);
        match calls {
            [call] => self.begin_with(comm, Calls::One(call.signature().clone()), timeout),
            _ => self.begin_with(
                comm,
                Calls::Many(calls.iter().map(|call| call.signature().clone()).collect()),
                timeout,
            ),
        }
    }

    #[inline(always)]
    pub(crate) fn begin_with(&mut self, comm: u64, calls: Calls, timeout: Option<Duration>) -> u64 {
        while self.entries.len() >= RING && self.reached.is_past(&self.entries[0]) {
            let oldest = &self.entries[0];
            if let Some(comm) = self.comms.get_mut(&oldest.comm).filter(|_| !oldest.failed) {
                oldest.calls().iter().for_each(|call| comm.evicted.advance(call));
            }
            self.entries.pop_front();
        }
        self.started += 1;
        self.entries.push_back(Entry {
            number: self.started,
            comm,
            calls,
            timeout,
            ticket: 0,
            failed: false,
        });
        self.started
    }

    /// The last call is on the device.
    pub(crate) fn enqueued(&mut self, ticket: u64) {
        self.entries.back_mut().into_iter().for_each(|entry| entry.ticket = ticket);
    }

    /// The open calls of `comm` will never complete.
    pub(crate) fn fail(&mut self, comm: u64) {
        let reached = self.reached;
        self.entries
            .iter_mut()
            .filter(|entry| entry.comm == comm && !reached.is_past(entry))
            .for_each(|entry| entry.failed = true);
    }

    pub(crate) fn oldest_open(&self) -> Option<&Entry> {
        self.entries.iter().find(|entry| !self.reached.is_past(entry))
    }

    pub(crate) fn open_on(&self, comm: u64) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.comm == comm && !self.reached.is_past(entry))
    }

    pub(crate) fn after(&self, number: u64) -> impl Iterator<Item = &Entry> {
        self.entries.range(self.entries.partition_point(|entry| entry.number <= number)..)
    }

    /// The calls before the first open one. One that is past but follows an open one waits its turn.
    fn complete(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().take_while(|entry| self.reached.is_past(entry)).filter(|entry| !entry.failed)
    }

    pub(crate) fn position(&self, comm: u64) -> Position {
        let mut position = self.comms.get(&comm).map(|comm| comm.evicted.clone()).unwrap_or_default();
        self.complete()
            .filter(|entry| entry.comm == comm)
            .flat_map(Entry::calls)
            .for_each(|call| position.advance(call));
        position
    }

    /// The ring as a trace. A call that has failed is in it, as the last, only `with_failed`.
    pub(crate) fn record(&self, rank: usize, size: usize, with_failed: bool) -> String {
        let mut writer = Writer::new(size);
        let write = |writer: &mut Writer, entry: &Entry| {
            self.comms.get(&entry.comm).map(|comm| writer.calls(&comm.identity, entry.calls()))
        };
        writer.open(rank, true);
        self.comms.values().for_each(|comm| writer.declare(&comm.identity));
        self.complete().for_each(|entry| _ = write(&mut writer, entry));
        for (&id, comm) in &self.comms {
            writer.position(rank, comm.identity.name(), &self.position(id));
            if comm.channel.is_none() {
                writer.close(&comm.identity);
            }
        }
        let open =
            self.entries.iter().skip_while(|entry| self.reached.is_past(entry)).filter(|entry| !entry.failed);
        let failed = self.entries.back().filter(|entry| with_failed && entry.failed);
        open.chain(failed).for_each(|entry| _ = write(&mut writer, entry));
        writer.take()
    }
}
