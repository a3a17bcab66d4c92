//! The thread that carries a node's messages.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rankwise_rendezvous::wire::{decode, encode};
use rankwise_rendezvous::{Address, HubEvent, HubWaker, LinkId, Roster};

use crate::message::{Introduction, Message};
use crate::node::{Node, TICK};

/// How long a goodbye may take to leave.
const LINGER: Duration = Duration::from_secs(1);

/// What the calling threads share with the watch thread.
pub(crate) struct Desk {
    pub(crate) node: Mutex<Node>,
    /// Notified whenever the node may have changed.
    pub(crate) changed: Condvar,
    pub(crate) waker: HubWaker,
    /// Ends the thread, after it has gone to all links.
    pub(crate) goodbye: Mutex<Option<Message>>,
}

struct Links {
    roster: Roster,
    ranks: HashMap<LinkId, usize>,
    /// The link that carries all messages to a rank, so that they keep their order.
    to: HashMap<usize, LinkId>,
}

impl Links {
    fn send(&mut self, node: &mut Node, rank: usize, message: &Message) {
        if !self.to.contains_key(&rank) && node.is_reachable(rank) {
            let Roster { hosts, contacts, hub, secret, rank: me } = &mut self.roster;
            let tcp = contacts[rank].tcp.filter(|_| hosts[rank] != hosts[*me]);
            match hub.dial(&tcp.map_or_else(|| Address::Local(contacts[rank].local.clone()), Address::Tcp)) {
                Ok(link) => {
                    hub.send(link, &encode(&Introduction { secret: *secret, rank: *me }));
                    self.ranks.insert(link, rank);
                    self.to.insert(rank, link);
                }
                Err(_) => node.unlink(rank, Instant::now()),
            }
        }
        self.to.get(&rank).into_iter().for_each(|&link| self.roster.hub.send(link, &encode(message)));
    }

    fn handle(&mut self, node: &mut Node, event: HubEvent, now: Instant) {
        match event {
            HubEvent::Frame(link, frame) => match self.ranks.get(&link) {
                Some(&rank) => {
                    decode(&frame).into_iter().for_each(|message| node.receive(rank, message, now))
                }
                None => match decode::<Introduction>(&frame) {
                    Some(Introduction { secret, rank })
                        if secret == self.roster.secret && rank < self.roster.hosts.len() =>
                    {
                        self.roster.hub.trust(link);
                        self.ranks.insert(link, rank);
                        self.to.entry(rank).or_insert(link);
                    }
                    _ => self.roster.hub.close(link),
                },
            },
            HubEvent::Closed(link) => {
                self.ranks.remove(&link).into_iter().for_each(|rank| node.unlink(rank, now))
            }
        }
    }
}

pub(crate) fn run(desk: &Arc<Desk>, roster: Roster) {
    let (mut links, mut events) = (Links { roster, ranks: HashMap::new(), to: HashMap::new() }, Vec::new());
    loop {
        let goodbye = desk.goodbye.lock().take();
        let (mut node, now) = (desk.node.lock(), Instant::now());
        events.into_iter().for_each(|event| links.handle(&mut node, event, now));
        node.step(now);
        for (rank, message) in std::mem::take(&mut node.outbox) {
            links.send(&mut node, rank, &message);
        }
        drop(node);
        desk.changed.notify_all();
        if let Some(goodbye) = goodbye {
            let frame = encode(&goodbye);
            links.ranks.keys().for_each(|&link| links.roster.hub.send(link, &frame));
            return links.roster.hub.flush(LINGER);
        }
        events = links.roster.hub.poll(TICK);
    }
}
