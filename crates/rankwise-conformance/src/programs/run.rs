//! Running a program on a communicator.

use rankwise_core::{Comm, Element, Group, Op, Result};

use super::{Call, Outputs, Program, input, uneven};

/// A call with its input and its output.
type Loaded = (Call, Vec<u32>, Vec<u32>);

/// The lengths of the input and the output of `call` on member `rank` of `size`.
fn lengths(call: &Call, rank: usize, size: usize) -> (usize, usize) {
    let (one, all, on_root) = (call.count, call.count * size, usize::from(call.target == rank));
    let total = |count: &dyn Fn(usize) -> usize| (0..size).map(count).sum();
    match call.op {
        Op::AllReduce => (one, one),
        Op::Reduce => (one, one * on_root),
        Op::ReduceScatter => (all, one),
        Op::Broadcast => (one * on_root, one),
        Op::AllGather => (one, all),
        Op::AllGatherV => (uneven(one, rank, 0), total(&|from| uneven(one, from, 0))),
        Op::Gather => (one, all * on_root),
        Op::Scatter => (all * on_root, one),
        Op::AllToAll => (all, all),
        Op::AllToAllV => (total(&|to| uneven(one, rank, to)), total(&|from| uneven(one, from, rank))),
        Op::Send => (one, 0),
        Op::Recv => (0, one),
        _ => (0, 0),
    }
}

fn add<'a, T: Element>(
    group: &mut Group<'a>,
    (call, input, output): &'a mut Loaded,
    rank: usize,
    size: usize,
) {
    let (input, output) = (bytemuck::cast_slice::<u32, T>(input), bytemuck::cast_slice_mut::<u32, T>(output));
    let counts = |count: &dyn Fn(usize) -> usize| (0..size).map(count).collect::<Vec<_>>();
    if let Some(label) = call.label {
        group.label(label);
    }
    match call.op {
        Op::AllReduce => group.all_reduce(input, output, call.reduce),
        Op::Reduce => group.reduce(input, output, call.reduce, call.target),
        Op::ReduceScatter => group.reduce_scatter(input, output, call.reduce),
        Op::Broadcast => group.broadcast_into(input, output, call.target),
        Op::AllGather => group.all_gather(input, output),
        Op::AllGatherV => group.all_gather_v(input, output, &counts(&|from| uneven(call.count, from, 0))),
        Op::Gather => group.gather(input, output, call.target),
        Op::Scatter => group.scatter(input, output, call.target),
        Op::AllToAll => group.all_to_all(input, output),
        Op::AllToAllV => {
            let (send, recv) =
                (counts(&|to| uneven(call.count, rank, to)), counts(&|from| uneven(call.count, from, rank)));
            group.all_to_all_v(input, output, &send, &recv);
        }
        Op::Send => group.send(input, call.target),
        Op::Recv => group.recv(output, call.target),
        _ => group.barrier(),
    }
}

fn add_all<'a>(group: &mut Group<'a>, calls: &'a mut [Loaded], rank: usize, size: usize) {
    for call in calls {
        if call.0.signed { add::<i32>(group, call, rank, size) } else { add::<u32>(group, call, rank, size) }
    }
}

impl Program {
    /// Runs this rank's part on `world`, which has [`size`](Self::size) members.
    pub fn run(&self, world: &Comm) -> Result<Outputs> {
        let me = world.rank();
        let mut comms = vec![world.clone()];
        for split in &self.splits {
            comms.extend(world.split(Some(split[me].0), split[me].1)?);
        }
        // A fault elsewhere must not catch a rank in the middle of the splits.
        world.barrier()?;
        let mut results = Vec::new();
        for (number, step) in self.ranks[me].iter().enumerate() {
            let comm = &comms[step.comm];
            let (rank, size) = (comm.rank(), comm.size());
            let load = |(index, call): (usize, &Call)| {
                let (inputs, outputs) = lengths(call, rank, size);
                (call.clone(), (0..inputs).map(|at| input(me, number, index, at)).collect(), vec![0; outputs])
            };
            let mut calls: Vec<Loaded> = step.calls.iter().enumerate().map(load).collect();
            results.push(match step.blocking {
                true => Ok(comm.group(|group| add_all(group, &mut calls, rank, size)).map(|()| calls)),
                false => {
                    Err(comm.start().group(calls, move |group, calls| add_all(group, calls, rank, size)))
                }
            });
            if let Some(Ok(Err(_))) = results.last() {
                break;
            }
        }
        // All are waited for, so that no error is left for a later call to find.
        let steps: Vec<_> =
            results.into_iter().map(|result| result.unwrap_or_else(|pending| pending.wait())).collect();
        let steps = steps.into_iter().collect::<Result<Vec<_>>>()?;
        // Should a message to oneself be left, the simulator reports it when the handles are dropped.
        Ok(steps.into_iter().flatten().map(|(_, _, output)| output).collect())
    }
}
