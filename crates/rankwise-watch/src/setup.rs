//! Making a communicator: what its members exchange before they have one.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use rankwise_check::name_ranks;
use rankwise_core::{Error, Identity, Result};

use crate::job::Job;
use crate::message::{Departure, Message, News, Parts};
use crate::node::{GRACE, Node};

/// What a [`Connector`](crate::Connector) knows of the communicator that it is to make.
pub struct Setup<'a> {
    job: &'a Job,
    identity: &'a Identity,
    /// Tells this setup's failure from one of the communicator itself.
    key: Arc<str>,
    gathers: AtomicU32,
    deadline: Instant,
}

/// The error for needing `rank`, once it has been gone for a moment: what it sent last may be on its way.
fn absence(node: &Node, rank: usize) -> Option<Error> {
    match node.gone.get(&rank).filter(|(_, since)| since.elapsed() >= GRACE)? {
        (Departure::Lost(cause) | Departure::Left { cause: Some(cause), .. }, _) => Some(cause.clone()),
        (Departure::Left { cause: None, .. }, _) => Some(Error::failed(rank, "has left the job")),
    }
}

impl<'a> Setup<'a> {
    pub(crate) fn new(job: &'a Job, identity: &'a Identity) -> Setup<'a> {
        Setup {
            job,
            identity,
            key: format!("{}#", identity.name()).into(),
            gathers: 0.into(),
            deadline: Instant::now() + job.timeout,
        }
    }

    /// This rank's place in the new communicator.
    pub fn identity(&self) -> &Identity {
        self.identity
    }

    /// The number of the host of the member `rank`.
    pub fn host(&self, rank: usize) -> u32 {
        self.job.hosts[self.identity.members()[rank]]
    }

    /// This rank's address on the interface that reaches the first host, if the job spans hosts.
    pub fn ip(&self) -> Option<IpAddr> {
        self.job.ip
    }

    /// When to give up.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// The setup of a helper communicator of some of the members, which only they use.
    pub fn part<'b>(&'b self, identity: &'b Identity) -> Setup<'b> {
        Setup { key: self.key.clone(), deadline: self.deadline, ..Setup::new(self.job, identity) }
    }

    fn obstacle(&self, node: &Node, mut needed: impl Iterator<Item = usize>) -> Option<Error> {
        let failed = node
            .broken
            .get(&self.key)
            .map(|broken| &broken.cause)
            .or(node.loss(node.rank).map(|(cause, _)| cause));
        failed.cloned().or_else(|| needed.find_map(|rank| absence(node, rank)))
    }

    /// Fails if a member has failed, or the time is up. A connector that waits for the others by its own
    /// means asks this now and then.
    pub fn check(&self) -> Result<()> {
        let obstacle = self.obstacle(&self.job.desk.node.lock(), self.identity.members().iter().copied());
        let late = || {
            Error::Timeout(format!(
                "\"{}\" was not connected in {:.1?} (RANKWISE_TIMEOUT)",
                self.identity.name(),
                self.job.timeout
            ))
        };
        obstacle.or_else(|| (Instant::now() >= self.deadline).then(late)).map_or(Ok(()), Err)
    }

    /// Every member's `bytes`, in rank order. All members call this equally often.
    pub fn all_gather(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (key, members) = (
            format!("{}#{}", self.identity.name(), self.gathers.fetch_add(1, Relaxed)),
            self.identity.members(),
        );
        let parts = gather(self.job, &key, members, bytes, self.deadline, |node, missing| {
            self.obstacle(node, missing.iter().copied()).map(Err)
        })?;
        Ok(Arc::unwrap_or_clone(parts).into_iter().map(|(_, bytes)| bytes).collect())
    }

    /// Tells the other members that this one has failed, and gives the first cause.
    pub(crate) fn fail(&self, error: Error) -> Error {
        // A broken connection mostly follows a death or another rank's failure.
        let patience = if matches!(error, Error::Backend(_)) { 3 * GRACE } else { std::time::Duration::ZERO };
        let members = || self.identity.members().iter().copied();
        let error = self
            .job
            .wait(Some(Instant::now() + patience), |node| self.obstacle(node, members()))
            .filter(|_| !patience.is_zero())
            .unwrap_or(error);
        let cause = error.seen_from_afar(self.job.rank);
        self.job.note_cause(cause.clone());
        for comm in [self.key.clone(), self.identity.name().clone()] {
            self.job.tell(|node| {
                node.learn(News::Broken { comm, cause: cause.clone(), completed: 0 }, None, Instant::now())
            });
        }
        error
    }
}

/// Gathers `bytes` from `members` at the first of them, which sends all parts to all.
///
/// `stop` sees whom this rank still waits for. It may end the wait with an error, or let the leader go on
/// without them.
fn gather(
    job: &Job,
    key: &str,
    members: &[usize],
    bytes: Vec<u8>,
    deadline: Instant,
    stop: impl Fn(&Node, &[usize]) -> Option<Result<()>>,
) -> Result<Parts> {
    let late = |missing: &[usize]| {
        let (whom, comm) = (name_ranks(missing.iter().copied()), key.split('#').next().unwrap_or_default());
        Error::Timeout(format!(
            "{whom} did not come to set up a communicator from \"{comm}\" in {:.1?} (RANKWISE_TIMEOUT)",
            job.timeout
        ))
    };
    if members[0] != job.rank {
        job.tell(|node| node.outbox.push((members[0], Message::Part { key: key.into(), bytes })));
        let result = |node: &mut Node| {
            node.gathered.remove(key).map(Ok).or_else(|| stop(node, &members[..1])?.err().map(Err))
        };
        // The leader times out first, and knows who is missing.
        return job.wait(Some(deadline + 4 * GRACE), result).unwrap_or_else(|| Err(late(&members[..1])));
    }
    let mut missing = members[1..].to_vec();
    let outcome = job.wait(Some(deadline), |node| {
        missing.retain(|rank| !node.parts.get(key).is_some_and(|parts| parts.contains_key(rank)));
        if missing.is_empty() { Some(Ok(())) } else { stop(node, &missing) }
    });
    job.tell(|node| {
        let mut parts = node.parts.remove(key).unwrap_or_default();
        outcome.unwrap_or_else(|| Err(late(&missing)))?;
        parts.insert(job.rank, bytes);
        let parts: Parts = Arc::new(members.iter().filter_map(|rank| parts.remove_entry(rank)).collect());
        node.outbox.extend(
            parts[1..]
                .iter()
                .map(|(rank, _)| (*rank, Message::Parts { key: key.into(), parts: parts.clone() })),
        );
        Ok(parts)
    })
}

/// Agrees with the other survivors of `parent` on their next communicator.
///
/// `lineage` names the communicator that was first shrunk, and `generation` counts the attempts since. A
/// rank whose attempt failed half-way thus meets one whose attempt succeeded and that now shrinks again.
pub(crate) fn survivors(
    job: &Job,
    parent: &Identity,
    lineage: &str,
    generation: &mut u64,
) -> Result<Identity> {
    let (key, deadline) = (format!("{lineage}#shrink"), Instant::now() + job.timeout);
    let is_out = |node: &Node, rank: usize| {
        node.gone.contains_key(&rank) || node.withdrawn.contains(&(rank, parent.name().clone()))
    };
    loop {
        let mut members = parent.members().to_vec();
        let outcast = job.tell(|node| {
            members.retain(|&rank| !is_out(node, rank));
            node.loss(job.rank).map(|(cause, _)| cause.clone())
        });
        outcast.map_or(Ok(()), Err)?;
        let stop = |node: &Node, missing: &[usize]| match members[0] == job.rank {
            _ if node.loss(job.rank).is_some() => absence(node, job.rank).map(Err),
            true => missing.iter().all(|&rank| is_out(node, rank)).then_some(Ok(())),
            false if node.gone.contains_key(&members[0]) => absence(node, members[0]).map(Err),
            false => is_out(node, members[0]).then(|| Err(Error::failed(members[0], "has closed"))),
        };
        let parts = match gather(job, &key, &members, generation.to_le_bytes().into(), deadline, stop) {
            Err(error @ Error::Timeout(_)) if Instant::now() >= deadline => return Err(error),
            // The leader has gone, and the next takes over.
            Err(_) => continue,
            Ok(parts) => parts,
        };
        *generation = 1 + parts
            .iter()
            .filter_map(|(_, bytes)| Some(u64::from_le_bytes(*bytes.first_chunk()?)))
            .max()
            .unwrap_or(0)
            .min(u64::MAX - 1);
        let name = if *generation == 1 {
            format!("{lineage}/shrunk")
        } else {
            format!("{lineage}/shrunk.{generation}")
        };
        let members: Arc<[usize]> = parts.iter().map(|(rank, _)| *rank).collect();
        let rank = members
            .iter()
            .position(|&member| member == job.rank)
            .ok_or_else(|| Error::failed(job.rank, "was given up by the others"))?;
        return Ok(Identity::new(name.into(), rank, members));
    }
}
