//! A device that is host memory which programs cannot read.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed, dealloc};

use rankwise_core::{Device, DeviceApi, DeviceId, Error, HostMemory, Result, Span};

/// A device, numbered by the first world rank that is on it.
pub(crate) struct SimulatedDevice(pub(crate) usize);

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1), 16).ok()
}

// SAFETY: the memory is the global allocator's, and there is no stream: all work is done on return.
unsafe impl Device for SimulatedDevice {
    fn id(&self) -> DeviceId {
        DeviceId { api: DeviceApi::Simulated, ordinal: self.0 as u32 }
    }

    fn alloc(&self, bytes: usize) -> Result<*mut u8> {
        // SAFETY: the layout is not empty.
        let ptr = layout(bytes).map(|layout| unsafe { alloc_zeroed(layout) }).filter(|ptr| !ptr.is_null());
        ptr.ok_or_else(|| {
            Error::Backend(format!("out of memory: cannot allocate {bytes} bytes on {}", self.id()))
        })
    }

    fn alloc_mapped(&self, bytes: usize, _: bool) -> Result<HostMemory> {
        HostMemory::zeroed(bytes)
    }

    unsafe fn free(&self, span: Span) {
        // SAFETY: `alloc` gave this memory, with this layout.
        layout(span.len).into_iter().for_each(|layout| unsafe { dealloc(span.ptr, layout) });
    }

    unsafe fn copy(&self, from: Span, to: Span) -> Result<()> {
        // SAFETY: both are valid, and are in host memory whatever they are called.
        unsafe { std::ptr::copy_nonoverlapping(from.ptr, to.ptr, from.len) };
        Ok(())
    }

    fn follow(&self, _: &dyn Device) -> Result<()> {
        Ok(())
    }
}
