//! One rank's end of a communicator, and how it waits.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rankwise_core::{Call, Error, Identity, Result};
use rankwise_watch::{Flight, Monitor, Transport};

use crate::arena::Pages;
use crate::board::{Board, FIRST_ROOM, Layout};
use crate::connect::Host;
use crate::signal::{self, Word};
use crate::transfers::Channel;

/// Looks at a flag without a pause, which would add more latency than a small call has.
const TIGHT_SPINS: u32 = 400;
const SPINS: u32 = 2000;
/// How long a rank yields before it sleeps.
const YIELD_TIME: Duration = Duration::from_millis(1);
/// In a sleeper's note: any peer may have what it waits for.
const ANYBODY: u64 = 0xffff_ffff;

pub(crate) struct Member {
    pub(crate) board: Board,
    pub(crate) token: u64,
    pub(crate) doorbell: String,
    /// The note of the last sleep that this rank has woken it from.
    pub(crate) rung: u64,
}

struct Interrupter {
    interrupted: AtomicBool,
    host: Arc<Host>,
}

impl Monitor for Interrupter {
    fn interrupt(&self) {
        self.interrupted.store(true, SeqCst);
        self.host.doorbell.ring(&self.host.doorbell.name);
    }
}

pub(crate) struct Group {
    pub(crate) host: Arc<Host>,
    pub(crate) identity: Identity,
    pub(crate) members: Vec<Member>,
    pub(crate) own: Board,
    pub(crate) layout: Layout,
    /// The last step that this rank has posted.
    pub(crate) step: u64,
    pub(crate) channels: Vec<Channel>,
    /// Each member's data in the current step.
    pub(crate) sources: Sources,
    /// The board and the rings of the channels.
    pub(crate) memory: Vec<Pages>,
    /// The bytes that a step can stage without more memory.
    committed: usize,
    spins: bool,
    sleeps: u64,
    interrupter: Arc<Interrupter>,
}

/// Addresses that count only during a call.
#[derive(Default)]
pub(crate) struct Sources(pub(crate) Vec<*const u8>);

#[allow(unsafe_code)]
// SAFETY: the addresses are written anew by each call, before it reads them.
unsafe impl Send for Sources {}

impl Group {
    pub(crate) fn new(
        host: Arc<Host>,
        identity: Identity,
        members: Vec<Member>,
        board: Pages,
        layout: Layout,
        spins: bool,
    ) -> Group {
        let (own, size) = (members[identity.rank()].board, identity.size());
        let interrupter = Arc::new(Interrupter { interrupted: false.into(), host: host.clone() });
        let (channels, sources) =
            ((0..size).map(|_| Channel::default()).collect(), Sources(vec![std::ptr::null(); size]));
        Group {
            spins: spins && host.spins,
            committed: FIRST_ROOM,
            host,
            identity,
            members,
            own,
            layout,
            step: 0,
            channels,
            sources,
            memory: vec![board],
            sleeps: 0,
            interrupter,
        }
    }

    /// Makes sure of the memory for a step that stages `bytes`.
    #[inline]
    pub(crate) fn make_room(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.committed {
            self.memory[0].commit(0..self.layout.len())?;
            self.committed = self.layout.room;
        }
        Ok(())
    }

    /// Wakes those of `peers` that sleep for what this rank has just posted.
    #[inline]
    pub(crate) fn wake(&mut self, peers: impl Iterator<Item = usize> + Clone) {
        let asleep = |peer: usize| (peer, &self.members[peer].board.control().asleep);
        if signal::sleepers(peers.clone().map(asleep)).next().is_some() {
            self.wake_sleepers(peers);
        }
    }

    #[cold]
    fn wake_sleepers(&mut self, peers: impl Iterator<Item = usize>) {
        for peer in peers {
            let member = &mut self.members[peer];
            let note = member.board.control().asleep.posted();
            if note != 0
                && [ANYBODY, self.identity.rank() as u64].contains(&(note & ANYBODY))
                && std::mem::replace(&mut member.rung, note) != note
            {
                self.host.doorbell.ring(&member.doorbell);
            }
        }
    }

    /// Waits until `ready`, which `peer` will bring about, or any peer if there is none.
    #[inline]
    pub(crate) fn wait(&mut self, peer: Option<usize>, ready: impl Fn(&Group) -> bool) -> Result<()> {
        for spin in 0..if self.spins { SPINS } else { 1 } {
            if ready(self) {
                return Ok(());
            }
            if spin >= TIGHT_SPINS {
                std::hint::spin_loop();
            }
        }
        self.wait_long(peer, &ready)
    }

    fn wait_long(&mut self, peer: Option<usize>, ready: &dyn Fn(&Group) -> bool) -> Result<()> {
        let (mut yields, mut since) = (0u32, None);
        while !ready(self) {
            if self.interrupter.interrupted.load(SeqCst) {
                return Err(Error::Backend("the call was interrupted".into()));
            }
            yields = yields.saturating_add(1);
            if yields < 8 || since.get_or_insert_with(Instant::now).elapsed() < YIELD_TIME {
                std::thread::yield_now();
                continue;
            }
            self.sleeps += 1;
            let note = self.sleeps << 32 | peer.map_or(ANYBODY, |peer| peer as u64);
            signal::doze(&self.own.control().asleep, note, || ready(self), || self.host.doorbell.sleep());
        }
        Ok(())
    }

    /// Fails unless `peer` was still in the call while this rank read its buffer, up to `step`.
    #[inline]
    pub(crate) fn check_stayed(&self, peer: usize, step: u64) -> Result<()> {
        match signal::stayed(&self.members[peer].board.control().gave_up, step) {
            true => Ok(()),
            false => Err(Error::Backend(format!(
                "rank {} gave up while its buffer was being read",
                self.identity.members()[peer]
            ))),
        }
    }

    #[inline]
    fn attempt(&mut self, call: impl FnOnce(&mut Group) -> Result<()>) -> Result<Flight> {
        let first_step = self.step + 1;
        if self.own.control().gave_up.posted() != 0 {
            return Err(Error::Backend("the communicator has failed".into()));
        }
        call(self)
            .inspect_err(|_| signal::give_up(&self.own.control().gave_up, first_step))
            .map(|()| Flight::Done)
    }
}

impl Transport for Group {
    fn collective(&mut self, call: &mut Call<'_>) -> Result<Flight> {
        self.collective_noted(call, &mut |_| {})
    }

    fn collective_noted(&mut self, call: &mut Call<'_>, note: &mut dyn FnMut(&Call<'_>)) -> Result<Flight> {
        call.require_collective_of(&self.identity)?;
        self.attempt(|group| group.run_collective(call, note))
    }

    fn transfer(&mut self, calls: &mut [Call<'_>]) -> Result<Flight> {
        self.attempt(|group| group.run_transfers(calls))
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        self.interrupter.clone()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.own.control().token.post(0);
        self.host.retire(std::mem::take(&mut self.memory), std::mem::take(&mut self.members));
    }
}
