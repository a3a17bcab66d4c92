//! Who am I, and where are the others: launchers' variables, stores, and the meeting that starts a job.
//!
//! [`Place::detect`] reads what a launcher has set. [`meet`] brings the ranks together at rank 0, and leaves
//! each with the address of every other. [`Launch`] is the launcher behind `rankwise run`.

#[cfg(target_os = "linux")]
mod blame;
#[cfg(target_os = "linux")]
mod hub;
#[cfg(target_os = "linux")]
mod launch;
#[cfg(target_os = "linux")]
mod meet;
mod place;
mod store;
mod torch_store;
pub mod wire;

#[cfg(target_os = "linux")]
pub use blame::blame;
#[cfg(target_os = "linux")]
pub use hub::{Address, Hub, HubEvent, HubWaker, LinkId, same_user};
#[cfg(target_os = "linux")]
pub use launch::{Ending, Launch, Signals, Stream};
#[cfg(target_os = "linux")]
pub use meet::{Contact, Lobby, Roster, meet};
pub use place::{Launcher, Place};
pub use store::{MemoryStore, Store};

/// The variable that our launcher sets, to the name of its socket.
pub const LAUNCHER: &str = "RANKWISE_LAUNCHER";

/// 128 random bits, for names and secrets that others must not guess.
pub fn random() -> rankwise_core::Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| {
        rankwise_core::Error::Setup(format!("the system gives no random numbers: {error}"))
    })?;
    Ok(u128::from_le_bytes(bytes))
}
