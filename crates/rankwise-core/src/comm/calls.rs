//! The table of calls. Each row makes the blocking, the grouped and the non-blocking method.

use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Comm, Group, Pending, Start};
use crate::call::Buffers;
use crate::{Buffer, BufferMut, Counts, Element, Op, ReduceOp, Result, Signature};

/// A row is `name<bound>(buffers; other arguments) = Op { fields of the signature } in layout`. A buffer is
/// `name: type parameter: trait`, followed by `mut` if the call writes it.
macro_rules! calls {
    ($(
        $(#[$doc:meta])*
        $name:ident<$bound:ident>($($buf:ident: $B:ident: $Trait:ident $($mut:ident)?),+; $($arg:ident: $ty:ty),*)
            = $op:ident { $($field:ident: $value:expr),* } in $layout:ident;
    )*) => {
        impl Comm {$(
            $(#[$doc])*
            #[track_caller]
            #[inline]
            pub fn $name<T: $bound>(&self, $($buf: &$($mut)? (impl $Trait<Elem = T> + ?Sized),)+ $($arg: $ty),*) -> Result<()> {
                let signature = Signature { $($field: $value,)* ..Signature::new(Op::$op) };
                self.run_one(signature, Buffers::$layout($(lend!($buf, self $($mut)?)),+), Location::caller())
            }
        )*}

        impl<'a> Group<'a> {$(
            #[doc = concat!("Adds [`Comm::", stringify!($name), "`] to the group.")]
            #[track_caller]
            pub fn $name<T: $bound>(&mut self, $($buf: &'a $($mut)? (impl $Trait<Elem = T> + ?Sized),)+ $($arg: $ty),*) {
                let signature = Signature { $($field: $value,)* ..Signature::new(Op::$op) };
                self.push(signature, Buffers::$layout($(lend!($buf, self.comm $($mut)?)),+), Location::caller());
            }
        )*}

        #[allow(unused_parens, clippy::double_parens, reason = "one buffer comes back alone, and two as a pair")]
        impl<'env> Start<'_, 'env> {$(
            #[doc = concat!("Starts [`Comm::", stringify!($name), "`].")]
            #[track_caller]
            pub fn $name<T: $bound, $($B: $Trait<Elem = T> + Send + 'env),+>(&self, $($buf: $B,)+ $($arg: $ty),*) -> Pending<($($B),+)> {
                let (signature, site) = (Signature { $($field: $value,)* ..Signature::new(Op::$op) }, Location::caller());
                self.group(($($buf),+), move |group, ($($buf),+)| {
                    group.push(signature, Buffers::$layout($(lend!($buf, group.comm $($mut)?)),+), site);
                })
            }
        )*}
    };
}

macro_rules! lend {
    ($buf:ident, $comm:ident $(.$field:ident)?) => {
        Buffer::lend(&*$buf, $comm$(.$field)?.lender())
    };
    ($buf:ident, $comm:ident $(.$field:ident)? mut) => {
        BufferMut::lend_mut($buf, $comm$(.$field)?.lender())
    };
}

fn counts(send: &[usize], recv: &[usize]) -> Option<Arc<Counts>> {
    Some(Arc::new(Counts { send: send.to_vec(), recv: recv.to_vec() }))
}

calls! {
    /// Combines every member's `input` with `op`, and writes the result to `output` on all of them.
    ///
    /// Every member must make this call, with the same element type, length and `op`.
    ///
    /// # Examples
    /// ```
    /// rankwise::testing::ranks(3, |comm| {
    ///     let mut sum = [0];
    ///     comm.all_reduce(&[comm.rank() as u32], &mut sum, rankwise::ReduceOp::Sum)?;
    ///     assert_eq!(sum, [0 + 1 + 2]);
    ///     Ok(())
    /// });
    /// ```
    all_reduce<Element>(input: I: Buffer, output: O: BufferMut mut; op: ReduceOp) = AllReduce { reduce: op } in apart;

    /// [`all_reduce`](Self::all_reduce) with `buf` as both input and output.
    all_reduce_in_place<Element>(buf: B: BufferMut mut; op: ReduceOp) = AllReduce { reduce: op } in in_place;

    /// Combines every member's `input` with `op`, and writes the result to `output` on `root`.
    ///
    /// Every member must make this call, with the same element type, length, `op` and `root`. The other
    /// members' `output` is not touched, and may be empty.
    reduce<Element>(input: I: Buffer, output: O: BufferMut mut; op: ReduceOp, root: usize)
        = Reduce { reduce: op, root: root } in apart;

    /// [`reduce`](Self::reduce) with `buf` as every member's input, and as the output on `root`.
    reduce_in_place<Element>(buf: B: BufferMut mut; op: ReduceOp, root: usize) = Reduce { reduce: op, root: root } in in_place;

    /// Combines every member's `input` with `op`, and writes block `r` of the result to `output` on rank `r`.
    ///
    /// Every member must make this call, with the same element type, length and `op`. `input` holds one
    /// block for each member, each as long as `output`.
    ///
    /// # Examples
    /// ```
    /// rankwise::testing::ranks(2, |comm| {
    ///     let mut share = [0];
    ///     comm.reduce_scatter(&[1, 10], &mut share, rankwise::ReduceOp::Sum)?;
    ///     assert_eq!(share[0], [2, 20][comm.rank()]);
    ///     Ok(())
    /// });
    /// ```
    reduce_scatter<Element>(input: I: Buffer, output: O: BufferMut mut; op: ReduceOp) = ReduceScatter { reduce: op } in apart;

    /// [`reduce_scatter`](Self::reduce_scatter) from `buf` into this rank's block of it. The other blocks
    /// keep their values.
    reduce_scatter_in_place<Element>(buf: B: BufferMut mut; op: ReduceOp) = ReduceScatter { reduce: op } in in_place;

    /// Overwrites `buf` on every member with the contents of `buf` on `root`.
    ///
    /// Every member must make this call, with the same element type, length and `root`.
    broadcast<Pod>(buf: B: BufferMut mut; root: usize) = Broadcast { root: root } in in_place;

    /// [`broadcast`](Self::broadcast) from `input` on `root` into every member's `output`. The other
    /// members' `input` is not read, and may be empty.
    broadcast_into<Pod>(input: I: Buffer, output: O: BufferMut mut; root: usize) = Broadcast { root: root } in apart;

    /// Writes the `input` of rank `r` to block `r` of `output`, on every member.
    ///
    /// Every member must make this call, with the same element type and length.
    all_gather<Pod>(input: I: Buffer, output: O: BufferMut mut;) = AllGather {} in apart;

    /// [`all_gather`](Self::all_gather) from this rank's block of `buf` into all of it.
    all_gather_in_place<Pod>(buf: B: BufferMut mut;) = AllGather {} in in_place;

    /// [`all_gather`](Self::all_gather) where rank `r` gives `counts[r]` elements.
    ///
    /// Every member must make this call, with the same element type and `counts`. The blocks of `output`
    /// follow each other without gaps.
    ///
    /// # Examples
    /// ```
    /// rankwise::testing::ranks(2, |comm| {
    ///     let (own, mut all) = (vec![comm.rank() as u8; 1 + comm.rank()], [0; 3]);
    ///     comm.all_gather_v(&own, &mut all, &[1, 2])?;
    ///     assert_eq!(all, [0, 1, 1]);
    ///     Ok(())
    /// });
    /// ```
    all_gather_v<Pod>(input: I: Buffer, output: O: BufferMut mut; counts: &[usize])
        = AllGatherV { counts: self::counts(&[], counts) } in apart;

    /// Writes the `input` of rank `r` to block `r` of `output` on `root`.
    ///
    /// Every member must make this call, with the same element type, length of `input` and `root`. The
    /// other members' `output` is not touched, and may be empty.
    gather<Pod>(input: I: Buffer, output: O: BufferMut mut; root: usize) = Gather { root: root } in apart;

    /// [`gather`](Self::gather) from this rank's block of `buf` into all of `buf` on `root`. On every member
    /// `buf` holds a block for each.
    gather_in_place<Pod>(buf: B: BufferMut mut; root: usize) = Gather { root: root } in in_place;

    /// Writes block `r` of `input` on `root` to `output` on rank `r`.
    ///
    /// Every member must make this call, with the same element type, length of `output` and `root`. The
    /// other members' `input` is not read, and may be empty.
    scatter<Pod>(input: I: Buffer, output: O: BufferMut mut; root: usize) = Scatter { root: root } in apart;

    /// [`scatter`](Self::scatter) from all of `buf` on `root` into this rank's block of `buf`. On every
    /// member `buf` holds a block for each.
    scatter_in_place<Pod>(buf: B: BufferMut mut; root: usize) = Scatter { root: root } in in_place;

    /// Writes block `j` of `input` on rank `i` to block `i` of `output` on rank `j`.
    ///
    /// Every member must make this call, with the same element type and length.
    all_to_all<Pod>(input: I: Buffer, output: O: BufferMut mut;) = AllToAll {} in apart;

    /// [`all_to_all`](Self::all_to_all) where `send_counts[r]` elements go to rank `r`, and `recv_counts[r]`
    /// come from it.
    ///
    /// Every member must make this call, with the same element type, and what one sends to another must be
    /// what that one receives from it. Blocks follow each other without gaps.
    all_to_all_v<Pod>(input: I: Buffer, output: O: BufferMut mut; send_counts: &[usize], recv_counts: &[usize])
        = AllToAllV { counts: counts(send_counts, recv_counts) } in apart;

    /// Sends `buf` to `peer`, and returns once that has come to receive it. A send to oneself is queued
    /// and returns at once.
    ///
    /// `peer` must [`recv`](Self::recv) the same element type and length. Transfers that depend on each
    /// other need [`send_recv`](Self::send_recv) or a [`group`](Self::group).
    send<Pod>(buf: B: Buffer; peer: usize) = Send { peer: peer } in read;

    /// Fills `buf` with the next message from `peer`.
    ///
    /// `peer` must [`send`](Self::send) the same element type and length.
    recv<Pod>(buf: B: BufferMut mut; peer: usize) = Recv { peer: peer } in in_place;
}

impl Comm {
    /// Returns once every member has made this call.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.run_one(Signature::new(Op::Barrier), Buffers::none(), Location::caller())
    }

    /// Sends `input` to `to` while it receives `output` from `from`: a [`group`](Self::group) of the two.
    #[track_caller]
    pub fn send_recv(
        &self,
        input: &(impl Buffer + ?Sized),
        to: usize,
        output: &mut (impl BufferMut + ?Sized),
        from: usize,
    ) -> Result<()> {
        let mut group = Group::new(self);
        group.send(input, to);
        group.recv(output, from);
        self.run_blocking(&mut group.finish()?)
    }

    /// Runs the calls that `calls` adds to a [`Group`]: only transfers, which progress together, or only
    /// collectives, which run in order.
    ///
    /// Two ranks that exchange both ways must both group it, or neither. Members must group their
    /// collectives alike.
    ///
    /// # Examples
    /// ```
    /// rankwise::testing::ranks(2, |comm| {
    ///     let (other, mut theirs) = (1 - comm.rank(), [0]);
    ///     let own = [comm.rank() as u64];
    ///     comm.group(|group| {
    ///         group.send(&own, other);
    ///         group.recv(&mut theirs, other);
    ///     })?;
    ///     assert_eq!(theirs, [other as u64]);
    ///     Ok(())
    /// });
    /// ```
    pub fn group<'a>(&'a self, calls: impl FnOnce(&mut Group<'a>)) -> Result<()> {
        let mut group = Group::new(self);
        calls(&mut group);
        self.run_blocking(&mut group.finish()?)
    }
}

impl Group<'_> {
    /// Adds [`Comm::barrier`] to the group.
    #[track_caller]
    pub fn barrier(&mut self) {
        self.push(Signature::new(Op::Barrier), Buffers::none(), Location::caller());
    }
}

impl<'env> Start<'_, 'env> {
    /// Starts [`Comm::barrier`].
    #[track_caller]
    pub fn barrier(&self) -> Pending<()> {
        let site = Location::caller();
        self.group((), move |group, ()| group.push(Signature::new(Op::Barrier), Buffers::none(), site))
    }

    /// Starts [`Comm::send_recv`].
    #[track_caller]
    pub fn send_recv<I: Buffer + Send + 'env, O: BufferMut + Send + 'env>(
        &self,
        input: I,
        to: usize,
        output: O,
        from: usize,
    ) -> Pending<(I, O)> {
        let site = Location::caller();
        self.group((input, output), move |group, (input, output)| {
            group.site = Some(site);
            group.send(input, to);
            group.recv(output, from);
        })
    }
}
