//! NCCL and RCCL, with their quirks: a failed call hangs until it is aborted, a mean multiplies first, and
//! with `NCCL_COMM_BLOCKING=0` calls return before they are through.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use nccl_sys::{self as sys, Config, UniqueId};
use parking_lot::Mutex;
use rankwise_core::{Comm, Element, ReduceOp, Result, bf16, f16};
use rankwise_sim::Sim;

use crate::device::{Stream, current, owner};
use crate::export;

struct Rank {
    comm: Comm,
    device: i32,
    aborted: OnceLock<()>,
    /// How often it has yet to say that it is in progress.
    busy: AtomicU32,
    factors: Mutex<Vec<(i32, u16)>>,
}

type Handle = *mut Arc<Rank>;

/// The ranks that have not joined yet, by their job's id.
static JOBS: Mutex<BTreeMap<[u8; 128], Vec<Option<Comm>>>> = Mutex::new(BTreeMap::new());

/// Whether it is a send, its peer, its address and its bytes.
type Transfer = (bool, usize, usize, usize);

type Grouped = (Handle, *const Stream, Transfer);

thread_local! {
    static GROUP: RefCell<Option<Vec<Grouped>>> = const { RefCell::new(None) };
}

fn size_of_type(dtype: i32) -> usize {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2][dtype as usize]
}

impl Rank {
    fn open(comm: Comm) -> Handle {
        Box::into_raw(Box::new(Arc::new(Rank {
            comm,
            device: current(),
            aborted: OnceLock::new(),
            busy: 0.into(),
            factors: Mutex::default(),
        })))
    }

    fn status(&self) -> i32 {
        let polls = if std::env::var("NCCL_COMM_BLOCKING").as_deref() == Ok("0") { 2 } else { 0 };
        assert_eq!(self.busy.swap(polls, SeqCst), 0, "a call was made while another was in progress");
        if polls > 0 { sys::IN_PROGRESS } else { sys::SUCCESS }
    }

    fn bytes(&self, address: usize, len: usize) -> &'static mut [u8] {
        assert_eq!(
            owner(address, len),
            Some(self.device),
            "a buffer is not in the memory of the communicator's device"
        );
        // SAFETY: the memory is allocated, and only this stream's thread uses it now.
        unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }
    }

    fn launch(
        self: &Arc<Self>,
        stream: &Stream,
        kernel: impl Fn(&Rank) -> Result<()> + Send + Sync + 'static,
    ) -> i32 {
        assert!(
            stream.device == self.device && GROUP.with_borrow(Option::is_none),
            "a launch is on another device, or inside a group"
        );
        let rank = self.clone();
        stream.push(move || kernel(&rank).unwrap_or_else(|_| *rank.aborted.wait()));
        self.status()
    }

    /// Launches a collective whose buffers have so many bytes on this rank.
    fn moves(
        self: &Arc<Self>,
        stream: &Stream,
        from: (usize, usize),
        to: (usize, usize),
        call: impl Fn(&Comm, &[u8], &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> i32 {
        assert!(from.1 + to.1 > 0, "an empty collective is dropped, and so is no use");
        self.launch(stream, move |rank| {
            let [from, to] =
                [from, to].map(|(address, len)| if len == 0 { &mut [] } else { rank.bytes(address, len) });
            call(&rank.comm, &Vec::from(from), to)
        })
    }

    fn on_root(&self, root: i32, bytes: usize) -> usize {
        assert!((0..self.comm.size() as i32).contains(&root), "a root is out of range");
        if self.comm.rank() == root as usize { bytes } else { 0 }
    }
}

#[derive(Clone, Copy)]
enum Reduction {
    All,
    To(usize),
    Scatter,
}

fn reduce<T: Element>(
    comm: &Comm,
    kind: Reduction,
    op: ReduceOp,
    input: &[u8],
    output: &mut [u8],
    scale: impl Fn(T) -> T,
) -> Result<()> {
    let input: Vec<T> = bytemuck::pod_collect_to_vec(input).into_iter().map(scale).collect();
    let output = if output.is_empty() { &mut [] } else { bytemuck::cast_slice_mut::<u8, T>(output) };
    match kind {
        Reduction::All => comm.all_reduce(&input, output, op),
        Reduction::To(root) => comm.reduce(&input, output, op, root),
        Reduction::Scatter => comm.reduce_scatter(&input, output, op),
    }
}

fn reduces(
    rank: &Arc<Rank>,
    stream: &Stream,
    kind: Reduction,
    (from, to): ((usize, usize), (usize, usize)),
    dtype: i32,
    code: i32,
) -> i32 {
    let made = usize::try_from(code - 5)
        .ok()
        .map(|index| rank.factors.lock()[index])
        .inspect(|(made_for, _)| assert_eq!(*made_for, dtype));
    let op = [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Max, ReduceOp::Min]
        .get(code as usize)
        .copied()
        .unwrap_or(ReduceOp::Sum);
    let share = if code == sys::AVG { 1.0 / rank.comm.size() as f64 } else { 1.0 };
    rank.moves(stream, from, to, move |comm, input, output| {
        macro_rules! by_type {
            ($($int:ident $ty:ty),*; $($float:ident $factor:expr),*) => {
                match dtype {
                    $(sys::$int if code < sys::AVG => reduce::<$ty>(comm, kind, op, input, output, |value| value),)*
                    $(sys::$float => reduce(comm, kind, op, input, output, |value| std::ops::Mul::mul(same(value, $factor), $factor)),)*
                    _ => panic!("there is no such type, or no such operator for it"),
                }
            };
        }
        by_type!(INT8 i8, UINT8 u8, INT32 i32, UINT32 u32, INT64 i64, UINT64 u64;
            FLOAT16 made.map_or(f16::from_f64(share), |(_, bits)| f16::from_bits(bits)),
            BFLOAT16 made.map_or(bf16::from_f64(share), |(_, bits)| bf16::from_bits(bits)), FLOAT32 share as f32, FLOAT64 share)
    })
}

/// `value`, with the type of `_like`.
fn same<T>(value: T, _like: T) -> T {
    value
}

fn add_to_group(handle: Handle, stream: *const Stream, transfer: Transfer) {
    GROUP.with_borrow_mut(|group| {
        group.as_mut().expect("a transfer is outside a group").push((handle, stream, transfer))
    });
}

export! {
    fn ncclGetVersion(version: &mut i32) { *version = if cfg!(feature = "oldest") { sys::OLDEST } else { 22809 } }
    fn ncclGetErrorString() -> *const c_char { c"invalid usage".as_ptr() }
    fn ncclGetLastError() -> *const c_char { c"the stand-in was told to fail".as_ptr() }
    fn ncclGetUniqueId(id: &mut UniqueId) {
        static JOBS: AtomicU64 = AtomicU64::new(1);
        id.0[120..].copy_from_slice(&JOBS.fetch_add(1, SeqCst).to_le_bytes())
    }
    fn ncclCommInitRankConfig(handle: &mut Handle, size: i32, id: UniqueId, rank: i32, config: &Config) -> i32 {
        assert!(config.magic == 0xcafe_beef && config.size == 48 && id.0 != [0; 128], "a configuration or an id is malformed");
        // Jobs of these sizes let the tests see a start that fails, and one that hangs.
        match size {
            9 => return sys::INVALID_USAGE,
            10 => *OnceLock::<()>::new().wait(),
            _ => {}
        }
        let comm = JOBS.lock().entry(id.0).or_insert_with(|| Sim::new(size as usize).comms().into_iter().map(Some).collect())[rank as usize].take();
        *handle = Rank::open(comm.expect("a rank has joined twice"));
        let rank = &**handle;
        rank.comm.barrier().map_or(sys::INVALID_USAGE, |()| rank.status())
    }
    #[cfg(not(feature = "oldest"))]
    fn ncclCommSplit(parent: &Arc<Rank>, color: i32, key: i32, child: &mut Handle) -> i32 {
        let Ok(comm) = parent.comm.split(color.try_into().ok(), key as usize) else { return sys::INVALID_USAGE };
        *child = comm.map_or(std::ptr::null_mut(), Rank::open);
        parent.status()
    }
    fn ncclCommGetAsyncError(rank: &Arc<Rank>, status: &mut i32) {
        *status = if rank.busy.fetch_update(SeqCst, SeqCst, |polls| polls.checked_sub(1)).is_ok() { sys::IN_PROGRESS } else { sys::SUCCESS }
    }
    fn ncclCommFinalize(rank: &Arc<Rank>) -> i32 { rank.status() }
    fn ncclCommDestroy(handle: Handle) { drop(Box::from_raw(handle)) }
    fn ncclCommAbort(handle: Handle) {
        let rank = Box::from_raw(handle);
        rank.comm.abort("ncclCommAbort");
        rank.aborted.get_or_init(|| ())
    }
    fn ncclRedOpCreatePreMulSum(op: &mut i32, factor: &u16, dtype: i32, residence: i32, rank: &Arc<Rank>) {
        assert!(residence == sys::SCALAR_HOST_IMMEDIATE && size_of_type(dtype) == 2);
        let mut factors = rank.factors.lock();
        *op = 5 + factors.len() as i32;
        factors.push((dtype, *factor))
    }

    fn ncclAllReduce(from: usize, to: usize, count: usize, dtype: i32, op: i32, rank: &Arc<Rank>, stream: &Stream) -> i32 {
        let block = count * size_of_type(dtype);
        reduces(rank, stream, Reduction::All, ((from, block), (to, block)), dtype, op)
    }
    fn ncclReduce(from: usize, to: usize, count: usize, dtype: i32, op: i32, root: i32, rank: &Arc<Rank>, stream: &Stream) -> i32 {
        let block = count * size_of_type(dtype);
        reduces(rank, stream, Reduction::To(root as usize), ((from, block), (to, rank.on_root(root, block))), dtype, op)
    }
    fn ncclReduceScatter(from: usize, to: usize, count: usize, dtype: i32, op: i32, rank: &Arc<Rank>, stream: &Stream) -> i32 {
        let block = count * size_of_type(dtype);
        reduces(rank, stream, Reduction::Scatter, ((from, block * rank.comm.size()), (to, block)), dtype, op)
    }
    fn ncclBroadcast(from: usize, to: usize, count: usize, dtype: i32, root: i32, rank: &Arc<Rank>, stream: &Stream) -> i32 {
        let block = count * size_of_type(dtype);
        rank.moves(stream, (from, rank.on_root(root, block)), (to, block), move |comm, from, to| comm.broadcast_into(from, to, root as usize))
    }
    fn ncclAllGather(from: usize, to: usize, count: usize, dtype: i32, rank: &Arc<Rank>, stream: &Stream) -> i32 {
        let block = count * size_of_type(dtype);
        rank.moves(stream, (from, block), (to, block * rank.comm.size()), |comm, from, to| comm.all_gather(from, to))
    }
    #[cfg(not(feature = "oldest"))]
    fn ncclAlltoAll(from: usize, to: usize, count: usize, dtype: i32, rank: &Arc<Rank>, stream: &Stream) -> i32 {
        let all = count * size_of_type(dtype) * rank.comm.size();
        assert_ne!(from, to, "all-to-all has no form in place");
        rank.moves(stream, (from, all), (to, all), |comm, from, to| comm.all_to_all(from, to))
    }
    #[cfg(not(feature = "oldest"))]
    fn ncclGather(from: usize, to: usize, count: usize, dtype: i32, root: i32, rank: &Arc<Rank>, stream: &Stream) -> i32 {
        let block = count * size_of_type(dtype);
        rank.moves(stream, (from, block), (to, rank.on_root(root, block * rank.comm.size())), move |comm, from, to| comm.gather(from, to, root as usize))
    }
    #[cfg(not(feature = "oldest"))]
    fn ncclScatter(from: usize, to: usize, count: usize, dtype: i32, root: i32, rank: &Arc<Rank>, stream: &Stream) -> i32 {
        let block = count * size_of_type(dtype);
        rank.moves(stream, (from, rank.on_root(root, block * rank.comm.size())), (to, block), move |comm, from, to| comm.scatter(from, to, root as usize))
    }

    fn ncclGroupStart() { assert!(GROUP.replace(Some(Vec::new())).is_none(), "a group was left open") }
    fn ncclSend(from: usize, count: usize, dtype: i32, peer: i32, rank: Handle, stream: *const Stream) {
        add_to_group(rank, stream, (true, peer as usize, from, count * size_of_type(dtype)))
    }
    fn ncclRecv(to: usize, count: usize, dtype: i32, peer: i32, rank: Handle, stream: *const Stream) {
        add_to_group(rank, stream, (false, peer as usize, to, count * size_of_type(dtype)))
    }
    fn ncclGroupEnd() -> i32 {
        let group = GROUP.take().expect("no group was started");
        let Some(&(rank, stream, _)) = group.first() else { return sys::SUCCESS };
        let rank = &*rank;
        let transfers: Vec<_> = group.iter().map(|&(.., transfer)| transfer).collect();
        assert!(transfers.iter().all(|transfer| transfer.1 != rank.comm.rank()), "a send to oneself has reached the library");
        rank.launch(&*stream, move |rank| {
            rank.comm.group(|group| {
                for &(sends, peer, address, len) in &transfers {
                    if sends { group.send(rank.bytes(address, len), peer) } else { group.recv(rank.bytes(address, len), peer) }
                }
            })
        })
    }
}
