//! Operations of several calls, for code that is built on the contract.

use std::any::Any;
use std::panic::Location;

use super::lane::Lane;
use super::{Comm, Pending, Start};
use crate::{DType, Error, Fault, Op, Result, Signature, Site};

impl Comm {
    /// Runs `steps` in one place of this rank's order, so that no call of another thread comes between its
    /// calls. It makes them on the handle that it is given, with [`start`](Self::start), and awaits them;
    /// [`Start::sequence`] runs the same code without blocking. Reports show this line for all of them.
    #[track_caller]
    pub fn sequence<T, F: Future<Output = Result<T>>>(&self, steps: impl FnOnce(Comm) -> F) -> Result<T> {
        let inner = self.within(Lane::eager(), Location::caller());
        self.in_turn(|| crate::wait::block_on(steps(inner)))
    }

    /// A handle whose calls are reported at `site`: for those that a `Drop` makes, which has no caller's line.
    #[must_use = "only the calls on the returned handle are reported there"]
    pub fn at(&self, site: &'static Location<'static>) -> Comm {
        Comm { site: Some(site), ..self.clone() }
    }

    fn within(&self, lane: std::sync::Arc<Lane>, site: &'static Location<'static>) -> Comm {
        Comm { lane, site: self.site.or(Some(site)), ..self.clone() }
    }

    /// Puts `value` in this rank's queue of owned messages to itself. It is not copied, and this never blocks.
    #[track_caller]
    pub fn send_to_self(&self, value: impl Any + Send) -> Result<()> {
        self.usable()?;
        self.shared.own.lock().owned.push_back((self.own_call(Op::Send), Box::new(value)));
        Ok(())
    }

    /// Takes the oldest value that [`send_to_self`](Self::send_to_self) has queued.
    ///
    /// # Errors
    /// If there is none, or it is no `T`.
    #[track_caller]
    pub fn recv_from_self<T: Any>(&self) -> Result<T> {
        self.usable()?;
        let value = self.shared.own.lock().owned.pop_front_if(|(_, value)| value.is::<T>());
        let call = self.own_call(Op::Recv);
        value
            .and_then(|(_, value)| Some(*value.downcast().ok()?))
            .ok_or_else(|| self.refuse(&call, Fault::nothing_queued(), Error::Invalid))
    }

    #[track_caller]
    fn own_call(&self, op: Op) -> Signature {
        let site = Site::Code(self.site.unwrap_or(Location::caller()));
        Signature {
            peer: self.rank(),
            dtype: DType::U8,
            site,
            label: Some("owned message".into()),
            ..Signature::new(op)
        }
    }
}

impl Start<'_, '_> {
    /// Starts [`Comm::sequence`].
    #[track_caller]
    pub fn sequence<T: Send + 'static, F>(&self, steps: impl FnOnce(Comm) -> F + Send + 'static) -> Pending<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let lane = if self.comm.lane.blocks() { Lane::eager() } else { Lane::new(false) };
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
