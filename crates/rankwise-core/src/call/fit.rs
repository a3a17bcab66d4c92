//! Checking a call's buffers against its signature.

use std::sync::Arc;

use bytemuck::Pod;

use super::Call;
use crate::buffer::Hold;
use crate::{Counts, DType, Loan, LoanMut, Op, Reason, Result, Span};

/// The buffers of a call that is yet to be checked.
pub(crate) struct Buffers<'a> {
    input: Span,
    output: Span,
    in_place: bool,
    dtype: DType,
    element: usize,
    holds: [Option<Box<dyn Hold + 'a>>; 2],
}

impl<'a> Buffers<'a> {
    #[inline]
    pub(crate) fn apart<T: Pod>(input: Loan<'a, T>, LoanMut(output): LoanMut<'a, T>) -> Self {
        let (dtype, element, holds) = (DType::of::<T>(), size_of::<T>(), [input.hold, output.hold]);
        Buffers { input: input.span, output: output.span, in_place: false, dtype, element, holds }
    }

    #[inline]
    pub(crate) fn read<T: Pod>(input: Loan<'a, T>) -> Self {
        Buffers::apart(input, LoanMut::from(&mut [][..]))
    }

    #[inline]
    pub(crate) fn in_place<T: Pod>(buffer: LoanMut<'a, T>) -> Self {
        let apart = Buffers::apart(Loan::from(&[][..]), buffer);
        Buffers { input: apart.output, in_place: true, ..apart }
    }

    #[inline]
    pub(crate) fn none() -> Self {
        Buffers::read::<u8>(Loan::from(&[][..]))
    }
}

/// How many blocks the input and the output of `op` hold; 0 where this rank does not use the buffer.
#[inline]
fn blocks(op: Op, is_root: bool, size: usize) -> (usize, usize) {
    let on_root = |blocks| if is_root { blocks } else { 0 };
    match op {
        Op::AllReduce => (1, 1),
        Op::Reduce => (1, on_root(1)),
        Op::Broadcast => (on_root(1), 1),
        Op::AllGather | Op::AllGatherV | Op::Split => (1, size),
        Op::ReduceScatter => (size, 1),
        Op::Gather => (1, on_root(size)),
        Op::Scatter => (on_root(size), 1),
        Op::AllToAll | Op::AllToAllV => (size, size),
        Op::Barrier => (0, 0),
        Op::Send => (1, 0),
        Op::Recv => (0, 1),
    }
}

/// `span`, if it has `wanted` bytes.
#[inline(always)]
fn sized(name: &str, span: Span, wanted: usize, element: usize, why: &str) -> Result<Span, Reason> {
    if span.len == wanted {
        return Ok(span);
    }
    let (has, wanted) = (span.len / element.max(1), wanted / element.max(1));
    Err(Reason::new(format!("the {name} has {has} elements, but needs {wanted}"), why))
}

impl<'a> Call<'a> {
    /// Takes the type and the count from `buffers`, and checks their lengths.
    #[inline(always)]
    pub(crate) fn fit(&mut self, buffers: Buffers<'a>, members: &[usize]) -> Result<(), Reason> {
        let Buffers { mut input, mut output, in_place, dtype, element, holds } = buffers;
        self.holds = holds;
        let (op, rank, size) = (self.signature.op, self.rank, self.size);
        let (inputs, outputs) = blocks(op, self.signature.root == rank, size);
        self.signature.dtype = dtype;
        if op.has_counts() {
            self.signature.validate(members)?;
            return self.fit_counts(input, output, element);
        }
        let by_member = !matches!(op, Op::AllReduce | Op::Reduce | Op::Broadcast | Op::Send | Op::Recv);
        let must_divide = (in_place && by_member) || op == Op::AllToAll;
        let block = match inputs {
            _ if must_divide => input.len / size,
            1 => input.len,
            _ => output.len,
        };
        self.signature.count = if dtype == DType::U8 { block } else { block / element };
        self.signature.validate(members)?;
        if must_divide && (block * size != input.len || block % element.max(1) != 0) {
            return Err(Reason::new(
                format!("{} elements do not make {size} equal blocks", input.len / element.max(1)),
                "the buffer holds one block for each member",
            ));
        }
        if in_place && by_member {
            let own = output.slice(rank * block..(rank + 1) * block);
            (input, output) =
                if matches!(op, Op::AllGather | Op::Gather) { (own, output) } else { (input, own) };
        }
        let why = match inputs == outputs {
            true => "input and output are equally long",
            false => "the longer buffer holds one block for each member, and the shorter holds one",
        };
        self.input = if inputs == 0 {
            Span::EMPTY
        } else {
            sized("input", input, block.saturating_mul(inputs), element, why)?
        };
        self.output = if outputs == 0 {
            Span::EMPTY
        } else {
            sized("output", output, block.saturating_mul(outputs), element, why)?
        };
        Ok(())
    }

    fn fit_counts(&mut self, input: Span, output: Span, element: usize) -> Result<(), Reason> {
        let counts = self.signature.counts.clone().unwrap_or_default();
        let bytes = |counts: &[usize]| {
            counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count)).saturating_mul(element)
        };
        let sent = if self.signature.op == Op::AllGatherV {
            &counts.recv[self.rank..=self.rank]
        } else {
            &counts.send
        };
        let why = "a buffer is as long as its counts add up to";
        self.input = sized("input", input, bytes(sent), element, why)?;
        self.output = sized("output", output, bytes(&counts.recv), element, why)?;
        if self.signature.dtype.size() != element {
            let scaled = |counts: &[usize]| counts.iter().map(|count| count * element).collect();
            self.signature.counts =
                Some(Arc::new(Counts { send: scaled(&counts.send), recv: scaled(&counts.recv) }));
        }
        Ok(())
    }
}
