//! `rankwise bench`.

mod cell;
mod work;

use std::process::ExitCode;

use clap::ValueEnum;
use rankwise::{Backend, Comm, DType, Distance, Failure, ReduceOp, bf16, f16};
use serde::Serialize;
use serde::de::IntoDeserializer;
use work::Work;

use crate::Ranks;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Memory {
    /// `Comm::alloc`
    Alloc,
    /// Plain `Vec`s
    Vec,
    /// The communicator's GPU
    Device,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Method {
    /// The mean of calls back to back, as nccl-tests takes it
    Stream,
    /// The median of single calls, each on fresh input and after a barrier, on the slowest rank
    Single,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    ranks: Ranks,
    /// What to measure
    #[arg(default_value = "all_reduce")]
    works: Vec<Work>,
    /// The first size: the larger of a rank's input and output, in bytes, K, M or G
    #[arg(short = 'b', long, default_value = "64", value_parser = bytes)]
    minbytes: usize,
    /// The last size
    #[arg(short = 'e', long, default_value = "64M", value_parser = bytes)]
    maxbytes: usize,
    /// The factor from one size to the next
    #[arg(short = 'f', long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..))]
    stepfactor: u16,
    /// Add this from one size to the next instead
    #[arg(short = 'i', long, value_parser = bytes, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,
    /// The timed calls [default: 10 to 800, by size]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..))]
    iters: Option<u32>,
    /// The calls before those [default: a quarter as many]
    #[arg(short = 'w', long = "warmup_iters")]
    warmup_iters: Option<u32>,
    /// sum, prod, min, max or avg
    #[arg(short = 'o', long, default_value = "sum", value_parser = named::<ReduceOp>)]
    op: ReduceOp,
    /// i8, u8, i32, u32, i64, u64, f16, bf16, f32 or f64; or their names in nccl-tests
    #[arg(short = 'd', long, default_value = "f32", value_parser = dtype)]
    datatype: DType,
    /// The GPUs of each rank, which is always 1
    #[arg(short = 'g', long = "ngpus", value_parser = one_gpu)]
    _ngpus: Option<()>,
    /// The root
    #[arg(short = 'r', long, default_value_t = 0)]
    root: usize,
    /// 0 to leave the results unchecked
    #[arg(short = 'c', long, default_value_t = 1)]
    check: u8,
    /// Where the buffers are [default: device if there is one, or else alloc]
    #[arg(long)]
    memory: Option<Memory>,
    /// How to take the time
    #[arg(long, default_value = "stream")]
    method: Method,
    /// Start each call without blocking, and then wait for it
    #[arg(long)]
    non_blocking: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

fn bytes(text: &str) -> Result<usize, String> {
    let units = [(['K', 'k'], 10), (['M', 'm'], 20), (['G', 'g'], 30)];
    let (digits, shift) = units
        .into_iter()
        .find_map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)))
        .unwrap_or((text, 0));
    let size = digits.parse::<usize>().ok().and_then(|number| number.checked_mul(1 << shift));
    size.filter(|&size| size > 0)
        .ok_or_else(|| "a size is a positive whole number, perhaps with K, M or G".into())
}

fn one_gpu(count: &str) -> Result<(), &'static str> {
    (count == "1").then_some(()).ok_or("a rank has one GPU; for more, use --ranks")
}

fn named<T: for<'a> serde::Deserialize<'a>>(name: &str) -> Result<T, serde::de::value::Error> {
    T::deserialize(name.into_deserializer())
}

fn dtype(name: &str) -> Result<DType, serde::de::value::Error> {
    let spellings =
        [("bfloat", "bf"), ("uint", "u"), ("int", "i"), ("half", "f16"), ("float", "f32"), ("double", "f64")];
    named(&spellings.into_iter().fold(name.to_string(), |name, (theirs, ours)| name.replace(theirs, ours)))
}

/// One way of making one call at one size.
#[derive(Serialize)]
struct Figure {
    time_us: f64,
    algbw_gbps: f64,
    busbw_gbps: f64,
    /// On all ranks together, unless unchecked.
    wrong: Option<u64>,
}

#[derive(Serialize)]
struct Row {
    backend: Backend,
    method: Method,
    op: Work,
    ranks: usize,
    size: usize,
    count: usize,
    dtype: DType,
    reduce: Option<ReduceOp>,
    root: Option<usize>,
    memory: Memory,
    out_of_place: Option<Figure>,
    in_place: Option<Figure>,
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (reduce, root) = (
            self.reduce.map_or("none".into(), |op| op.to_string()),
            self.root.map_or(-1, |root| root as i64),
        );
        write!(f, "{:12}  {:12}  {:>6}  {reduce:>6}  {root:5}", self.size, self.count, self.dtype)?;
        [&self.out_of_place, &self.in_place].into_iter().try_for_each(|figure| match figure {
            None => write!(f, "  {:>10}  {0:>7}  {0:>7}  {0:>6}", "N/A"),
            Some(Figure { time_us, algbw_gbps, busbw_gbps, wrong }) => {
                write!(
                    f,
                    "  {time_us:10.2}  {algbw_gbps:7.2}  {busbw_gbps:7.2}  {:>6}",
                    wrong.map_or("N/A".into(), |wrong| wrong.to_string())
                )
            }
        })
    }
}

const HEADINGS: &str = "\
#                                                               out-of-place                            in-place
#       size         count    type   redop   root        time    algbw    busbw  #wrong        time    algbw    busbw  #wrong
#        (B)    (elements)                               (us)   (GB/s)   (GB/s)                (us)   (GB/s)   (GB/s)";

/// The backend that `init` has taken for `comm`.
fn backend_of(comm: &Comm) -> rankwise::Result<Backend> {
    let spans_hosts = (0..comm.size()).any(|peer| comm.distance(peer) == Distance::Remote);
    Ok(rankwise::foresee()?.unwrap_or(if spans_hosts { Backend::Gloo } else { Backend::Shm }))
}

fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

pub(crate) fn main(args: &Args) -> Result<ExitCode, Failure> {
    if args.minbytes > args.maxbytes {
        return Err(format!(
            "--minbytes is {}, which is more than --maxbytes, {}",
            args.minbytes, args.maxbytes
        )
        .into());
    }
    args.ranks.run(|comm| run(args, &comm))
}

fn run(args: &Args, comm: &Comm) -> Result<ExitCode, Failure> {
    let backend = backend_of(comm)?;
    let memory = args.memory.unwrap_or(if comm.device().is_some() { Memory::Device } else { Memory::Alloc });
    let next = |&size: &usize| {
        args.stepbytes.map_or(size.checked_mul(args.stepfactor.into()), |step| size.checked_add(step))
    };
    let mut wrong = 0;
    for &work in &args.works {
        if comm.rank() == 0 && !args.json {
            let (work, memory, method) = (name_of(work), name_of(memory), name_of(args.method));
            println!(
                "# {work}, backend {backend}, ranks {}, memory {memory}, method {method}\n{HEADINGS}",
                comm.size()
            );
        }
        let sizes =
            std::iter::successors(Some(args.minbytes), next).take_while(|&size| size <= args.maxbytes);
        for size in sizes.take(if work == Work::Barrier { 1 } else { usize::MAX }) {
            macro_rules! by_type {
                ($($dtype:ident $ty:ty),*) => {
                    match args.datatype {
                        $(DType::$dtype => cell::measure::<$ty>(args, (comm, backend), work, size, memory)?,)*
                        other => return Err(format!("{other} cannot be measured").into()),
                    }
                };
            }
            let Some(row) = by_type!(I8 i8, U8 u8, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16, Bf16 bf16, F32 f32, F64 f64)
            else {
                continue;
            };
            wrong += [&row.out_of_place, &row.in_place]
                .into_iter()
                .flatten()
                .filter_map(|figure| figure.wrong)
                .sum::<u64>();
            if comm.rank() == 0 {
                println!("{}", if args.json { serde_json::to_string(&row)? } else { row.to_string() });
            }
        }
    }
    comm.close()?;
    Ok(if wrong == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
