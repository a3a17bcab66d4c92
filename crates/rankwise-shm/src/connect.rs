//! Making communicators.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rankwise_core::reduce::Threads;
use rankwise_core::{Error, HostMemory, Imported, Memory, Result, Span};
use rankwise_rendezvous::random;
use rankwise_rendezvous::wire::{decode, encode};
use rankwise_watch::{Connector, Setup, Transport};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::arena::{Arena, Pages};
use crate::board::{Board, Layout};
use crate::doorbell::Doorbell;
use crate::group::{Group, Member};
use crate::handover::{failed, share_file};
use crate::signal::Word;

/// What a rank has once, for all its communicators.
pub(crate) struct Host {
    pub(crate) arena: Arc<Arena>,
    pub(crate) doorbell: Doorbell,
    /// Whether the host's ranks have a core each, so that waiting may spin.
    pub(crate) spins: bool,
    pub(crate) threads: Threads,
    /// The memory of closed communicators, with their members. A slower one may still read it.
    closed: Mutex<Vec<(Vec<Pages>, Vec<Member>)>>,
}

impl Host {
    fn new(setup: &Setup<'_>) -> Result<Host> {
        let (rank, size) = (setup.identity().rank(), setup.identity().size());
        let arena = Arena::map(share_file(setup)?, rank, size).map_err(failed)?;
        let doorbell = Doorbell::new(format!("rankwise-{:x}", random()?)).map_err(failed)?;
        let allowed = sched_getaffinity(None).map_err(|error| failed(error.into()))?;
        let own: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        let all: Vec<Vec<usize>> =
            setup.all_gather(encode(&own))?.iter().filter_map(|cores| decode(cores)).collect();
        let cores = all.iter().flatten().collect::<BTreeSet<_>>().len();
        let are_apart = all.iter().map(Vec::len).sum::<usize>() == cores;
        let threads = if are_apart && own.len() > 1 { Threads::All } else { Threads::One };
        Ok(Host { arena, doorbell, spins: size <= cores, threads, closed: Mutex::default() })
    }

    /// Keeps `memory` until all `members` have closed too, and frees what they have of earlier ones.
    pub(crate) fn retire(&self, memory: Vec<Pages>, members: Vec<Member>) {
        let mut closed = self.closed.lock();
        closed.push((memory, members));
        closed.retain(|(_, members)| {
            members.iter().any(|member| member.board.control().token.posted() == member.token)
        });
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.closed.get_mut().drain(..).flat_map(|(memory, _)| memory).for_each(Pages::abandon);
    }
}

#[derive(Serialize, Deserialize)]
struct Card {
    board: u64,
    token: u64,
    doorbell: String,
}

/// The shared-memory backend.
#[derive(Default)]
pub struct Shm(OnceLock<Arc<Host>>);

impl Shm {
    /// Makes a communicator whose members mostly wait for a network. They leave their cores to its threads.
    pub fn connect_patient(&self, setup: &Setup<'_>) -> Result<Box<dyn Transport>> {
        self.group(setup, false)
    }

    /// Makes memory from `alloc` shareable, for a job on one host that makes no communicator here.
    pub fn open(&self, setup: &Setup<'_>) -> Result<()> {
        self.host(setup).map(drop)
    }

    /// The first communicator has all ranks of the host.
    fn host(&self, setup: &Setup<'_>) -> Result<Arc<Host>> {
        match self.0.get() {
            Some(host) => Ok(host.clone()),
            None => Host::new(setup).map(|host| self.0.get_or_init(|| Arc::new(host)).clone()),
        }
    }

    fn group(&self, setup: &Setup<'_>, spins: bool) -> Result<Box<dyn Transport>> {
        let identity = setup.identity().clone();
        if let Some(far) = (0..identity.size()).find(|&rank| setup.host(rank) != setup.host(0)) {
            return Err(Error::Setup(format!(
                "shm works on one host, but ranks {} and {} are on different ones: build with feature \"gloo\", and set RANKWISE_BACKEND=gloo or leave it unset",
                identity.members()[0],
                identity.members()[far]
            )));
        }
        let host = self.host(setup)?;
        let (layout, token) = (Layout::new(identity.size()), random()? as u64 | 1);
        let pages = host.arena.reserve(layout.len())?;
        layout.first_parts().into_iter().try_for_each(|part| pages.commit(part))?;
        // SAFETY: a group and the list of closed ones hold the arena as long as their boards.
        let board = |offset| unsafe { Board::at(&host.arena, offset, layout) };
        let own = board(pages.offset as u64)?;
        own.control().token.store(token, Relaxed);
        let cards = setup.all_gather(encode(&Card {
            board: pages.offset as u64,
            token,
            doorbell: host.doorbell.name.clone(),
        }))?;
        let member = |card: &Vec<u8>| {
            let card: Card =
                decode(card).ok_or_else(|| Error::Backend("a peer has sent no address".into()))?;
            Ok(Member { board: board(card.board)?, token: card.token, doorbell: card.doorbell, rung: 0 })
        };
        let mut members = cards.iter().map(member).collect::<Result<Vec<_>>>()?;
        members
            .get_mut(identity.rank())
            .ok_or_else(|| Error::Backend("a peer has sent too few addresses".into()))?
            .board = own;
        Ok(Box::new(Group::new(host.clone(), identity, members, pages, layout, spins)))
    }
}

impl Connector for Shm {
    fn connect(&self, setup: &Setup<'_>) -> Result<Box<dyn Transport>> {
        self.group(setup, true)
    }

    fn export(&self, span: Span) -> Option<Vec<u8>> {
        Some(encode(&self.0.get()?.arena.offset_of(span)?))
    }

    fn import(&self, ticket: &[u8], len: usize, _: bool) -> Result<Imported> {
        let (host, offset) = self
            .0
            .get()
            .zip(decode(ticket))
            .ok_or_else(|| Error::Backend("a peer has sent no address".into()))?;
        let span = Span { ptr: host.arena.at(offset, len)?.cast_mut(), len, memory: Memory::Host };
        // SAFETY: `at` has checked that the bytes are in the arena.
        Ok(unsafe { Imported::new(span, host.arena.clone()) })
    }

    fn alloc(&self, bytes: usize) -> Result<HostMemory> {
        let Some(host) = self.0.get() else { return HostMemory::zeroed(bytes) };
        let pages = host.arena.alloc(bytes)?;
        // SAFETY: new pages are zeroed and in this rank's region, which no peer can write.
        Ok(unsafe { HostMemory::from_raw(pages.span().slice(0..bytes), pages) })
    }
}
