//! When calls agree.

use rankwise_core::{Op, Signature};

fn labels_agree(a: &Signature, b: &Signature) -> bool {
    a.label.is_none() || b.label.is_none() || a.label == b.label
}

/// Whether a send and its receive agree on what moves, which is all that a rank must agree on with itself.
pub(crate) fn payloads(a: &Signature, b: &Signature) -> bool {
    (a.dtype, a.count) == (b.dtype, b.count) && labels_agree(a, b)
}

/// Whether a send and its receive on another rank agree.
pub(crate) fn transfers(a: &Signature, b: &Signature) -> bool {
    payloads(a, b) && a.two_way == b.two_way
}

/// Whether two collectives agree, the counts of `all_to_all_v` aside.
pub(crate) fn collectives(a: &Signature, b: &Signature) -> bool {
    let shape = |call: &Signature| {
        (call.op, call.dtype, call.count, call.reduce, call.root, call.group, call.refused)
    };
    shape(a) == shape(b) && labels_agree(a, b) && (a.op != Op::AllGatherV || a.counts == b.counts)
}

/// Two members, by their ranks in the communicator, whose collectives disagree. If only the counts of an
/// `all_to_all_v` do, the first is the sender, and may be the second too.
pub(crate) fn disagreement<'a>(
    present: impl Iterator<Item = (usize, &'a Signature)> + Clone,
) -> Option<(usize, usize)> {
    // A call with a label stands for all, since agreeing with one that has none proves too little.
    let (model_rank, model) =
        present.clone().find(|(_, call)| call.label.is_some()).or(present.clone().next())?;
    if let Some((rank, _)) = present.clone().find(|(_, call)| !collectives(model, call)) {
        return Some((model_rank, rank));
    }
    if model.op != Op::AllToAllV {
        return None;
    }
    let counts: Vec<_> = present.filter_map(|(rank, call)| Some((rank, call.counts.as_deref()?))).collect();
    let mut pairs = counts.iter().flat_map(|from| counts.iter().map(move |to| (from, to)));
    let (from, to) = pairs.find(|(from, to)| from.1.send.get(to.0) != to.1.recv.get(from.0))?;
    Some((from.0, to.0))
}
