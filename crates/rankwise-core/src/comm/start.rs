//! Issuing non-blocking calls.
#![allow(unsafe_code)]

use std::future::poll_fn;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use super::lane::Job;
use super::pending::{Pending, Slot};
use super::{Comm, Group};
use crate::wait::{BoxFuture, may_block, panic_text};
use crate::{Error, Event, Memory, Result};

/// Makes non-blocking calls: see [`Comm::start`] and [`Comm::scope`].
///
/// Each method takes its buffers, and the [`Pending`] gives them back. The call has its place in the
/// rank's order when the method returns, and runs whether or not anybody waits for it.
pub struct Start<'c, 'env> {
    pub(super) comm: &'c Comm,
    /// Invariant, so that no shorter borrow passes for one of `'env`.
    buffers: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl Comm {
    /// Makes non-blocking calls that own their buffers.
    ///
    /// # Examples
    /// ```
    /// rankwise::testing::ranks(2, |comm| {
    ///     let pending = comm.start().broadcast(vec![comm.rank() as u8], 1);
    ///     assert_eq!(pending.wait()?, [1]);
    ///     Ok(())
    /// });
    /// ```
    pub fn start(&self) -> Start<'_, 'static> {
        Start { comm: self, buffers: PhantomData }
    }

    /// Makes non-blocking calls that borrow their buffers, and returns when all of them have run.
    ///
    /// # Errors
    /// What `calls` returns, or else the error of a call that nobody waited for.
    ///
    /// # Examples
    /// ```
    /// rankwise::testing::ranks(2, |comm| {
    ///     let mut buckets = [[1u32; 4]; 3];
    ///     comm.scope(|start| {
    ///         for bucket in &mut buckets {
    ///             start.all_reduce_in_place(bucket, rankwise::ReduceOp::Sum);
    ///         }
    ///         Ok(())
    ///     })?;
    ///     assert_eq!(buckets, [[2; 4]; 3]);
    ///     Ok(())
    /// });
    /// ```
    pub fn scope<'env, T>(&self, calls: impl FnOnce(&Start<'_, 'env>) -> Result<T>) -> Result<T> {
        struct Drain<'a>(&'a Comm);
        impl Drop for Drain<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.fail(Error::failed(self.0.world_rank(), "panicked"));
                }
                self.0.lane.wait_for(self.0.lane.issued());
            }
        }
        may_block().and_then(|()| self.lane.may_wait())?;
        let drain = Drain(self);
        let value = calls(&Start { comm: self, buffers: PhantomData });
        drop(drain);
        let unclaimed = self.lane.unclaimed.lock().take();
        unclaimed.map_or(Ok(value?), Err)
    }
}

/// Lets a job stop once, between its checks and its turn.
async fn yield_once() {
    let mut yielded = false;
    poll_fn(|_| if std::mem::replace(&mut yielded, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}

/// Turns a panic of a wrapper or a backend into the call's error: the thread may be another rank's.
async fn guarded<T>(comm: &Comm, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut work = pin!(work);
    poll_fn(|cx| {
        catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(cx))).unwrap_or_else(|panic| {
            let what = format!("panicked inside a call: {}", panic_text(&*panic));
            Poll::Ready(Err(comm.fail(Error::failed(comm.world_rank(), what))))
        })
    })
    .await
}

impl<'env> Start<'_, 'env> {
    /// The communicator that the calls are made on.
    pub fn comm(&self) -> &Comm {
        self.comm
    }

    /// Starts a group, as [`Comm::group`] runs one. `calls` borrows its buffers from `buffers`.
    pub fn group<B: Send + 'env>(
        &self,
        mut buffers: B,
        calls: impl for<'a> FnOnce(&mut Group<'a>, &'a mut B) + Send + 'env,
    ) -> Pending<B> {
        let (comm, slot) = (self.comm.clone(), Slot::new(&self.comm.lane));
        let on_device = Arc::new(AtomicBool::new(false));
        let (filled, quick) = (slot.clone(), on_device.clone());
        let mut job: BoxFuture<'env, ()> = Box::pin(async move {
            let mut group = Group::new(&comm);
            calls(&mut group, &mut buffers);
            let mut calls = match group.finish() {
                Ok(calls) => calls,
                Err(error) => return filled.fill(Err(error), None),
            };
            let on_device = calls.iter().any(|call| call.memory() != Memory::Host);
            quick.store(
                on_device
                    && comm.backend.enqueues()
                    && calls.iter().all(|call| call.memory() != Memory::Host),
                Relaxed,
            );
            calls.iter_mut().for_each(|call| call.manner.may_block = comm.lane.is_blocking());
            comm.backend.observe(Event::Issuing(&calls));
            yield_once().await;
            let result = guarded(&comm, async { comm.pass_on(comm.begin(&mut calls)?).await }).await;
            comm.backend.observe(Event::Completing(&calls));
            drop(calls);
            filled.fill(result.map(|()| buffers), on_device.then(|| comm.backend.fence()).flatten());
        });
        // The first poll checks the arguments, on the caller's thread.
        if job.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
            return Pending::new(slot, None);
        }
        // SAFETY: only the lifetime changes. `'env` is `'static`, or else `scope` does not return, not even
        // by a panic, before the lane has run and dropped this job.
        let job = unsafe { std::mem::transmute::<BoxFuture<'env, ()>, Job>(job) };
        Pending::new(slot, Some(self.comm.lane.submit(job, on_device.load(Relaxed))))
    }

    /// Starts work that borrows nothing.
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Pending<T> {
        let (comm, slot) = (self.comm.clone(), Slot::new(&self.comm.lane));
        let filled = slot.clone();
        let job = Box::pin(async move { filled.fill(guarded(&comm, work).await, comm.backend.fence()) });
        Pending::new(slot, Some(self.comm.lane.submit(job, false)))
    }

    /// Starts [`Comm::split`].
    #[track_caller]
    pub fn split(&self, color: Option<usize>, key: usize) -> Pending<Option<Comm>> {
        self.spawn(self.comm.clone().run_split(color, key, Location::caller(), self.comm.lane.is_blocking()))
    }

    /// Starts [`Comm::shrink`].
    pub fn shrink(&self) -> Pending<Comm> {
        self.spawn(self.comm.clone().run_shrink())
    }

    /// Starts [`Comm::synchronize`].
    pub fn synchronize(&self) -> Pending<()> {
        let comm = self.comm.clone();
        self.spawn(async move { comm.claim().and_then(|()| comm.check()) })
    }
}
