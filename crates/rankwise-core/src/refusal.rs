//! Calls that are wrong in themselves.

use serde::{Deserialize, Serialize};

use crate::{Identity, Signature, printable};

/// Why a call is wrong whatever the other ranks do.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reason {
    /// What is wrong.
    pub cause: String,
    /// What to do about it.
    pub hint: String,
}

impl Reason {
    /// A reason from its two texts.
    #[cold]
    pub fn new(cause: impl Into<String>, hint: impl Into<String>) -> Reason {
        Reason { cause: cause.into(), hint: hint.into() }
    }

    /// A group holds both transfers and collectives.
    pub(crate) fn mixed_group() -> Reason {
        Reason::new("a group mixes transfers and collectives", "put the collectives in a group of their own")
    }

    /// Memory is of a kind that can be mapped, but not this memory or not on this backend.
    #[doc(hidden)]
    pub fn unexportable() -> Reason {
        Reason::new(
            "this memory cannot be exported here",
            "use Comm::alloc_shareable or send; or Comm::alloc, unless RANKWISE_SHM is 0 or a GPU job spans hosts",
        )
    }

    /// A rank has finished with a message to itself still queued.
    #[doc(hidden)]
    pub fn leak() -> Reason {
        Reason::new(
            "never received what it sent to itself",
            "a send to oneself waits in a queue; receive it, or leave the send out",
        )
    }

    /// A rank receives from itself and has sent nothing.
    #[doc(hidden)]
    pub fn nothing_queued() -> Reason {
        Reason::new(
            "a rank receives from itself, but has sent itself nothing",
            "send first, or group both calls",
        )
    }
}

/// A call that [`Comm`](crate::Comm) did not pass on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Refusal {
    /// The call, as far as it could be made out.
    pub call: Signature,
    /// Why it was refused.
    pub reason: Reason,
}

impl Refusal {
    /// Whether the call's line in a trace would be invalid too. A trace knows nothing of buffers.
    #[doc(hidden)]
    pub fn shows_in_a_trace(&self, identity: &Identity) -> bool {
        self.call.validate(identity.members()).is_err() || self.reason == Reason::nothing_queued()
    }

    /// The text of the error that the caller gets.
    pub fn message(&self, identity: &Identity) -> String {
        let Refusal { call, reason: Reason { cause, hint } } = self;
        let (name, rank) = (printable(identity.name()), identity.world_rank());
        format!("{cause}, on \"{name}\"\n  rank {rank}  {call}\nhint: {hint}")
    }
}
