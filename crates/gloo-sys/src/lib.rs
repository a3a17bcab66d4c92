//! A small shim over Gloo's TCP transport and its collectives. Every C++ exception becomes an `Err`.
//!
//! Gloo aborts the process when a message is longer than its receive, so the callers of the `unsafe`
//! functions must know that the ranks agree.
#![allow(unsafe_code, missing_docs, clippy::missing_safety_doc, reason = "cxx generates the items")]

pub use cxx::{Exception, SharedPtr, UniquePtr};
pub use ffi::*;

/// Gathers one value from each rank, for [`Mesh::connect`].
pub struct Gather<'a>(pub &'a (dyn Fn(&[u8]) -> Result<Values, String> + 'a));

type Values = Vec<Vec<u8>>;

fn gather(with: &Gather<'_>, own: &[u8]) -> Result<Vec<Value>, String> {
    Ok(with.0(own)?.into_iter().map(|bytes| Value { bytes }).collect())
}

/// Combines `out = a op b` over a number of bytes, for [`Mesh::all_reduce`]. It must not panic.
pub struct Reducer<'a>(pub &'a (dyn Fn(*mut u8, *const u8, *const u8, usize) + 'a));

unsafe fn reduce(with: &Reducer<'_>, out: *mut u8, a: *const u8, b: *const u8, bytes: usize) {
    with.0(out, a, b, bytes);
}

#[cxx::bridge(namespace = "rankwise")]
mod ffi {
    /// One rank's part of a gather.
    struct Value {
        bytes: Vec<u8>,
    }

    /// A collective that only moves data.
    enum Move {
        Broadcast,
        AllGather,
        Gather,
        Scatter,
        AllToAll,
    }

    extern "Rust" {
        type Gather<'a>;
        type Reducer<'a>;
        fn gather(with: &Gather<'_>, own: &[u8]) -> Result<Vec<Value>>;
        unsafe fn reduce(with: &Reducer<'_>, out: *mut u8, a: *const u8, b: *const u8, bytes: usize);
    }

    unsafe extern "C++" {
        include!("shim.h");

        /// An interface, with the thread that serves its sockets.
        type Device;
        /// A connection to every other rank.
        type Mesh;
        /// Memory that can be sent from and received into.
        type Buffer;

        /// Opens the interface `name`, or if that is empty the one with `address`.
        fn open_device(name: &str, address: &str) -> Result<SharedPtr<Device>>;

        /// Its address, as text.
        fn ip_of(device: &Device) -> Result<String>;

        fn new_mesh(device: &Device, rank: i32, size: i32) -> Result<SharedPtr<Mesh>>;
        fn connect(self: &Mesh, with: &Gather<'_>) -> Result<()>;
        /// Makes all waits fail, now and later. Any thread may call it.
        fn interrupt(self: &Mesh);
        /// Resets the connections, which also ends a `connect` whose gather is done. Any thread may call it.
        fn disconnect(self: &Mesh);

        /// # Safety
        /// The spans have `bytes` bytes and are the same or apart. All ranks make the same call.
        unsafe fn all_reduce(
            self: &Mesh,
            input: *const u8,
            output: *mut u8,
            bytes: usize,
            element: usize,
            few_steps: bool,
            with: &Reducer<'_>,
        ) -> Result<()>;

        /// # Safety
        /// The spans are those of a call with blocks of `block` bytes, and null where this rank does not use
        /// them. All ranks make the same call.
        unsafe fn move_blocks(
            self: &Mesh,
            kind: Move,
            input: *const u8,
            output: *mut u8,
            block: usize,
            root: i32,
        ) -> Result<()>;

        /// # Safety
        /// The memory outlives the buffer.
        unsafe fn buffer(self: &Mesh, data: *mut u8, bytes: usize) -> Result<UniquePtr<Buffer>>;

        /// Starts to send the first `bytes` bytes.
        ///
        /// # Safety
        /// `peer` is another rank, whose next receive in `slot` is at least as long. Nothing writes the bytes
        /// until the send is complete.
        unsafe fn send(self: &Buffer, peer: i32, slot: u64, bytes: usize) -> Result<()>;

        /// Starts to receive.
        ///
        /// # Safety
        /// `peer` is another rank, whose next send in `slot` is no longer. Nothing uses the memory until the
        /// receive is complete.
        unsafe fn recv(self: &Buffer, peer: i32, slot: u64) -> Result<()>;

        fn wait_send(self: &Buffer) -> Result<()>;
        fn wait_recv(self: &Buffer) -> Result<()>;
    }
}

macro_rules! thread_safe {
    ($($ty:ty),*) => {$(
        // SAFETY: Gloo guards its state with mutexes, and so does the shim.
        unsafe impl Send for $ty {}
        // SAFETY: as above.
        unsafe impl Sync for $ty {}
    )*};
}

thread_safe!(Device, Mesh, Buffer);
