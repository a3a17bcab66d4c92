//! What the ranks' watch threads say to each other.

use std::sync::Arc;
use std::time::Duration;

use rankwise_check::trace::Position;
use rankwise_core::Error;
use serde::{Deserialize, Serialize};

/// The first frame on a link.
#[derive(Serialize, Deserialize)]
pub(crate) struct Introduction {
    pub(crate) secret: u128,
    pub(crate) rank: usize,
}

/// How a rank has gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Departure {
    /// It has closed all its communicators, perhaps after a failure, and had come so far on each.
    Left { cause: Option<Error>, positions: Vec<(Arc<str>, Position)> },
    /// It has died or frozen, at a point that nobody knows.
    Lost(Error),
}

/// What every rank gets to hear.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum News {
    Gone(usize, Departure),
    /// The rank has closed a communicator that has failed, and so will not shrink it.
    Withdrawn(usize, Arc<str>),
    /// The communicator has failed, after so many of its collectives had completed.
    Broken {
        comm: Arc<str>,
        cause: Error,
        completed: u64,
    },
}

/// A rank's part of a pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) pool: u64,
    pub(crate) rank: usize,
    /// Its ring, as a trace.
    pub(crate) record: String,
    /// The communicators that the record declares.
    pub(crate) comms: Vec<Arc<str>>,
    /// Those of them whose shrink would wait for it.
    pub(crate) holds: Vec<Arc<str>>,
    /// How long its oldest open call has waited.
    pub(crate) waited: Duration,
    /// That call's communicator, its collectives that are complete, and its time-out, once that has passed.
    pub(crate) overdue: Option<(Arc<str>, u64, Duration)>,
    /// The communicator that it is shrinking, and the failure of that.
    pub(crate) recovering: Option<(Arc<str>, Error)>,
}

/// What the members of a gather have given, with their world ranks.
pub(crate) type Parts = Arc<Vec<(usize, Vec<u8>)>>;

/// Calls that match each other: a communicator's collectives, or the transfers between two world ranks.
pub(crate) type Stream = (Arc<str>, Option<(usize, usize)>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Beat,
    News(News),
    /// To the root: pool the rings. Unless `needed`, only if a rank was waiting at the last pool.
    Ask {
        needed: bool,
    },
    /// From the root, to all.
    Pool(u64),
    /// To the root.
    Answer(Box<Answer>),
    /// A member's part of a gather, to its leader.
    Part {
        key: String,
        bytes: Vec<u8>,
    },
    /// All parts with their world ranks, from the leader.
    Parts {
        key: String,
        parts: Parts,
    },
    /// A party's next stamps in a stream, to its judge.
    Stamps {
        stream: Stream,
        parties: usize,
        stamps: Vec<[u64; 2]>,
    },
    /// So many calls of the stream agree, from its judge.
    Agreed {
        stream: Stream,
        calls: u64,
    },
}
