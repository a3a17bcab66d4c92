//! Moving the data of a call whose parties have all come and agree.
#![allow(unsafe_code)]

use std::sync::Arc;

use rankwise_core::reduce::{Reduction, Threads};
use rankwise_core::{Device, Fence, Op, Result, Signature, Span};

use crate::device::SimulatedDevice;
use crate::post::Post;

/// Copies and reduces in the kinds of memory that a simulation has.
pub(crate) trait Engine: Send + Sync {
    /// The device of the world rank `rank`, which the layout gives the number `number`.
    fn device(&self, rank: usize, number: usize) -> Arc<dyn Device>;

    /// Whether that is a real one, whose memory the host cannot copy.
    fn is_real(&self) -> bool;

    /// A wait for the work so far of the world rank `rank`.
    fn fence(&self, rank: usize) -> Option<Fence>;

    /// Runs `moves` after the earlier work of the world ranks `parties`, and before their later work.
    fn between(&self, parties: &[usize], moves: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    /// # Safety
    /// The spans are valid and equally long, and each target is the source or apart from it.
    unsafe fn copy(&self, from: Span, to: &[Span]) -> Result<()>;

    /// # Safety
    /// The spans are valid and equally long, and each output is an input or apart from all.
    unsafe fn reduce(&self, call: &Signature, inputs: &[Span], outputs: &[Span]) -> Result<()>;
}

/// The engine for memory that the host can reach.
pub(crate) struct Host;

impl Engine for Host {
    fn device(&self, _: usize, number: usize) -> Arc<dyn Device> {
        Arc::new(SimulatedDevice(number))
    }

    fn is_real(&self) -> bool {
        false
    }

    fn fence(&self, _: usize) -> Option<Fence> {
        None
    }

    fn between(&self, _: &[usize], moves: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        moves()
    }

    unsafe fn copy(&self, from: Span, to: &[Span]) -> Result<()> {
        for to in to.iter().filter(|to| to.ptr != from.ptr) {
            // SAFETY: by the caller's promise.
            unsafe { std::ptr::copy_nonoverlapping(from.ptr, to.ptr, from.len) };
        }
        Ok(())
    }

    unsafe fn reduce(&self, call: &Signature, inputs: &[Span], outputs: &[Span]) -> Result<()> {
        let inputs: Vec<_> = inputs.iter().map(|input| input.ptr.cast_const()).collect();
        // SAFETY: by the caller's promise.
        unsafe {
            Reduction::new(call.dtype, call.reduce).run_raw(
                &inputs,
                outputs[0].ptr,
                outputs[0].len,
                Threads::All,
            );
            self.copy(outputs[0], &outputs[1..])
        }
    }
}

fn copy(engine: &dyn Engine, from: Span, to: &[Span]) -> Result<()> {
    assert!(to.iter().all(|to| to.len == from.len), "calls that agree have buffers that fit");
    // SAFETY: the spans are parts of posts, and only a call made in place overlaps, with its own block.
    if from.len > 0 { unsafe { engine.copy(from, to) } } else { Ok(()) }
}

/// Moves a send into its receive.
pub(crate) fn transfer(engine: &dyn Engine, a: &Post, b: &Post) -> Result<()> {
    copy(engine, a.input(), &[b.output()])?;
    copy(engine, b.input(), &[a.output()])
}

/// Runs the collective `call` on the members' posts. Reductions add up in the order `order`, or else in
/// rank order.
pub(crate) fn collective(
    engine: &dyn Engine,
    call: &Signature,
    posts: &[&Post],
    order: Option<&[usize]>,
) -> Result<()> {
    let (root, bytes) = (posts[call.root], call.count * call.dtype.size());
    let block = |span: Span, member: usize| span.slice(member * bytes..(member + 1) * bytes);
    let outputs =
        |part: &dyn Fn(Span) -> Span| posts.iter().map(|post| part(post.output())).collect::<Vec<_>>();
    let reduce = |member: usize, outputs: &[Span]| {
        let ranks = (0..posts.len()).map(|place| order.map_or(place, |order| order[place]));
        let inputs: Vec<_> = ranks.map(|rank| block(posts[rank].input(), member)).collect();
        assert!(outputs.iter().all(|output| output.len == bytes), "calls that agree have buffers that fit");
        // SAFETY: as in `copy`.
        if bytes > 0 { unsafe { engine.reduce(call, &inputs, outputs) } } else { Ok(()) }
    };
    let mut members = posts.iter().enumerate();
    match call.op {
        Op::AllReduce => reduce(0, &outputs(&|output| output)),
        Op::Reduce => reduce(0, &[root.output()]),
        Op::ReduceScatter => members.try_for_each(|(member, post)| reduce(member, &[post.output()])),
        Op::Broadcast => copy(engine, root.input(), &outputs(&|output| output)),
        Op::Gather => {
            members.try_for_each(|(member, post)| copy(engine, post.input(), &[block(root.output(), member)]))
        }
        Op::Scatter => {
            members.try_for_each(|(member, post)| copy(engine, block(root.input(), member), &[post.output()]))
        }
        Op::AllGather | Op::AllGatherV => {
            let mut end = 0;
            posts.iter().try_for_each(|post| {
                let start = end;
                end += post.input().len;
                copy(engine, post.input(), &outputs(&|output| output.slice(start..end)))
            })
        }
        Op::AllToAll | Op::AllToAllV => {
            let mut filled = vec![0; posts.len()];
            for from in posts {
                let mut sent = 0;
                for (member, (to, filled)) in posts.iter().zip(&mut filled).enumerate() {
                    let len = from.counts().map_or(bytes, |counts| counts.send[member] * call.dtype.size());
                    copy(
                        engine,
                        from.input().slice(sent..sent + len),
                        &[to.output().slice(*filled..*filled + len)],
                    )?;
                    (sent, *filled) = (sent + len, *filled + len);
                }
            }
            Ok(())
        }
        _ => Ok(()),
    }
}
