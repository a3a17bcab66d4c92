//! The reference model: the rules in the plainest form, with no regard for speed.
//!
//! It numbers every call in its stream beforehand, and then sweeps over the ranks until nothing changes.

use std::collections::HashMap;

use rankwise_core::{Op, ReduceOp};
use rankwise_sim::Verdict;

use super::{Call, Outputs, Program, input, uneven};

/// A call in its place.
struct Node<'a> {
    call: &'a Call,
    /// Its world rank, step, and position in the step.
    at: (usize, usize, usize),
    /// The caller's rank among `members`.
    rank: usize,
    members: Vec<usize>,
    group: usize,
    two_way: bool,
    /// Equal for the calls that meet: the communicator, a transfer's two ends, and the number in that stream.
    meeting: (usize, usize, Option<(usize, usize)>, usize),
    output: Option<Vec<u32>>,
}

impl Node<'_> {
    fn input(&self, range: std::ops::Range<usize>) -> impl Iterator<Item = u32> {
        range.map(|index| input(self.at.0, self.at.1, self.at.2, index))
    }

    fn is_own(&self) -> bool {
        self.call.op.is_transfer() && self.call.target == self.rank
    }

    fn agrees(&self, other: &Node<'_>) -> bool {
        let (a, b) = (self.call, other.call);
        let labels = a.label.is_none() || b.label.is_none() || a.label == b.label;
        if a.op.is_transfer() {
            return labels
                && a.signed == b.signed
                && a.count == b.count
                && (self.is_own() || self.two_way == other.two_way);
        }
        let counts = match a.op {
            Op::AllToAllV => uneven(a.count, self.rank, other.rank) == uneven(b.count, self.rank, other.rank),
            _ => a.count == b.count,
        };
        labels
            && a.op == b.op
            && self.group == other.group
            && (a.op == Op::Barrier || a.signed == b.signed && counts)
            && (!a.op.reduces() || a.reduce == b.reduce)
            && (!a.op.has_root() || a.target == b.target)
    }

    /// The output, given all parties in rank order.
    fn result(&self, parties: &[&Node<'_>]) -> Vec<u32> {
        let Call { op, count, target, reduce, signed, .. } = *self.call;
        let block = |member: usize| member * count..(member + 1) * count;
        let combine = |a: u32, b: u32| match reduce {
            ReduceOp::Prod => a.wrapping_mul(b),
            ReduceOp::Min | ReduceOp::Max => {
                let less = if signed { (a as i32) < (b as i32) } else { a < b };
                if less == (reduce == ReduceOp::Min) { a } else { b }
            }
            _ => a.wrapping_add(b),
        };
        let reduced = |member| {
            block(member)
                .filter_map(|at| parties.iter().flat_map(|party| party.input(at..at + 1)).reduce(combine))
                .collect()
        };
        let joined = |range: &dyn Fn(&Node<'_>) -> std::ops::Range<usize>| {
            parties.iter().flat_map(|party| party.input(range(party))).collect()
        };
        match op {
            Op::Reduce | Op::Gather if target != self.rank => Vec::new(),
            Op::AllReduce | Op::Reduce => reduced(0),
            Op::ReduceScatter => reduced(self.rank),
            Op::Broadcast => parties[target].input(block(0)).collect(),
            Op::Scatter => parties[target].input(block(self.rank)).collect(),
            Op::AllGather | Op::Gather => joined(&|_| block(0)),
            Op::AllGatherV => joined(&|party| 0..uneven(count, party.rank, 0)),
            Op::AllToAll => joined(&|_| block(self.rank)),
            Op::AllToAllV => joined(&|party| {
                let sent = |to| uneven(party.call.count, party.rank, to);
                let start = (0..self.rank).map(sent).sum();
                start..start + sent(self.rank)
            }),
            Op::Recv => joined(&|party| if party.call.op == Op::Send { block(0) } else { 0..0 }),
            _ => Vec::new(),
        }
    }
}

/// Whether the rank of `node` has come to it: its earlier steps are done, and for a collective the earlier
/// calls of its group.
fn reached(nodes: &[Node<'_>], node: &Node<'_>) -> bool {
    let (rank, step, call) = node.at;
    let before = (rank, step, if node.call.op.is_transfer() { 0 } else { call });
    nodes.iter().all(|other| other.at.0 != rank || other.at >= before || other.output.is_some())
}

impl Program {
    fn nodes(&self) -> Vec<Node<'_>> {
        let mut nodes = Vec::new();
        for (world, steps) in self.ranks.iter().enumerate() {
            let mut counters = HashMap::new();
            for (number, step) in steps.iter().enumerate() {
                let members = self.members(step.comm, world);
                let rank = members
                    .iter()
                    .position(|&member| member == world)
                    .expect("a rank is in its communicator");
                for (index, call) in step.calls.iter().enumerate() {
                    let ends = match call.op {
                        Op::Send => Some((rank, call.target)),
                        Op::Recv => Some((call.target, rank)),
                        _ => None,
                    };
                    let counter = counters
                        .entry((step.comm, ends, call.op == Op::Recv))
                        .and_modify(|count| *count += 1)
                        .or_insert(0);
                    let has =
                        |op| step.calls.iter().any(|other| other.op == op && other.target == call.target);
                    nodes.push(Node {
                        call,
                        at: (world, number, index),
                        rank,
                        members: members.clone(),
                        group: step.calls.len(),
                        two_way: has(Op::Send) && has(Op::Recv),
                        meeting: (step.comm, members[0], ends, *counter),
                        output: None,
                    });
                }
            }
        }
        nodes
    }

    /// Each rank's outputs, or the verdict if the program is wrong.
    pub fn expected(&self) -> Result<Vec<Outputs>, Verdict> {
        let mut nodes = self.nodes();
        let mut mismatch = false;
        while let Some((index, output)) =
            nodes.iter().enumerate().filter(|(_, node)| node.output.is_none()).find_map(|(index, node)| {
                let mut parties: Vec<_> = nodes
                    .iter()
                    .filter(|other| other.meeting == node.meeting && reached(&nodes, other))
                    .collect();
                parties.sort_by_key(|party| party.rank);
                let agreed = parties.iter().all(|a| parties.iter().all(|b| a.agrees(b)));
                mismatch |= !agreed;
                let needed = if node.call.op.is_transfer() { 2 } else { node.members.len() };
                let completes =
                    agreed && parties.len() == needed || node.is_own() && node.call.op == Op::Send;
                (completes && reached(&nodes, node)).then(|| (index, node.result(&parties)))
            })
        {
            nodes[index].output = Some(output);
        }
        let own = |op| nodes.iter().filter(|node| node.is_own() && node.call.op == op).count();
        match () {
            () if mismatch => Err(Verdict::Mismatch),
            () if nodes.iter().any(|node| node.output.is_none()) => Err(Verdict::Deadlock),
            () if own(Op::Send) != own(Op::Recv) => Err(Verdict::Leak),
            () => Ok((0..self.size())
                .map(|rank| {
                    nodes
                        .iter()
                        .filter(|node| node.at.0 == rank)
                        .flat_map(|node| node.output.clone())
                        .collect()
                })
                .collect()),
        }
    }
}
