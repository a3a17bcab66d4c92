//! A call's buffers while it waits for the other ranks.
#![allow(unsafe_code)]

use std::sync::Arc;

use rankwise_core::{Call, Counts, Span};

/// Where the rank that completes a call finds one party's buffers.
pub(crate) struct Post {
    input: Span,
    output: Span,
    counts: Option<Arc<Counts>>,
    /// The input and then the output, if they are copies.
    copies: Vec<u8>,
}

impl Post {
    /// The call's own buffers.
    ///
    /// # Safety
    /// The post is not read after the borrow of `call` has ended.
    pub(crate) unsafe fn lend(call: &mut Call<'_>) -> Post {
        let (input, output) = call.spans();
        Post { input, output, counts: call.signature().counts.clone(), copies: Vec::new() }
    }

    /// Copies of the call's buffers, for a future that may be forgotten while it waits. They are in host
    /// memory or on a simulated device.
    pub(crate) fn copy(call: &Call<'_>) -> Post {
        let (input, output) = call.spans();
        let mut copies = vec![0; input.len + output.len];
        let all = Span::of_mut(&mut copies);
        // SAFETY: the input is borrowed through `call`, and `copies` has room.
        unsafe { std::ptr::copy_nonoverlapping(input.ptr, all.ptr, input.len) };
        let (input, output) = (all.slice(0..input.len), all.slice(input.len..all.len));
        Post { input, output, counts: call.signature().counts.clone(), copies }
    }

    /// Writes the result of a post that [`Post::copy`] made of `call` back to it.
    pub(crate) fn deliver(&self, call: &mut Call<'_>) {
        let output = call.spans().1;
        let result = &self.copies[self.input.len..];
        assert_eq!(result.len(), output.len);
        // SAFETY: the output is borrowed exclusively through `call`, and is as long as the result.
        unsafe { std::ptr::copy_nonoverlapping(result.as_ptr(), output.ptr, output.len) };
    }

    /// Valid to read while the post is.
    pub(crate) fn input(&self) -> Span {
        self.input
    }

    /// Valid to write while the post is.
    pub(crate) fn output(&self) -> Span {
        self.output
    }

    pub(crate) fn counts(&self) -> Option<&Counts> {
        self.counts.as_deref()
    }
}
