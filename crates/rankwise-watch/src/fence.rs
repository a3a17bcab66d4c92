//! Waiting for calls that have returned but are not complete: on the device, and in the comparison.

use std::time::{Duration, Instant};

use rankwise_core::{Error, Result};

use crate::job::Job;
use crate::log::Channel;
use crate::node::GRACE;

/// How long a wait for the device polls without sleeping.
const SPIN: Duration = Duration::from_millis(2);

impl Job {
    /// Waits until the calls up to number `call` are known to agree with the other ranks'.
    pub(crate) fn await_agreement(&self, channel: &Channel, call: u64) -> Result<()> {
        if self.log.lock().reached.agreed < call {
            self.tell(|node| node.ship_stamps());
            self.wait(None, |_| {
                (channel.failed.get().is_some() || self.log.lock().reached.agreed >= call).then_some(())
            });
        }
        channel.failed.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits until the device has finished `ticket`. The watch thread ends the wait for calls that it knows
    /// of; the checks here are for those that it cannot see, in a graph that the program replays.
    pub(crate) fn await_device(
        &self,
        id: u64,
        channel: &Channel,
        ticket: u64,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            channel.failed.get().cloned().map_or(Ok(()), Err)?;
            // The watch thread explains a fault.
            if let Some(finished) = channel.monitor.finished().ok().filter(|&finished| finished >= ticket) {
                let mut log = self.log.lock();
                log.reached.ticket = log.reached.ticket.max(finished);
                return Ok(());
            }
            let waited = start.elapsed();
            if waited < SPIN {
                std::thread::yield_now();
                continue;
            }
            std::thread::sleep((waited / 64).min(Duration::from_millis(2)));
            if waited >= GRACE && self.log.lock().oldest_open().is_none() {
                let mut node = self.desk.node.lock();
                let loss = channel
                    .identity
                    .members()
                    .iter()
                    .find_map(|&member| node.loss(member).filter(|(_, since)| since.elapsed() >= GRACE));
                let late = |timeout| {
                    Error::Timeout(format!(
                        "rank {} has waited {timeout:.1?} for its stream: is a replayed graph stuck?",
                        self.rank
                    ))
                };
                let cause = loss
                    .map(|(cause, _)| cause.clone())
                    .or_else(|| timeout.filter(|&timeout| waited >= timeout).map(late));
                cause.into_iter().for_each(|cause| node.fail(id, &cause, Instant::now()));
            }
        }
    }
}
