//! Faults that a test injects.

use std::time::Duration;

/// What happens to a rank when it comes to a call: see [`Sim::inject`](crate::Sim::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The rank dies, as if its process were killed. This call and all later ones fail on it.
    Kill,
    /// The call fails, as if the backend had an error. The rank lives on.
    Fail,
    /// The rank comes to the call this much later, in virtual time.
    Stall(Duration),
    /// The rank comes to this call and to each later one this much later, in virtual time.
    Slow(Duration),
}
