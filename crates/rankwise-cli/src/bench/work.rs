//! The calls that can be measured.

use std::ops::Range;

use clap::ValueEnum;
use rankwise::{Buffer, BufferMut, Comm, Element, ReduceOp, Result};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub(super) enum Work {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    #[value(alias = "alltoall")]
    AllToAll,
    /// Each rank sends to the next, and receives from the one before
    #[value(alias = "sendrecv")]
    SendRecv,
    Barrier,
}

/// A call at one size, on one rank.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) work: Work,
    pub(super) block: usize,
    pub(super) op: ReduceOp,
    pub(super) root: usize,
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Work {
    pub(super) fn reduces(self) -> bool {
        matches!(self, Work::AllReduce | Work::Reduce | Work::ReduceScatter)
    }

    pub(super) fn has_root(self) -> bool {
        matches!(self, Work::Reduce | Work::Broadcast | Work::Gather | Work::Scatter)
    }

    pub(super) fn has_in_place(self) -> bool {
        !matches!(self, Work::AllToAll | Work::SendRecv | Work::Barrier)
    }

    /// The blocks of the input and of the output.
    pub(super) fn blocks(self, size: usize) -> (usize, usize) {
        match self {
            Work::ReduceScatter | Work::Scatter => (size, 1),
            Work::AllGather | Work::Gather => (1, size),
            Work::AllToAll => (size, size),
            _ => (1, 1),
        }
    }

    /// What turns bytes per second into the load on the busiest link, as nccl-tests defines it.
    pub(super) fn bus_factor(self, size: usize) -> f64 {
        let others = (size - 1) as f64 / size as f64;
        match self {
            Work::AllReduce => 2.0 * others,
            _ if self.blocks(size) != (1, 1) => others,
            _ => 1.0,
        }
    }
}

/// Makes the call on `$on`, which is a `Comm` or a `Start`, and passes the result through `$then`.
macro_rules! call {
    ($shape:expr, $on:expr, $input:expr, $output:expr, $($then:tt)*) => {{
        let Shape { work, op, root, rank, size, .. } = *$shape;
        match (work, $input) {
            (Work::AllReduce, Some(input)) => $on.all_reduce(input, $output, op)$($then)*,
            (Work::AllReduce, None) => $on.all_reduce_in_place($output, op)$($then)*,
            (Work::Reduce, Some(input)) => $on.reduce(input, $output, op, root)$($then)*,
            (Work::Reduce, None) => $on.reduce_in_place($output, op, root)$($then)*,
            (Work::ReduceScatter, Some(input)) => $on.reduce_scatter(input, $output, op)$($then)*,
            (Work::ReduceScatter, None) => $on.reduce_scatter_in_place($output, op)$($then)*,
            (Work::Broadcast, Some(input)) => $on.broadcast_into(input, $output, root)$($then)*,
            (Work::Broadcast, None) => $on.broadcast($output, root)$($then)*,
            (Work::AllGather, Some(input)) => $on.all_gather(input, $output)$($then)*,
            (Work::AllGather, None) => $on.all_gather_in_place($output)$($then)*,
            (Work::Gather, Some(input)) => $on.gather(input, $output, root)$($then)*,
            (Work::Gather, None) => $on.gather_in_place($output, root)$($then)*,
            (Work::Scatter, Some(input)) => $on.scatter(input, $output, root)$($then)*,
            (Work::Scatter, None) => $on.scatter_in_place($output, root)$($then)*,
            (Work::AllToAll, Some(input)) => $on.all_to_all(input, $output)$($then)*,
            (Work::SendRecv, Some(input)) => $on.send_recv(input, (rank + 1) % size, $output, (rank + size - 1) % size)$($then)*,
            _ => $on.barrier()$($then)*,
        }
    }};
}

impl Shape {
    /// Makes the call: in place on `output` if there is no `input`.
    #[inline]
    pub(super) fn run<T: Element, B>(
        &self,
        comm: &Comm,
        input: Option<&B>,
        output: &mut B,
        non_blocking: bool,
    ) -> Result<()>
    where
        B: Buffer<Elem = T> + BufferMut + Send + Sync,
    {
        match non_blocking {
            false => call!(self, comm, input, output,),
            true => comm.scope(|start| call!(self, start, input, output, .wait().map(drop))),
        }
    }

    /// The ranks whose inputs make element `index` of this rank's output, and its index in those. No rank's
    /// do where this rank gets no result.
    pub(super) fn origin(&self, index: usize) -> (Range<usize>, usize) {
        let Shape { work, block, root, rank, size, .. } = *self;
        let only = |rank: usize| rank..rank + 1;
        match work {
            Work::Reduce | Work::Gather if rank != root => (0..0, 0),
            Work::AllReduce | Work::Reduce => (0..size, index),
            Work::ReduceScatter => (0..size, rank * block + index),
            Work::Broadcast => (only(root), index),
            Work::AllGather | Work::Gather => (only(index / block), index % block),
            Work::Scatter => (only(root), rank * block + index),
            Work::AllToAll => (only(index / block), rank * block + index % block),
            Work::SendRecv => (only((rank + size - 1) % size), index),
            Work::Barrier => (0..0, 0),
        }
    }
}
