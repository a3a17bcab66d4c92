//! Writing traces.

use rankwise_core::{DType, Identity, Op, ReduceOp, Signature, Site};
use serde::Serialize;

use super::{Position, VERSION};

macro_rules! line {
    ($($field:ident: $ty:ty),*) => {
        #[derive(Default, Serialize)]
        struct Line<'a> {
            $(#[serde(skip_serializing_if = "Option::is_none")] $field: Option<$ty>,)*
            #[serde(flatten)]
            position: Option<&'a Position>,
        }
    };
}

line!(
    rankwise_trace: u64, size: usize, rank: usize, comm: &'a str, members: &'a [usize], mark: &'a str,
    op: Kind, calls: Vec<Line<'a>>, dtype: DType, count: usize, counts: &'a [usize], send_counts: &'a [usize],
    recv_counts: &'a [usize], reduce: ReduceOp, root: usize, peer: usize, label: &'a str, refused: u32, in_group: u32,
    site: &'a Site
);

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Group,
    #[serde(untagged)]
    Call(Op),
}

impl<'a> Line<'a> {
    fn of(call: &'a Signature) -> Line<'a> {
        let (op, counts) = (call.op, call.counts.as_deref());
        let lists = |wanted| counts.filter(|_| op == wanted);
        Line {
            op: Some(Kind::Call(op)),
            dtype: op.has_data().then_some(call.dtype),
            count: (op.has_data() && !op.has_counts()).then_some(call.count),
            counts: lists(Op::AllGatherV).map(|counts| &counts.recv[..]),
            send_counts: lists(Op::AllToAllV).map(|counts| &counts.send[..]),
            recv_counts: lists(Op::AllToAllV).map(|counts| &counts.recv[..]),
            reduce: op.reduces().then_some(call.reduce),
            root: op.has_root().then_some(call.root),
            peer: op.is_transfer().then_some(call.peer),
            label: call.label.as_deref(),
            refused: (call.refused > 0).then_some(call.refused),
            site: (call.site != Site::Unknown).then_some(&call.site),
            ..Line::default()
        }
    }

    fn by(self, rank: usize, comm: &'a str) -> Line<'a> {
        Line { rank: Some(rank), comm: Some(comm).filter(|&name| name != "world"), ..self }
    }
}

/// Makes the lines of a trace.
#[derive(Clone, Debug, Default)]
pub struct Writer(Vec<u8>);

impl Writer {
    /// A trace of `size` ranks that has its header.
    pub fn new(size: usize) -> Writer {
        let mut writer = Writer::default();
        writer.line(&Line { rankwise_trace: Some(VERSION), size: Some(size), ..Line::default() });
        writer
    }

    fn line(&mut self, line: &Line<'_>) {
        serde_json::to_writer(&mut self.0, line).expect("a line is plain data, and memory takes all");
        self.0.push(b'\n');
    }

    /// Declares the communicator of `member`, unless it is the world.
    pub fn declare(&mut self, member: &Identity) {
        if &**member.name() != "world" {
            self.line(&Line {
                comm: Some(member.name()),
                members: Some(member.members()),
                ..Line::default()
            });
        }
    }

    /// Adds a call, or a group if there is not exactly one.
    pub fn calls<'a>(&mut self, caller: &'a Identity, calls: impl IntoIterator<Item = &'a Signature>) {
        let line = match calls.into_iter().collect::<Vec<_>>()[..] {
            [call] => Line { in_group: (call.group > 1).then_some(call.group), ..Line::of(call) },
            ref calls => Line {
                op: Some(Kind::Group),
                calls: Some(calls.iter().map(|call| Line::of(call)).collect()),
                ..Line::default()
            },
        };
        self.line(&line.by(caller.world_rank(), caller.name()));
    }

    /// Says that the record of the world rank `rank` may stop before the rank does, or that it has not.
    pub fn open(&mut self, rank: usize, open: bool) {
        self.line(&Line {
            rank: Some(rank),
            mark: Some(if open { "open" } else { "end" }),
            ..Line::default()
        });
    }

    /// Says that `member` has closed its communicator.
    pub fn close(&mut self, member: &Identity) {
        self.line(&Line { mark: Some("close"), ..Line::default() }.by(member.world_rank(), member.name()));
    }

    /// Says how many calls the world rank `rank` has completed on the communicator `comm`, up to this line.
    pub fn position(&mut self, rank: usize, comm: &str, position: &Position) {
        self.line(
            &Line { mark: Some("position"), position: Some(position), ..Line::default() }.by(rank, comm),
        );
    }

    /// The lines made since the last call of this.
    pub fn take(&mut self) -> String {
        String::from_utf8(std::mem::take(&mut self.0)).expect("JSON is UTF-8")
    }
}
