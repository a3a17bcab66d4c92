//! From bytes to a program: a mostly sound one first, and then perhaps some damage.

use rankwise_core::{Op, ReduceOp};

use super::{Call, Program, Step};

const COLLECTIVES: &[Op] = &[
    Op::AllReduce,
    Op::Reduce,
    Op::ReduceScatter,
    Op::Broadcast,
    Op::AllGather,
    Op::AllGatherV,
    Op::Gather,
    Op::Scatter,
    Op::AllToAll,
    Op::AllToAllV,
    Op::Barrier,
];
const OPERATORS: &[ReduceOp] = &[ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Min, ReduceOp::Max];
const COUNTS: &[usize] = &[1, 0, 2, 3, 17, 1, 2, 300, 5, 1, 2, 3, 4, 1, 2, 9001];
const LABELS: &[Option<&str>] = &[None, None, Some("a"), Some("b")];

/// Choices, one a byte. Once the bytes run out they seed the rest, so that a fuzzer's short inputs are rich too.
struct Choices<'a>(std::slice::Iter<'a, u8>, fastrand::Rng);

impl Choices<'_> {
    fn below(&mut self, bound: usize) -> usize {
        usize::from(self.0.next().copied().unwrap_or_else(|| self.1.u8(..))) % bound.max(1)
    }

    fn of<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    fn call(&mut self, op: Op, size: usize) -> Call {
        let (signed, count, reduce) = (self.below(2) == 1, self.of(COUNTS), self.of(OPERATORS));
        Call { op, signed, count, reduce, target: self.below(size), label: self.of(LABELS) }
    }
}

impl Program {
    /// The program that `bytes` stand for. Each byte is one choice, as a fuzzer wants.
    pub fn from_bytes(bytes: &[u8]) -> Program {
        let seed = bytes.iter().fold(1u64, |seed, &byte| seed.wrapping_mul(257).wrapping_add(byte.into()));
        let mut choices = Choices(bytes.iter(), fastrand::Rng::with_seed(seed));
        let size = 1 + choices.below(5);
        let damages: Vec<_> =
            (0..choices.of(&[0, 0, 1, 1, 2])).map(|_| [0; 4].map(|_| choices.below(256))).collect();
        let splits = (0..choices.below(3))
            .map(|_| (0..size).map(|_| (choices.below(2), choices.below(3))).collect())
            .collect();
        let mut program = Program { splits, ranks: vec![Vec::new(); size] };
        for _ in 0..1 + choices.below(10) {
            program.add_step(&mut choices);
        }
        damages.into_iter().for_each(|damage| program.damage(damage));
        program
    }

    /// The world ranks of the communicator `comm` that the world rank `rank` is in.
    pub(super) fn members(&self, comm: usize, rank: usize) -> Vec<usize> {
        let choice = |member: usize| comm.checked_sub(1).map_or((0, 0), |split| self.splits[split][member]);
        let mut members: Vec<_> =
            (0..self.size()).filter(|&member| choice(member).0 == choice(rank).0).collect();
        members.sort_by_key(|&member| choice(member).1);
        members
    }

    fn add_step(&mut self, choices: &mut Choices<'_>) {
        let comm = choices.below(self.splits.len() + 1);
        let members = self.members(comm, choices.below(self.size()));
        let mut calls = vec![Vec::new(); members.len()];
        let is_transfer = choices.below(2) == 1;
        for _ in 0..choices.of(&[1, 1, 1, 2, 3, 6]) {
            if is_transfer {
                let (send, from) = (choices.call(Op::Send, members.len()), choices.below(members.len()));
                calls[send.target].push(Call { op: Op::Recv, target: from, ..send.clone() });
                calls[from].push(send);
            } else {
                let op = choices.of(COLLECTIVES);
                let call = choices.call(op, members.len());
                // Now and then each member has its own label: two may clash while both agree with a third.
                let own_labels = choices.below(16) == 1;
                for calls in &mut calls {
                    let label = if own_labels { choices.of(LABELS) } else { call.label };
                    calls.push(Call { label, ..call.clone() });
                }
            }
        }
        let blocking = choices.below(256);
        for (&rank, calls) in members.iter().zip(calls).filter(|(_, calls)| !calls.is_empty()) {
            self.ranks[rank].push(Step { comm, calls, blocking: blocking >> rank & 1 == 0 });
        }
    }

    /// Changes one rank's part, which mostly makes the program wrong.
    fn damage(&mut self, [rank, step, call, kind]: [usize; 4]) {
        let rank = rank % self.size();
        let Some(at) = step.checked_rem(self.ranks[rank].len()) else { return };
        let size = self.members(self.ranks[rank][at].comm, rank).len();
        let steps = &mut self.ranks[rank];
        let (next, index) = ((at + 1) % steps.len(), call % steps[at].calls.len());
        let call = &mut steps[at].calls[index];
        match kind % 10 {
            0 => call.count += 1,
            1 => call.signed = !call.signed,
            2 => call.reduce = OPERATORS[kind / 10 % 4],
            3 => call.target = (call.target + 1) % size,
            4 => call.label = LABELS[kind / 10 % 4],
            5 if !call.op.is_transfer() => call.op = COLLECTIVES[kind / 10 % COLLECTIVES.len()],
            5 | 6 => steps.swap(at, next),
            7 => drop(steps.remove(at)),
            8 => steps.insert(at, steps[at].clone()),
            _ => {
                let calls = steps[at].calls.split_off(index.max(1));
                let rest = Step { calls, ..steps[at].clone() };
                steps.splice(at + 1..at + 1, Some(rest).filter(|rest| !rest.calls.is_empty()));
            }
        }
        self.drop_starved_receives(rank);
    }

    /// A receive from oneself with nothing queued ends its rank at once, and which of that and a fault
    /// elsewhere comes first is a matter of timing. So programs have none.
    fn drop_starved_receives(&mut self, rank: usize) {
        let own: Vec<_> = (0..=self.splits.len())
            .map(|comm| self.members(comm, rank).iter().position(|&member| member == rank))
            .collect();
        let mut queued = vec![0usize; own.len()];
        for step in &mut self.ranks[rank] {
            let is_own = |call: &Call, op| call.op == op && Some(call.target) == own[step.comm];
            let queued = &mut queued[step.comm];
            *queued += step.calls.iter().filter(|call| is_own(call, Op::Send)).count();
            step.calls.retain(|call| {
                !is_own(call, Op::Recv) || queued.checked_sub(1).map(|left| *queued = left).is_some()
            });
        }
        self.ranks[rank].retain(|step| !step.calls.is_empty());
    }
}
