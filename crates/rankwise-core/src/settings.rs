//! What the environment sets.

use std::ffi::OsString;
use std::time::Duration;

use crate::{Error, Result};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// A year stands for any longer time, and can be added to a clock.
pub const LONGEST_TIME: Duration = Duration::from_secs(365 * 86_400);

/// The environment variable `name`. An empty one counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|text| !text.is_empty())
}

/// The time in the environment variable `name`, in seconds, if it is set.
///
/// # Errors
/// If the variable holds no positive number.
pub fn seconds_from(name: &str) -> Result<Option<Duration>> {
    let Some(text) = variable(name) else { return Ok(None) };
    let seconds =
        text.to_str().and_then(|text| text.trim().parse::<f64>().ok()).filter(|&seconds| seconds > 0.0);
    let seconds = seconds.ok_or_else(|| {
        Error::Setup(format!("{name} is {text:?}, but must be a positive number of seconds"))
    })?;
    Ok(Some(Duration::from_secs_f64(seconds.min(LONGEST_TIME.as_secs_f64()))))
}

/// The time-out that `RANKWISE_TIMEOUT` sets, or else ten minutes.
pub fn default_timeout() -> Result<Duration> {
    Ok(seconds_from("RANKWISE_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT))
}
