//! A call as the vendor's functions.

use std::ffi::{c_int, c_void};

use nccl_sys::{self as sys, Comm, Functions, SUCCESS, Status};
use rankwise_core::{DType, Error, Op, ReduceOp, Result, Signature, Span};

use crate::Handle;

pub(crate) fn type_code(dtype: DType) -> Result<c_int> {
    Ok(match dtype {
        DType::I8 => sys::INT8,
        DType::U8 => sys::UINT8,
        DType::I32 => sys::INT32,
        DType::U32 => sys::UINT32,
        DType::I64 => sys::INT64,
        DType::U64 => sys::UINT64,
        DType::F16 => sys::FLOAT16,
        DType::Bf16 => sys::BFLOAT16,
        DType::F32 => sys::FLOAT32,
        DType::F64 => sys::FLOAT64,
        other => return Err(Error::Unsupported(format!("GPUs have no {other}"))),
    })
}

pub(crate) fn op_code(op: ReduceOp) -> c_int {
    match op {
        ReduceOp::Sum => sys::SUM,
        ReduceOp::Prod => sys::PROD,
        ReduceOp::Min => sys::MIN,
        ReduceOp::Max => sys::MAX,
        ReduceOp::Avg => sys::AVG,
    }
}

/// Whether the library has a function of its own for `op`.
pub(crate) fn is_native(nccl: &Functions, op: Op) -> bool {
    match op {
        Op::AllToAll => nccl.AlltoAll.is_some(),
        Op::Gather => nccl.Gather.is_some(),
        Op::Scatter => nccl.Scatter.is_some(),
        _ => op.reduces() || matches!(op, Op::Broadcast | Op::AllGather | Op::Split),
    }
}

/// Launches a collective that [`is_native`], with the codes of its type and its operator.
///
/// # Safety
/// `comm` is alive, and the spans are the call's, in memory of its device.
#[inline]
pub(crate) unsafe fn collective(
    nccl: &Functions,
    comm: Comm,
    Handle(stream): Handle,
    call: &Signature,
    (dtype, op): (c_int, c_int),
    (input, output): (Span, Span),
) -> Status {
    // A buffer that this rank does not use must still be one that the library accepts.
    let either =
        |first: Span, second: Span| if first.len > 0 { first.ptr } else { second.ptr }.cast::<c_void>();
    let (from, to, count, root) =
        (either(input, output), either(output, input), call.count, call.root as c_int);
    // SAFETY: by the caller's promise; in place, the spans lie as the library wants them.
    unsafe {
        match (call.op, nccl.AlltoAll, nccl.Gather, nccl.Scatter) {
            (Op::AllReduce, ..) => (nccl.AllReduce)(from, to, count, dtype, op, comm, stream),
            (Op::Reduce, ..) => (nccl.Reduce)(from, to, count, dtype, op, root, comm, stream),
            (Op::ReduceScatter, ..) => (nccl.ReduceScatter)(from, to, count, dtype, op, comm, stream),
            (Op::Broadcast, ..) => (nccl.Broadcast)(from, to, count, dtype, root, comm, stream),
            (Op::AllGather | Op::Split, ..) => (nccl.AllGather)(from, to, count, dtype, comm, stream),
            (Op::AllToAll, Some(all_to_all), ..) => all_to_all(from, to, count, dtype, comm, stream),
            (Op::Gather, _, Some(gather), _) => gather(from, to, count, dtype, root, comm, stream),
            (Op::Scatter, .., Some(scatter)) => scatter(from, to, count, dtype, root, comm, stream),
            _ => sys::INVALID_USAGE,
        }
    }
}

/// Launches sends and receives as one group.
///
/// # Safety
/// `comm` is alive, the peers are other members, and the spans are in memory of its device.
pub(crate) unsafe fn transfers(
    nccl: &Functions,
    comm: Comm,
    Handle(stream): Handle,
    transfers: &[(Op, usize, Span)],
) -> Status {
    let is_fault = |status: &Status| ![SUCCESS, sys::IN_PROGRESS].contains(status);
    // SAFETY: by the caller's promise. The group is ended even after a fault, since its state is the thread's.
    unsafe {
        let started = (nccl.GroupStart)();
        let mut statuses = transfers.iter().map(|&(op, peer, span)| match op {
            Op::Send => (nccl.Send)(span.ptr.cast(), span.len, sys::UINT8, peer as c_int, comm, stream),
            _ => (nccl.Recv)(span.ptr.cast(), span.len, sys::UINT8, peer as c_int, comm, stream),
        });
        let fault = Some(started).filter(is_fault).or_else(|| statuses.find(is_fault));
        fault.unwrap_or((nccl.GroupEnd)())
    }
}
