//! Operations of several calls, for code that is built on the contract.

use std::panic::Location;

use super::lane::Lane;
use super::{Comm, Pending, Start};
use crate::{Error, Result};

impl Comm {
    /// Runs `steps` in one place of this rank's order, so that no call of another thread comes between its
    /// calls. It makes them on the handle that it is given, with [`start`](Self::start), and awaits them;
    /// [`Start::sequence`] runs the same code without blocking. Reports show this line for all of them.
    ///
    /// # Errors
    /// What `steps` returns. In there, `split`, `shrink` and waiting for a call on another handle are refused.
    ///
    /// # Examples
    /// ```
    /// rankwise::testing::ranks(2, |comm| {
    ///     let text = comm.sequence(async |comm| {
    ///         let mut text = if comm.rank() == 0 { b"hello".to_vec() } else { Vec::new() };
    ///         let [len] = comm.start().broadcast([text.len()], 0).await?;
    ///         text.resize(len, 0);
    ///         comm.start().broadcast(text, 0).await
    ///     })?;
    ///     assert_eq!(text, b"hello");
    ///     Ok(())
    /// });
    /// ```
    #[track_caller]
    pub fn sequence<T, F: Future<Output = Result<T>>>(&self, steps: impl FnOnce(Comm) -> F) -> Result<T> {
        let inner = self.within(Lane::eager(), Location::caller());
        self.in_turn(|| crate::wait::block_on(steps(inner)))
    }

    /// A handle whose calls are reported at `site`: for those that a `Drop` makes, which has no caller's line.
    #[must_use = "only the calls on the returned handle are reported there"]
    #[doc(hidden)]
    pub fn at(&self, site: &'static Location<'static>) -> Comm {
        Comm { site: Some(site), ..self.clone() }
    }

    /// Fails inside a sequence, whose order a new communicator would keep for good.
    pub(super) fn outside_a_sequence(&self) -> Result<()> {
        let refused =
            || Error::Invalid("a sequence cannot make a communicator; split or shrink before it".into());
        self.site.is_none().then_some(()).ok_or_else(refused)
    }

    fn within(&self, lane: std::sync::Arc<Lane>, site: &'static Location<'static>) -> Comm {
        Comm { lane, site: self.site.or(Some(site)), ..self.clone() }
    }
}

impl Start<'_, '_> {
    /// Starts [`Comm::sequence`].
    #[track_caller]
    pub fn sequence<T: Send + 'static, F>(&self, steps: impl FnOnce(Comm) -> F + Send + 'static) -> Pending<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let lane = if self.comm.lane.is_blocking() { Lane::eager() } else { Lane::new(false) };
        let inner = self.comm.within(lane, Location::caller());
        self.spawn(async move {
            let result = steps(inner.clone()).await;
            // A call that `steps` has dropped is part of it all the same.
            if !inner.lane.is_idle() {
                inner.start().synchronize().await?;
            }
            result
        })
    }
}
