//! Collectives on shared memory inside each host, and on Gloo between the hosts' first ranks, their *leaders*.
//!
//! Each runs in three parts: in, across and out. All carry the stamp of the whole call, so ranks that
//! disagree meet a mismatch in the first or the second. Calls that gain nothing by this go over Gloo alone.
#![allow(unsafe_code)]

use std::sync::Arc;

use rankwise_core::{Call, Identity, Op, ReduceOp, Result, Signature, Span};
use rankwise_shm::Shm;
use rankwise_watch::{Connector, Flight, Monitor, Setup, Transport};

use crate::Gloo;
use crate::mesh::Flat;

/// A collective's operation, count and root.
type Shape = (Op, usize, usize);
/// A part of a call: its shape, and its input and output on this rank.
type Part = (Shape, (Span, Span));

const BARRIER: Part = ((Op::Barrier, 0, 0), (Span::EMPTY, Span::EMPTY));

pub(crate) struct Layered {
    all: Flat,
    identity: Identity,
    host: (Identity, Box<dyn Transport>),
    /// On a leader.
    leaders: Option<(Identity, Flat)>,
    /// The ranks of each host.
    hosts: Vec<Vec<usize>>,
    /// A leader's partial result of a reduce-scatter.
    scratch: Vec<u64>,
}

struct Monitors(Vec<Arc<dyn Monitor>>);

impl Monitor for Monitors {
    fn errors_are_losses(&self) -> bool {
        true
    }

    fn interrupt(&self) {
        self.0.iter().for_each(|monitor| monitor.interrupt());
    }
}

impl Layered {
    pub(crate) fn connect(gloo: &Gloo, shm: &Shm, setup: &Setup<'_>) -> Result<Box<dyn Transport>> {
        let identity = setup.identity();
        let mut ranks: Vec<_> = (0..identity.size()).collect();
        ranks.sort_by_key(|&rank| setup.host(rank));
        let mut hosts: Vec<_> =
            ranks.chunk_by(|&a, &b| setup.host(a) == setup.host(b)).map(<[usize]>::to_vec).collect();
        hosts.sort();
        let part =
            |name: &str, ranks: &[usize]| identity.child(format!("{}/{name}", identity.name()).into(), ranks);
        let host = hosts
            .iter()
            .find_map(|ranks| part(&format!("host{}", ranks[0]), ranks))
            .expect("a rank is on a host");
        if hosts.len() == 1 {
            return shm.connect(&setup.part(&host));
        }
        let local = shm.connect_patient(&setup.part(&host))?;
        let all = gloo.flat(setup)?;
        if hosts.len() == identity.size() {
            return Ok(Box::new(all));
        }
        let leaders = part("leaders", &hosts.iter().map(|ranks| ranks[0]).collect::<Vec<_>>());
        let leaders = leaders
            .map(|leaders| gloo.flat(&setup.part(&leaders)).map(|flat| (leaders, flat)))
            .transpose()?;
        Ok(Box::new(Layered {
            all,
            identity: identity.clone(),
            host: (host, local),
            leaders,
            hosts,
            scratch: Vec::new(),
        }))
    }

    /// The three parts of `call` on this rank, if it is worth running in layers.
    fn parts(&mut self, call: &Call<'_>) -> Option<[Part; 3]> {
        let (Signature { op, count, root, reduce, dtype, .. }, (input, output)) =
            (call.signature().clone(), call.spans());
        let (is_leader, local) = (self.leaders.is_some(), self.host.0.size());
        let on_leader = |span: Span| if is_leader { span } else { Span::EMPTY };
        let are_even = self.hosts.iter().all(|ranks| ranks.len() == local);
        let are_in_order = are_even && self.hosts.iter().flatten().is_sorted();
        // In a buffer with a block for each rank, the blocks of this host.
        let first = self.identity.rank() - self.host.0.rank().min(self.identity.rank());
        let of_host =
            |span: Span| span.slice(first * count * dtype.size()..(first + local) * count * dtype.size());
        let spread = |count| ((Op::Broadcast, count, 0), (on_leader(output), output));
        Some(match op {
            Op::Barrier => [BARRIER; 3],
            // A mean of the hosts' means is the mean only if they are equally large.
            Op::AllReduce if are_even || reduce != ReduceOp::Avg => [
                ((Op::Reduce, count, 0), (input, on_leader(output))),
                ((Op::AllReduce, count, 0), (output, output)),
                spread(count),
            ],
            Op::Broadcast => {
                let (home, at) = self
                    .hosts
                    .iter()
                    .enumerate()
                    .find_map(|(host, ranks)| Some((host, ranks.binary_search(&root).ok()?)))?;
                match self.hosts[home].contains(&self.identity.rank()) {
                    true => [
                        ((Op::Broadcast, count, at), (input, output)),
                        ((Op::Broadcast, count, home), (output, output)),
                        BARRIER,
                    ],
                    false => [BARRIER, ((Op::Broadcast, count, home), (Span::EMPTY, output)), spread(count)],
                }
            }
            Op::AllGather if are_in_order => [
                ((Op::Gather, count, 0), (input, on_leader(of_host(output)))),
                ((Op::AllGather, count * local, 0), (of_host(output), output)),
                spread(count * self.identity.size()),
            ],
            Op::ReduceScatter if are_in_order => {
                self.scratch.resize(self.scratch.len().max(on_leader(input).len.div_ceil(8)), 0);
                let sums = Span::of_mut(&mut self.scratch).slice(0..on_leader(input).len);
                let share = if is_leader { of_host(sums) } else { Span::EMPTY };
                [
                    ((Op::Reduce, count * self.identity.size(), 0), (input, sums)),
                    ((Op::ReduceScatter, count * local, 0), (sums, share)),
                    ((Op::Scatter, count, 0), (share, output)),
                ]
            }
            _ => return None,
        })
    }
}

impl Transport for Layered {
    fn collective(&mut self, call: &mut Call<'_>) -> Result<Flight> {
        call.require_collective_of(&self.identity).and_then(|()| call.require_host())?;
        let Some([inward, across, outward]) = self.parts(call) else { return self.all.collective(call) };
        let run = |transport: &mut dyn Transport, identity: &Identity, (shape, spans): Part, stamp| {
            // SAFETY: the spans are the borrowed call's or the scratch, cut as `shape` needs.
            let mut part = unsafe { call.part(identity, shape, spans, stamp) };
            transport.collective(&mut part).map(|_| part.stamp())
        };
        let of_host = run(&mut *self.host.1, &self.host.0, inward, call.stamp())?;
        if let Some((identity, leaders)) = &mut self.leaders {
            run(leaders, identity, across, of_host)?;
        }
        run(&mut *self.host.1, &self.host.0, outward, of_host).map(|_| Flight::Done)
    }

    fn transfer(&mut self, calls: &mut [Call<'_>]) -> Result<Flight> {
        self.all.transfer(calls)
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        let leaders = self.leaders.as_ref().map(|(_, leaders)| leaders.monitor());
        Arc::new(Monitors([self.all.monitor(), self.host.1.monitor()].into_iter().chain(leaders).collect()))
    }
}
