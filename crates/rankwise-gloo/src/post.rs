//! Short messages over TCP connections of our own, which all of a rank's communicators share.
//!
//! A Gloo message is three TCP messages and two switches of thread. A *letter* is one, which its receiver reads
//! itself. A rank sends on links that it has dialled, when it first needs them, and receives on those that it
//! has accepted. So no link is reset with a letter in it when its rank exits.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_core::{Error, Result};
use rankwise_rendezvous::wire::{decode, encode};
use rankwise_rendezvous::{Address, Hub, HubEvent, HubWaker, LinkId, random};
use serde::{Deserialize, Serialize};

/// How long a rank yields before it sleeps, since waking takes longer than a letter.
const YIELD_TIME: Duration = Duration::from_micros(100);
/// A yield that takes this long has given the core to another program. The next waits then sleep at once.
const SLOW_YIELD: Duration = Duration::from_micros(500);
const SLEEPS_AFTER_THAT: u32 = 200;
/// How long a letter may be behind the end of the link that goes the other way.
const STRAGGLE: Duration = Duration::from_secs(2);
/// A letter starts with the number of its mailbox, and its topic.
const ENVELOPE: usize = 9;

/// The letters that have come for one communicator, by their sender's world rank and their topic.
pub(crate) type Mailbox = Mutex<HashMap<(usize, u8), VecDeque<Letter>>>;

pub(crate) struct Letter(Vec<u8>);

impl Letter {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0[ENVELOPE..]
    }
}

/// How to reach one mailbox of one rank.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) world_rank: usize,
    address: SocketAddr,
    /// What a link must start with. Only members are told.
    secret: u128,
    mailbox: u64,
}

pub(crate) struct Post {
    hub: Hub,
    /// With the number of the last mailbox.
    own: Card,
    mailboxes: HashMap<u64, Weak<Mailbox>>,
    /// Each world rank's link, with when it ended, if it has.
    dialled: HashMap<usize, (LinkId, Option<Instant>)>,
    accepted: HashMap<LinkId, usize>,
    sleeps_left: u32,
}

impl Post {
    pub(crate) fn new(ip: IpAddr, world_rank: usize) -> Result<Post> {
        let failed = |error| Error::Setup(format!("cannot listen on {ip} for the other ranks: {error}"));
        let mut hub = Hub::new().map_err(failed)?;
        let address = hub.listen_on_tcp(SocketAddr::new(ip, 0)).map_err(failed)?;
        let own = Card { world_rank, address, secret: random()?, mailbox: 0 };
        Ok(Post {
            hub,
            own,
            mailboxes: HashMap::new(),
            dialled: HashMap::new(),
            accepted: HashMap::new(),
            sleeps_left: 0,
        })
    }

    pub(crate) fn waker(&self) -> HubWaker {
        self.hub.waker()
    }

    /// A new mailbox. Once it is dropped, so are the letters to it.
    pub(crate) fn open(&mut self) -> (Arc<Mailbox>, Card) {
        let mailbox = Arc::default();
        self.own.mailbox += 1;
        self.mailboxes.retain(|_, mailbox| mailbox.strong_count() > 0);
        self.mailboxes.insert(self.own.mailbox, Arc::downgrade(&mailbox));
        (mailbox, self.own)
    }

    /// Starts to send a letter of two parts. The rest leaves while this rank [waits](Self::wait).
    pub(crate) fn send(&mut self, to: &Card, topic: u8, [head, body]: [&[u8]; 2]) -> Result<()> {
        if !self.dialled.contains_key(&to.world_rank) {
            let link = self.hub.dial(&Address::Tcp(to.address)).map_err(|error| unreachable(to, error))?;
            self.hub.send(link, &encode(&(to.secret, self.own.world_rank)));
            self.dialled.insert(to.world_rank, (link, None));
        }
        self.hub
            .send_parts(self.dialled[&to.world_rank].0, &[&to.mailbox.to_le_bytes(), &[topic], head, body]);
        Ok(())
    }

    /// Whether all letters to `rank` have left, or never will.
    pub(crate) fn has_sent(&self, to: &Card) -> bool {
        self.dialled.get(&to.world_rank).is_none_or(|&(link, _)| !self.hub.is_sending(link))
    }

    /// Fails if `peer` has been out of reach for a while. The watch mostly knows why before then.
    pub(crate) fn check(&self, peer: &Card) -> Result<()> {
        match self.dialled.get(&peer.world_rank) {
            Some((_, Some(ended))) if ended.elapsed() > STRAGGLE => {
                Err(unreachable(peer, "the connection was refused or has ended"))
            }
            _ => Ok(()),
        }
    }

    /// Moves letters until `ready` gives a result.
    pub(crate) fn wait<T>(&mut self, mut ready: impl FnMut(&Post) -> Result<Option<T>>) -> Result<T> {
        let mut start = None;
        loop {
            if let Some(result) = ready(self)? {
                return Ok(result);
            }
            let now = Instant::now();
            let yields = now - *start.get_or_insert(now) < YIELD_TIME && self.sleeps_left == 0;
            self.sleeps_left = self.sleeps_left.saturating_sub(1);
            let events = self.hub.poll(if yields { Duration::ZERO } else { STRAGGLE });
            if yields && events.is_empty() {
                std::thread::yield_now();
                self.sleeps_left = if now.elapsed() > SLOW_YIELD { SLEEPS_AFTER_THAT } else { 0 };
            }
            events.into_iter().for_each(|event| self.take(event));
        }
    }

    fn take(&mut self, event: HubEvent) {
        match event {
            HubEvent::Frame(link, frame) => match self.accepted.get(&link) {
                Some(&sender) => self.deliver(sender, frame),
                None => match decode::<(u128, usize)>(&frame) {
                    Some((secret, sender)) if secret == self.own.secret => {
                        self.hub.trust(link);
                        self.accepted.insert(link, sender);
                    }
                    _ => self.hub.close(link),
                },
            },
            HubEvent::Closed(link) => {
                self.accepted.remove(&link);
                let dialled = self.dialled.values_mut().filter(|(own, _)| *own == link);
                dialled.for_each(|(_, ended)| *ended = Some(Instant::now()));
            }
        }
    }

    fn deliver(&self, sender: usize, frame: Vec<u8>) {
        if let Some(&[number @ .., topic]) = frame.first_chunk::<ENVELOPE>()
            && let Some(mailbox) = self.mailboxes.get(&u64::from_le_bytes(number)).and_then(Weak::upgrade)
        {
            mailbox.lock().entry((sender, topic)).or_default().push_back(Letter(frame));
        }
    }
}

fn unreachable(peer: &Card, why: impl std::fmt::Display) -> Error {
    Error::Backend(format!("rank {} cannot be reached at {}: {why}", peer.world_rank, peer.address))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn only_a_link_with_the_secret_delivers_letters() {
        let [mut sender, mut stranger, mut receiver] =
            [0, 1, 2].map(|rank| Post::new([127, 0, 0, 1].into(), rank).unwrap());
        let (mailbox, card) = receiver.open();
        std::net::TcpStream::connect(card.address).unwrap().write_all(&[0xff; 9000]).unwrap();
        for (post, card) in [(&mut stranger, Card { secret: !card.secret, ..card }), (&mut sender, card)] {
            post.send(&card, 7, [b"ab", b"c"]).unwrap();
            post.wait(|post| Ok(post.has_sent(&card).then_some(()))).unwrap();
        }
        let start = Instant::now();
        let has_come = |_: &Post| {
            assert!(start.elapsed().as_secs() < 30);
            Ok(mailbox.lock().contains_key(&(0, 7)).then_some(()))
        };
        receiver.wait(has_come).unwrap();
        assert_eq!((mailbox.lock().len(), receiver.accepted.len()), (1, 1));
        assert_eq!(mailbox.lock()[&(0, 7)][0].bytes(), b"abc");
    }
}
