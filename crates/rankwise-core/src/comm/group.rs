//! Calls that take one place in a rank's order together.

use std::panic::Location;

use super::Comm;
use crate::call::Buffers;
use crate::{Call, Error, Result, Signature};

/// Collects the calls of [`Comm::group`]. They run when the closure has returned, and an error in any is
/// the group's.
pub struct Group<'a> {
    pub(super) comm: &'a Comm,
    pub(super) site: Option<&'static Location<'static>>,
    label: Option<std::sync::Arc<str>>,
    calls: Result<Vec<Call<'a>>>,
}

impl<'a> Group<'a> {
    pub(super) fn new(comm: &'a Comm) -> Self {
        Group { comm, site: None, label: None, calls: Ok(Vec::new()) }
    }

    /// Labels the next call of the group.
    pub fn label(&mut self, label: &str) -> &mut Self {
        self.label = Some(label.into());
        self
    }

    pub(super) fn push(
        &mut self,
        signature: Signature,
        buffers: Buffers<'a>,
        site: &'static Location<'static>,
    ) {
        let Ok(calls) = &mut self.calls else { return };
        let mut call = self.comm.draft(signature, self.site.unwrap_or(site));
        call.signature.label = self.label.take().or(call.signature.label);
        match self.comm.admit(&mut call, buffers) {
            Ok(()) => calls.push(call),
            Err(error) => self.calls = Err(error),
        }
    }

    pub(super) fn finish(self) -> Result<Vec<Call<'a>>> {
        let mut calls = self.calls?;
        if calls.len() > 1
            && let Err(fault) = Signature::mark_group(&mut calls, |call| &mut call.signature)
        {
            let collective = calls.iter().map(Call::signature).find(|call| !call.op.is_transfer());
            return Err(self.comm.refuse(collective.unwrap_or(calls[0].signature()), fault, Error::Invalid));
        }
        Ok(calls)
    }
}
