//! Errors.

use std::fmt;
use std::panic::Location;

/// The result of a rankwise call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The text says which rank, which call, where, and what to do. `Debug` prints the
/// same text, so the error reads as well from `main` or `unwrap`.
///
/// After `Invalid` and `Unsupported` nothing has moved. After any other error from a call, the
/// communicator fails fast.
#[derive(Clone, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The call's own arguments are wrong.
    #[error("invalid: {0}")]
    Invalid(String),
    /// This backend cannot do what was asked.
    #[error("unsupported: {0}")]
    Unsupported(String),
    /// Ranks disagree on a call.
    #[error("mismatch: {0}")]
    Mismatch(String),
    /// The call can never complete.
    #[error("deadlock: {0}")]
    Deadlock(String),
    /// A message to oneself was never received.
    #[error("leak: {0}")]
    Leak(String),
    /// A rank panicked, died, aborted or returned an error.
    #[error("failed: {message}")]
    #[non_exhaustive]
    Failed {
        /// The world rank of the first cause.
        rank: usize,
        /// What happened to it, and what this rank was doing.
        message: String,
    },
    /// The call waited for longer than the communicator's time-out.
    #[error("time-out: {0}")]
    Timeout(String),
    /// The job could not be started.
    #[error("setup: {0}")]
    Setup(String),
    /// A library, a device or the system reported a fault.
    #[error("backend: {0}")]
    Backend(String),
}

impl Error {
    /// The error that says "rank `rank` `what`", such as "rank 2 panicked".
    pub fn failed(rank: usize, what: impl fmt::Display) -> Error {
        Error::Failed { rank, message: format!("rank {rank} {what}") }
    }

    /// This error as another member should see it, when it has ended a call on the world rank `rank`.
    #[doc(hidden)]
    pub fn seen_from_afar(&self, rank: usize) -> Error {
        match self {
            Error::Failed { .. } | Error::Mismatch(_) | Error::Deadlock(_) | Error::Timeout(_) => {
                self.clone()
            }
            local => Error::failed(rank, format_args!("had an error: {local}")),
        }
    }

    /// Adds to the error of another rank's failure what the world rank `rank` was doing.
    #[doc(hidden)]
    pub fn during(&self, rank: usize, call: &crate::Signature) -> Error {
        match self {
            Error::Failed { rank: cause, message } if *cause != rank => {
                Error::Failed { rank: *cause, message: format!("{message}\n  rank {rank}  {call}") }
            }
            other => other.clone(),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What a rank's closure fails with in a test. `?` turns any error into one, and notes its line.
#[derive(Clone)]
pub struct Failure {
    message: String,
    location: &'static Location<'static>,
}

impl Failure {
    /// The text of the error.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Where the error was converted.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }
}

// `Failure` must not implement `Display`, or this would overlap with `From<T> for T`.
impl<E: fmt::Display> From<E> for Failure {
    #[track_caller]
    fn from(error: E) -> Self {
        Failure { message: format!("{error:#}"), location: Location::caller() }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
