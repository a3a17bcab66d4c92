//! Rank 0's rules for who may join, apart from all sockets.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_core::printable;

use super::{Hello, MAGIC, PROTOCOL};
use crate::wire::{decode, encode};

pub(super) enum Admission {
    /// It is no hello, or one for another job.
    Stranger,
    /// The rank has joined, and will wait for so long.
    Joined(usize, Duration),
    /// It is from this job, which cannot start.
    Fatal(String),
}

/// The ranks that have come. Public only so that it can be fuzzed.
#[doc(hidden)]
pub struct Lobby {
    pub(super) guests: BTreeMap<usize, Hello>,
}

pub(super) fn greeting(hello: &Hello) -> Vec<u8> {
    encode(&(MAGIC, PROTOCOL, hello))
}

impl Lobby {
    pub(super) fn new(first: Hello) -> Lobby {
        Lobby { guests: [(0, first)].into() }
    }

    pub(super) fn admit(&mut self, frame: &[u8]) -> Admission {
        let first = &self.guests[&0];
        // The job comes right after the version in all versions, so that only a member can be fatal.
        let Some((MAGIC, version, job)) = decode::<([u8; 8], u8, String)>(frame) else {
            return Admission::Stranger;
        };
        if job != first.job {
            return Admission::Stranger;
        }
        if version != PROTOCOL {
            return Admission::Fatal(format!(
                "ranks disagree on the protocol version: rank 0 has {PROTOCOL}, and another has {version}; build all with one release of rankwise"
            ));
        }
        let Some((_, _, hello)) =
            decode::<([u8; 8], u8, Hello)>(frame).filter(|(.., hello)| hello.rank < hello.size)
        else {
            return Admission::Stranger;
        };
        let (rank, patience) = (hello.rank, hello.patience);
        let disagree = |what, ours: &str, theirs: &str| {
            Admission::Fatal(format!(
                "ranks disagree on the {what}: rank 0 has {ours}, and rank {rank} has {}",
                printable(theirs)
            ))
        };
        match () {
            () if hello.size != first.size => {
                disagree("size (WORLD_SIZE)", &first.size.to_string(), &hello.size.to_string())
            }
            () if hello.backend != first.backend => {
                disagree("backend (RANKWISE_BACKEND)", &first.backend, &hello.backend)
            }
            () if self.guests.contains_key(&rank) => Admission::Fatal(format!(
                "rank {rank} is repeated: two processes claim it; give each its own RANK, and each job its own MASTER_PORT"
            )),
            () => {
                self.guests.insert(rank, hello);
                Admission::Joined(rank, patience)
            }
        }
    }

    pub(super) fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.guests[&0].size).filter(|rank| !self.guests.contains_key(rank))
    }

    /// Each rank's host, numbered in the order of their first ranks.
    pub(super) fn hosts(&self) -> Vec<u32> {
        let mut numbers = BTreeMap::new();
        let mut number = |host| {
            let next = numbers.len() as u32;
            *numbers.entry(host).or_insert(next)
        };
        self.guests.values().map(|guest| number(&guest.host)).collect()
    }

    /// Feeds a stream of bytes to the lobby of a job of four, in pieces, and to every decoder of replies.
    /// Returns how many ranks are then in it. The job's name is empty, so that mutations find it.
    pub fn fuzz(bytes: &[u8]) -> usize {
        let (job, backend, host) = (String::new(), String::new(), String::new());
        let mut lobby = Lobby::new(Hello { job, rank: 0, size: 4, backend, host, patience: Duration::ZERO });
        let mut frames = crate::wire::Frames::default();
        for piece in bytes.chunks(7) {
            frames.push(piece);
            while let Ok(Some(frame)) = frames.pop(crate::wire::STRANGER_LIMIT) {
                lobby.admit(frame);
                drop((
                    decode::<super::Reply>(frame),
                    decode::<super::Invitation>(frame),
                    decode::<super::Contact>(frame),
                ));
            }
        }
        assert!(lobby.hosts().len() + lobby.missing().count() == 4, "a rank outside the job was let in");
        lobby.guests.len()
    }
}
