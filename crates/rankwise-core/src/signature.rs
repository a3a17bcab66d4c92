//! What a call says, without its payload.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{DType, Reason, ReduceOp, printable};

/// The kind of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the method of `Comm` with the same name")]
pub enum Op {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllGatherV,
    Gather,
    Scatter,
    AllToAll,
    AllToAllV,
    Barrier,
    Split,
    Send,
    Recv,
}

impl Op {
    /// Whether this is a send or a receive, and so no collective.
    #[inline]
    pub fn is_transfer(self) -> bool {
        matches!(self, Op::Send | Op::Recv)
    }

    /// Whether the call has an operator.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Op::AllReduce | Op::Reduce | Op::ReduceScatter)
    }

    /// Whether the call has a root.
    #[inline]
    pub fn has_root(self) -> bool {
        matches!(self, Op::Reduce | Op::Broadcast | Op::Gather | Op::Scatter)
    }

    /// Whether the call has elements.
    pub fn has_data(self) -> bool {
        !matches!(self, Op::Barrier | Op::Split)
    }

    /// Whether the call has lists of counts, and not one count.
    pub fn has_counts(self) -> bool {
        matches!(self, Op::AllToAllV | Op::AllGatherV)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Where in a program a call was made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "Option<String>", from = "Option<String>")]
#[non_exhaustive]
pub enum Site {
    /// Not recorded.
    #[default]
    Unknown,
    /// A line of this program.
    Code(&'static Location<'static>),
    /// Text from a trace or from another process.
    Text(Arc<str>),
}

impl From<Site> for Option<String> {
    fn from(site: Site) -> Self {
        match site {
            Site::Unknown => None,
            Site::Code(at) => Some(format!("{}:{}", at.file(), at.line())),
            Site::Text(text) => Some(text.to_string()),
        }
    }
}

impl From<Option<String>> for Site {
    fn from(text: Option<String>) -> Self {
        text.map_or(Site::Unknown, |text| Site::Text(text.into()))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&Option::<String>::from(self.clone()).unwrap_or_default()))
    }
}

/// Element counts, one for each member.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Counts {
    /// What goes to each member. Empty for `all_gather_v`.
    pub send: Vec<usize>,
    /// What comes from each member.
    pub recv: Vec<usize>,
}

/// What a call says, without its payload. A field that `op` does not have keeps its value from
/// [`Signature::new`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Signature {
    /// The kind of call.
    pub op: Op,
    /// The element type.
    pub dtype: DType,
    /// The elements of one rank's block.
    pub count: usize,
    /// The operator.
    pub reduce: ReduceOp,
    /// The root, as a rank of the call's communicator.
    pub root: usize,
    /// The other side of a transfer, as a rank of the call's communicator.
    pub peer: usize,
    /// The counts of `all_to_all_v` and `all_gather_v`.
    pub counts: Option<Arc<Counts>>,
    /// The label. Two calls that both have one must agree on it.
    pub label: Option<Arc<str>>,
    /// The line that made the call.
    pub site: Site,
    /// The length of a collective's group: 1 for a call on its own.
    pub group: u32,
    /// Whether a transfer's group both sends to and receives from `peer`.
    pub two_way: bool,
    /// How many of this rank's collectives were refused before this one. Members must agree, or a rank
    /// that ignored an error would pair its next call with the others' earlier one.
    pub refused: u32,
}

impl Signature {
    /// A call of `op` with no elements, on its own.
    #[inline]
    pub fn new(op: Op) -> Signature {
        Signature {
            op,
            dtype: DType::U8,
            count: 0,
            reduce: ReduceOp::Sum,
            root: 0,
            peer: 0,
            counts: None,
            label: None,
            site: Site::Unknown,
            group: 1,
            two_way: false,
            refused: 0,
        }
    }

    /// Checks what one rank can know alone, on a communicator with these world ranks as `members`.
    #[inline]
    #[doc(hidden)]
    pub fn validate(&self, members: &[usize]) -> Result<(), Reason> {
        if self.root.max(self.peer) >= members.len() {
            return Err(self.no_member(members));
        }
        if self.reduce == ReduceOp::Avg && !self.dtype.is_float() {
            return Err(Reason::new("avg is not defined on integers", "use sum and divide, or a float type"));
        }
        self.counts.as_ref().map_or(Ok(()), |counts| self.validate_counts(counts, members.len()))
    }

    fn validate_counts(&self, counts: &Counts, size: usize) -> Result<(), Reason> {
        let send = (self.op == Op::AllToAllV).then_some(counts.send.len());
        match send.into_iter().chain([counts.recv.len()]).find(|&len| len != size) {
            None => Ok(()),
            Some(len) => Err(Reason::new(
                format!("a list of counts has length {len}, but there are {size} members"),
                "give one count for each member, with 0 where nothing moves",
            )),
        }
    }

    #[cold]
    fn no_member(&self, members: &[usize]) -> Reason {
        let (role, rank) = if self.op.is_transfer() { ("peer", self.peer) } else { ("root", self.root) };
        let hint = match members.iter().position(|&member| member == rank) {
            Some(here) => format!(
                "{rank} looks like a world rank, but a {role} is a rank of this communicator: \
                 world rank {rank} is rank {here} here"
            ),
            None => {
                format!("a {role} is a rank of this communicator, from 0 to {}", members.len().max(1) - 1)
            }
        };
        // `0 - 1` reads better as -1.
        Reason::new(format!("{role} {} is out of range for {} members", rank as isize, members.len()), hint)
    }

    /// Marks the transfers of one group that go both ways, and gives collectives their group's length.
    #[doc(hidden)]
    pub fn mark_group<T>(
        calls: &mut [T],
        signature: impl Fn(&mut T) -> &mut Signature,
    ) -> Result<(), Reason> {
        let len = calls.len();
        let mut ways: Vec<_> =
            calls.iter_mut().map(&signature).map(|call| (call.peer, call.op as u8)).collect();
        ways.sort_unstable();
        let transfers = calls.iter_mut().map(&signature).filter(|call| call.op.is_transfer()).count();
        for call in calls.iter_mut().map(&signature) {
            match transfers {
                0 => call.group = len as u32,
                _ if transfers < len => return Err(Reason::mixed_group()),
                _ => {
                    let has = |op: Op| ways.binary_search(&(call.peer, op as u8)).is_ok();
                    call.two_way = has(Op::Send) && has(Op::Recv);
                }
            }
        }
        Ok(())
    }

    /// The call as the cells of a report's row: operation, elements, details and site.
    #[doc(hidden)]
    pub fn cells(&self) -> [String; 4] {
        let list = |counts: &[usize]| {
            let shown: Vec<_> = counts.iter().take(8).map(usize::to_string).collect();
            format!("[{}{}]", shown.join(", "), if counts.len() > 8 { ", ..." } else { "" })
        };
        let data = match &self.counts {
            _ if !self.op.has_data() => String::new(),
            Some(counts) if self.op == Op::AllGatherV => format!("{}{}", self.dtype, list(&counts.recv)),
            Some(counts) => format!("{} send {} recv {}", self.dtype, list(&counts.send), list(&counts.recv)),
            None => format!("{}[{}]", self.dtype, self.count),
        };
        let details = [
            self.op.reduces().then(|| self.reduce.to_string()),
            self.op.has_root().then(|| format!("root {}", self.root as isize)),
            (self.op == Op::Send).then(|| format!("to {}", self.peer as isize)),
            (self.op == Op::Recv).then(|| format!("from {}", self.peer as isize)),
            self.label.as_ref().map(|label| format!("\"{}\"", printable(label))),
            (self.group > 1).then(|| format!("(group of {})", self.group)),
            self.two_way.then(|| "(grouped)".to_string()),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        [self.op.to_string(), data, details.join(" "), self.site.to_string()]
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells: Vec<_> = self.cells().into_iter().filter(|cell| !cell.is_empty()).collect();
        f.write_str(&cells.join("  "))
    }
}
