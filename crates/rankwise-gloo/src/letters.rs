//! The exchange that starts every call, since Gloo aborts the process when sizes differ.
//!
//! A letter has a stamp, and the payload if the call is small. In a collective, few ranks write to all others,
//! and more pass stamps up and down a tree. The two sides of a transfer write to each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use rankwise_core::{Error, Result, Stamp};
use rankwise_rendezvous::HubWaker;
use rankwise_rendezvous::wire::{decode, encode};
use rankwise_watch::Setup;

use crate::post::{Card, Letter, Mailbox, Post};

const STAMP: usize = 16;
/// Up to this many ranks write to all others; it is the tree's fan-out too.
const FEW: usize = 8;
/// The payloads of a collective's letters, between all ranks.
const ROOM: usize = 512 << 10;

/// The kind of call that a letter is from. Those of one kind keep their order.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Collective,
    Send,
    Recv,
}

/// A letter that has been read.
pub(crate) struct Opened {
    pub(crate) stamp: Stamp,
    letter: Letter,
}

impl Opened {
    /// The first `len` bytes of the payload.
    pub(crate) fn payload(&self, len: usize) -> Result<&[u8]> {
        self.letter.bytes()[STAMP..].get(..len).ok_or_else(too_short)
    }
}

fn too_short() -> Error {
    Error::Backend("a peer has sent less than its call says".into())
}

/// Ends the waits of one communicator, from any thread.
pub(crate) struct Alarm(AtomicBool, HubWaker);

impl Alarm {
    pub(crate) fn ring(&self) {
        self.0.store(true, SeqCst);
        self.1.wake();
    }
}

pub(crate) struct Letters {
    /// A rank is in one call at a time, so nobody waits for this lock.
    post: Arc<Mutex<Post>>,
    mailbox: Arc<Mailbox>,
    cards: Vec<Card>,
    /// The members whose letters may not have left yet.
    written: Vec<usize>,
    /// All peers in rank order, or in a tree the parent and then the children.
    correspondents: Arc<[usize]>,
    /// In a tree, how many parents this rank has.
    parents: Option<usize>,
    /// The longest payload of a collective.
    pub(crate) room: usize,
    pub(crate) alarm: Arc<Alarm>,
}

impl Letters {
    pub(crate) fn new(post: Arc<Mutex<Post>>, setup: &Setup<'_>) -> Result<Letters> {
        let (rank, size) = (setup.identity().rank(), setup.identity().size());
        let alarm = Arc::new(Alarm(false.into(), post.lock().waker()));
        let (mailbox, own) = post.lock().open();
        let cards: Vec<_> = setup.all_gather(encode(&own))?.iter().filter_map(|card| decode(card)).collect();
        if cards.len() != size {
            return Err(Error::Backend("a peer has sent no address".into()));
        }
        let is_linked = |&peer: &usize| size <= FEW || (rank.max(peer) - 1) / FEW == rank.min(peer);
        Ok(Letters {
            post,
            mailbox,
            cards,
            written: Vec::new(),
            correspondents: setup.identity().peers().filter(is_linked).collect(),
            parents: (size > FEW).then_some(rank.min(1)),
            room: if size <= FEW { ROOM / size / (size - 1).max(1) } else { 0 },
            alarm,
        })
    }

    pub(crate) fn write(&mut self, to: usize, topic: Topic, stamp: Stamp, payload: &[u8]) -> Result<()> {
        self.written.push(to);
        let stamp = stamp.to_words().map(u64::to_le_bytes);
        self.post.lock().send(&self.cards[to], topic as u8, [stamp.as_flattened(), payload])
    }

    fn wait<T>(&self, peer: usize, ready: impl Fn(&Post, &Card) -> Option<T>) -> Result<T> {
        let card = &self.cards[peer];
        self.post.lock().wait(|post| match ready(post, card) {
            None if self.alarm.0.load(SeqCst) => Err(Error::Backend("the call was interrupted".into())),
            None => post.check(card).map(|()| None),
            result => Ok(result),
        })
    }

    pub(crate) fn read(&self, from: usize, topic: Topic) -> Result<Opened> {
        let letter = self.wait(from, |_, card| {
            self.mailbox.lock().get_mut(&(card.world_rank, topic as u8))?.pop_front()
        })?;
        let [first, second, ..] = *letter.bytes().as_chunks().0 else { return Err(too_short()) };
        Ok(Opened { stamp: Stamp::from_words([first, second].map(u64::from_le_bytes)), letter })
    }

    /// Waits until what was written has left, so that no peer depends on this rank's next call.
    pub(crate) fn finish(&mut self) -> Result<()> {
        while let Some(peer) = self.written.pop() {
            self.wait(peer, |post, card| post.has_sent(card).then_some(()))?;
        }
        Ok(())
    }

    /// Sends each peer `payload(peer)`, which is at most `room` long. Gives the merged stamp of all ranks, and among
    /// few ranks the peers' letters, in rank order.
    pub(crate) fn exchange<'a>(
        &mut self,
        mut stamp: Stamp,
        payload: impl Fn(usize) -> &'a [u8],
    ) -> Result<(Stamp, Vec<Opened>)> {
        let all = self.correspondents.clone();
        let (parent, children) = all.split_at(self.parents.unwrap_or(0));
        let write = |letters: &mut Letters, peers: &[usize], stamp| {
            peers.iter().try_for_each(|&peer| letters.write(peer, Topic::Collective, stamp, payload(peer)))
        };
        if self.parents.is_none() {
            write(self, &all, stamp)?;
        }
        let mut opened =
            children.iter().map(|&child| self.read(child, Topic::Collective)).collect::<Result<Vec<_>>>()?;
        opened.iter().for_each(|letter| stamp.merge(letter.stamp));
        if self.parents.is_some() {
            opened.clear();
            write(self, parent, stamp)?;
            for &parent in parent {
                stamp = self.read(parent, Topic::Collective)?.stamp;
            }
            write(self, children, stamp)?;
        }
        self.finish().map(|()| (stamp, opened))
    }
}
