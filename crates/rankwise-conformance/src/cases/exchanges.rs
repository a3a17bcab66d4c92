//! Messages, the sparse all-to-all and plans.

use std::collections::BTreeMap;

use rankwise_core::wait::block_on;
use rankwise_core::{Access, Comm, Memory, MemoryKind, Mover, ReduceOp, Result};
use rankwise_exchange::{Exchange, Frame, Message, Plan, SparseAllToAll, StartExchange};

use super::ensure;
use super::failures::fails;
use super::moves::block;
use crate::Checked;
use crate::memory::{Buf, Kind, memories};
use crate::sample::same;

/// Empty, small enough to travel with the metadata, and large.
const FRAMES: [usize; 3] = [0, 37, 70_001];

/// A message with a frame of each size in each kind of memory.
fn mixed(comm: &Comm, from: usize) -> Result<Message> {
    let mut frames =
        memories(comm).flat_map(|on| FRAMES.map(|count| on.put(&block::<u32>(from, count, count))));
    frames.try_fold(Message::new(vec![from as u8; 5]), |message, frame| Ok(message.with_frame(frame?)))
}

fn is_mixed(comm: &Comm, message: &Message, from: usize) -> Checked {
    same("a message's metadata", message.metadata(), &[from as u8; 5])?;
    let expected: Vec<_> = memories(comm).flat_map(|on| FRAMES.map(|count| (on.kind, count))).collect();
    ensure(message.frames().len() == expected.len(), "a message has lost or gained frames")?;
    for (frame, (kind, count)) in message.frames().iter().zip(expected) {
        same("a frame", &frame.to_vec::<u32>(comm)?, &block(from, count, count))?;
        ensure(
            (frame.memory() != Memory::Host) == (kind == Kind::Device),
            format!("{frame:?} was sent from {kind:?} memory"),
        )?;
        ensure(
            frame.as_slice::<u32>().is_ok() == (kind != Kind::Device) && frame.as_slice::<f32>().is_err(),
            format!("{frame:?} reads wrongly"),
        )?;
    }
    Ok(())
}

pub(crate) fn messages_arrive_whole_and_in_their_memory(comm: Comm) -> Checked {
    let (rank, last) = (comm.rank(), comm.size() - 1);
    if rank == 0 {
        comm.send_message(mixed(&comm, 0)?, last)?;
        comm.start().send_message(Message::default(), last).wait()?;
    }
    if rank == last {
        let first = comm.start().recv_message(0);
        let second = comm.recv_message(0)?;
        is_mixed(&comm, &block_on(first)?, 0)?;
        ensure(
            second.metadata().is_empty() && second.frames().is_empty(),
            "an empty message has gained something",
        )?;
    }
    Ok(())
}

pub(crate) fn a_message_to_oneself_keeps_its_addresses(comm: Comm) -> Checked {
    let addresses =
        |message: &Message| message.frames().iter().map(|frame| frame.span().ptr.addr()).collect::<Vec<_>>();
    let (rank, message) = (comm.rank(), mixed(&comm, 3)?);
    let (before, exchange) = (addresses(&message), SparseAllToAll::new(&comm, &[rank], &[rank])?);
    comm.send_message(message, rank)?;
    exchange.insert(rank, comm.recv_message(rank)?)?;
    exchange.insert_finished()?;
    exchange.wait()?;
    let message = exchange.extract(rank)?.pop().ok_or("a message to oneself was lost")?;
    same("the addresses of a message's frames", &addresses(&message), &before)?;
    ensure(
        message.frames().iter().all(|frame| Frame::downcast_ref::<Buf<u32>>(frame).is_some()),
        "a frame has lost its buffer",
    )?;
    is_mixed(&comm, &message, 3)
}

pub(crate) fn serde_values_reach_every_rank(comm: Comm) -> Checked {
    let value = |rank: usize| (BTreeMap::from([(rank, "é".repeat(rank * 999))]), Some(-1.5));
    let (all, last): (Vec<_>, _) = ((0..comm.size()).map(value).collect(), comm.size() - 1);
    ensure(comm.all_gather_value(&value(comm.rank()))? == all, "all_gather_value gave other values")?;
    ensure(
        comm.start().broadcast_value(Some(&value(comm.rank())), last).wait()? == value(last),
        "broadcast_value gave another value",
    )?;
    ensure(comm.broadcast_value::<u8>(None, 0).is_err(), "a root without a value has broadcast one")
}

fn numbered(from: usize, to: usize, number: usize) -> Message {
    Message::new(vec![number as u8]).with_frame(block::<u8>(from, to, number * 997))
}

fn are_numbered(messages: &[Message], from: usize, to: usize, count: usize) -> Checked {
    same(
        "the messages of a source",
        &messages.iter().map(|message| message.metadata()[0]).collect::<Vec<_>>(),
        &Vec::from_iter(0..count as u8),
    )?;
    messages.iter().enumerate().try_for_each(|(number, message)| {
        same("a frame", message.frames()[0].as_slice::<u8>()?, &block(from, to, number * 997))
    })
}

pub(crate) fn a_sparse_exchange_keeps_each_sources_order(comm: Comm) -> Checked {
    let (rank, size) = (comm.rank(), comm.size());
    // Rank 2 has no neighbours, some ranks are their own, and some pairs have no messages.
    let talks = |from: usize, to: usize| from != 2 && to != 2 && (from + 2 * to) % 4 != 3;
    let count = |from: usize, to: usize| (from + to + 2) % 3 * 6;
    let sources: Vec<_> = (0..size).filter(|&from| talks(from, rank)).collect();
    let destinations: Vec<_> = (0..size).rev().filter(|&to| talks(rank, to)).collect();
    let exchange = SparseAllToAll::start_new(&comm, &sources, &destinations).wait()?;
    std::thread::scope(|scope| {
        let insert =
            |to| (0..count(rank, to)).try_for_each(|number| exchange.insert(to, numbered(rank, to, number)));
        let threads: Vec<_> = destinations.iter().map(|&to| scope.spawn(move || insert(to))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("inserting does not panic"))
    })?;
    destinations.iter().try_for_each(|&to| exchange.insert(to, mixed(&comm, rank)?))?;
    exchange.insert_finished()?;
    if rank.is_multiple_of(2) { exchange.wait() } else { block_on(exchange.start_wait()) }?;
    for from in sources {
        let mut messages = exchange.extract(from)?;
        is_mixed(&comm, &messages.pop().ok_or("a source's messages were lost")?, from)?;
        are_numbered(&messages, from, rank, count(from, rank))?;
    }
    Ok(())
}

pub(crate) fn a_streamed_exchange_keeps_its_budget(comm: Comm) -> Checked {
    const BUDGET: usize = 20_000;
    let (rank, size) = (comm.rank(), comm.size());
    let (from, to) = ((rank + size - 1) % size, (rank + 1) % size);
    let (exchange, mut arrived) = (SparseAllToAll::new(&comm, &[from], &[to])?, Vec::new());
    (0..12).try_for_each(|number| exchange.insert(to, numbered(rank, to, number)))?;
    for round in 0.. {
        // A rank may finish while rounds are under way.
        (round == rank % 3).then(|| exchange.insert_finished()).transpose()?;
        let mut complete = [u8::from(exchange.round(BUDGET)?)];
        let batch = exchange.extract_arrived(from)?;
        let bytes: usize = batch.iter().map(|message| message.frames()[0].len()).sum();
        ensure(bytes <= BUDGET || from == rank, format!("a round has moved {bytes} bytes"))?;
        arrived.extend(batch);
        comm.all_reduce_in_place(&mut complete, ReduceOp::Min)?;
        if complete == [1] {
            break;
        }
    }
    ensure(exchange.queued_bytes() == 0, "bytes are queued after the end")?;
    are_numbered(&arrived, from, rank, 12)
}

pub(crate) fn misuse_of_an_exchange_is_refused(comm: Comm) -> Checked {
    let all: Vec<_> = (0..comm.size()).collect();
    let exchange = SparseAllToAll::new(&comm, &all, &all)?;
    fails(exchange.insert(comm.size(), Message::default()), "invalid", &["no destination"])?;
    fails(exchange.extract(0), "invalid", &["before"])?;
    fails(exchange.wait(), "invalid", &["insert_finished"])?;
    exchange.insert_finished()?;
    fails(exchange.insert_finished(), "invalid", &["twice"])?;
    fails(exchange.insert(0, Message::default()), "invalid", &["after"])?;
    exchange.wait()?;
    fails(exchange.extract(comm.size()), "invalid", &["no source"])?;
    fails(SparseAllToAll::new(&comm, &[], &[comm.size()]), "invalid", &["out of range"])?;
    ensure(exchange.extract(0)?.is_empty(), "a message has come from nowhere")
}

pub(crate) fn neighbours_that_disagree_are_named(comm: Comm) -> Checked {
    let one_sided = |rank: usize, peer: usize| Vec::from_iter((comm.rank() == rank).then_some(peer));
    fails(
        SparseAllToAll::new(&comm, &[], &one_sided(0, 1)),
        "mismatch",
        &["rank 0 has rank 1 as a destination"],
    )?;
    fails(SparseAllToAll::new(&comm, &one_sided(0, 1), &[]), "mismatch", &["rank 0 has rank 1 as a source"])
}

pub(crate) fn dropping_an_exchange_fails_its_neighbours(comm: Comm) -> Checked {
    let all: Vec<_> = (0..comm.size()).collect();
    let exchange = SparseAllToAll::new(&comm, &all, &all)?;
    exchange.insert(1, numbered(0, 1, 20))?;
    if comm.rank() != 1 {
        exchange.insert_finished()?;
        fails(exchange.wait(), "failed", &["dropped", &format!("rank {}", comm.members()[1])])?;
    }
    drop(exchange);
    Ok(comm.barrier()?)
}

pub(crate) fn a_plan_replays_its_step(comm: Comm) -> Checked {
    let size = comm.size() as u32;
    for on in memories(&comm) {
        let mut plan = Plan::build(&comm, [on.put(&[1u32; 3])?, on.blank(3)?], |comm, [total, last]| {
            comm.all_reduce_in_place(total, ReduceOp::Sum)?;
            comm.broadcast_into(total, last, comm.size() - 1)
        })?;
        same("a plan's buffer before a replay", &on.get(&plan.buffers()?[0])?, &[1; 3])?;
        (0..3).try_for_each(|_| plan.replay())?;
        // The others never read their results.
        if comm.rank() == 0 {
            same("a plan's result", &on.get(&plan.buffers()?[1])?, &[size.wrapping_pow(3); 3])?;
        }
    }
    Ok(())
}

pub(crate) fn a_faulty_plan_is_refused_on_every_rank(comm: Comm) -> Checked {
    let refused = |step: fn(&Comm, &mut Vec<u8>) -> Result<()>, verdict| {
        fails(Plan::build(&comm, vec![0; 4], step), verdict, &["exchanges.rs"])
    };
    refused(|comm, data| comm.broadcast(data, comm.rank() / (comm.size() - 1) * comm.size()), "invalid")?;
    refused(|comm, _| if comm.rank() == 1 { Ok(()) } else { comm.barrier() }, "deadlock")?;
    refused(|comm, data| comm.broadcast(&mut data[comm.rank().min(1)..], 0), "mismatch")?;
    refused(|comm, data| comm.send(data, (comm.rank() + 1) % comm.size()), "deadlock")?;
    Ok(comm.barrier()?)
}

fn frame_in(comm: &Comm, kind: MemoryKind, data: &[u32]) -> Result<Frame> {
    let mut host = match kind {
        MemoryKind::Device => {
            return comm
                .alloc_shareable(data.len())
                .and_then(|mut buffer| buffer.copy_from(data).map(|()| Frame::new(buffer)));
        }
        MemoryKind::Pinned => comm.alloc_pinned(data.len())?,
        MemoryKind::Managed => comm.alloc_managed(data.len())?,
        MemoryKind::Shared => comm.alloc(data.len())?,
        _ => return Ok(Frame::new(data.to_vec())),
    };
    host.copy_from_slice(data);
    Ok(Frame::new(host))
}

/// Every kind of memory that the backend has, for both readers, between the first rank and the last.
pub(crate) fn sharing_works_or_is_refused_on_both_ranks(comm: Comm) -> Checked {
    let (data, last) = (block::<u32>(0, 0, 5000), comm.size() - 1);
    let kinds = MemoryKind::ALL
        .iter()
        .filter(|kind| comm.device().is_some() || [MemoryKind::Host, MemoryKind::Shared].contains(kind));
    for (&kind, reader) in kinds
        .flat_map(|kind| [(kind, Mover::Cpu), (kind, Mover::Gpu)])
        .filter(|_| [0, last].contains(&comm.rank()))
    {
        let (peer, what) = (last - comm.rank(), format!("{kind} memory for a {reader}"));
        let outcome = match comm.rank() {
            0 => comm
                .share(frame_in(&comm, kind, &data)?, peer)
                .and_then(|shared| shared.reclaim()?.to_vec(&comm)),
            _ => comm.map_shared(peer, reader).and_then(|mapping| mapping.to_vec()),
        };
        match outcome {
            Ok(got) if kind.reach(Access::Map, reader) >= Some(comm.distance(peer)) => {
                same(&what, &got, &data)?
            }
            Ok(_) => return Err(format!("{what} was mapped, against the table").into()),
            // What the table allows, a backend may still lack.
            refused => fails(refused, "unsupported", &["hint", "send"])?,
        }
    }
    Ok(())
}
