//! The shared-memory backend of rankwise, for the ranks of one Linux host.
//!
//! The words that the modules use:
//! - The *arena* is one anonymous, sparse file with a *region* for each rank. A rank maps its own region
//!   for writing and all others read-only, so it can harm nobody, whenever it wakes up.
//! - A *board* is what a rank keeps in its region for one communicator: flags and room for data.
//! - Data is *direct* if it lies in its owner's region, as that of `Comm::alloc` does, and peers read it
//!   where it is. Other data is *staged*: its owner copies it to its board, a cache-sized chunk at a time.
//! - In a *step*, every member posts on its board and then waits for the posts of all others.
#![cfg(target_os = "linux")]

mod arena;
mod board;
mod cache;
mod collectives;
mod connect;
mod doorbell;
mod group;
mod handover;
mod runs;
mod signal;
mod transfers;

pub use connect::Shm;
#[doc(hidden)]
pub use runs::FreeRuns;
