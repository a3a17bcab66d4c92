//! A wrapper that adds up the time in calls, with the waits for other ranks.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rankwise::Result;
use rankwise::extend::{Call, Communicator, Wrapper, async_trait};

#[derive(Clone, Default)]
pub struct Stopwatch(Arc<Mutex<Duration>>);

impl Stopwatch {
    pub fn spent(&self) -> Duration {
        *self.0.lock().expect("no holder panics")
    }

    async fn time(&self, call: impl Future<Output = Result<()>>) -> Result<()> {
        let (start, result) = (Instant::now(), call.await);
        *self.0.lock().expect("no holder panics") += start.elapsed();
        result
    }
}

#[async_trait]
impl Wrapper for Stopwatch {
    async fn collective(&self, call: &mut Call<'_>, inner: &dyn Communicator) -> Result<()> {
        self.time(inner.collective(call)).await
    }

    async fn transfer(&self, calls: &mut [Call<'_>], inner: &dyn Communicator) -> Result<()> {
        self.time(inner.transfer(calls)).await
    }
}
