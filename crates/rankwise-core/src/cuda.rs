//! cudarc's slices and views as buffers.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice};

use crate::{Buffer, BufferMut, Comm, Device, DeviceApi, DeviceId, Loan, LoanMut, Memory, Span};

fn stream_of(device: Option<&dyn Device>) -> Option<&Arc<CudaStream>> {
    device?.native_stream()?.downcast_ref()
}

impl Comm {
    /// The stream that calls on device memory are ordered on, if the device is CUDA's.
    pub fn cuda_stream(&self) -> Option<&Arc<CudaStream>> {
        stream_of(self.device().map(|device| &**device))
    }
}

/// Orders a buffer's own stream after the call, where cudarc tracks nothing.
struct Rejoin<'a>(Arc<CudaStream>, &'a CudaStream);

impl Drop for Rejoin<'_> {
    fn drop(&mut self) {
        self.1.context().record_err(self.0.join(self.1));
    }
}

/// How a buffer whose own stream is `home` is to be ordered with a call.
enum Order<'a> {
    /// By cudarc's events on this stream, and by hand where it keeps none.
    On(&'a CudaStream, Option<Rejoin<'a>>),
    /// Not at all. The call is refused, or it is being captured, when no event from before may be waited for.
    Not(Arc<CudaStream>),
}

fn order<'a>(home: &Arc<CudaStream>, device: Option<&'a dyn Device>) -> Order<'a> {
    let stream = stream_of(device).filter(|stream| stream.context().ordinal() == home.context().ordinal());
    let Some(stream) = stream.filter(|stream| stream.capture_status() == Ok(CU_STREAM_CAPTURE_STATUS_NONE))
    else {
        return Order::Not(home.context().per_thread_stream());
    };
    let is_tracked =
        [home, stream].iter().all(|stream| stream.context().is_managing_stream_synchronization());
    if is_tracked || home.cu_stream() == stream.cu_stream() {
        return Order::On(stream, None);
    }
    stream.context().record_err(stream.join(home));
    Order::On(stream, Some(Rejoin(home.clone(), stream)))
}

macro_rules! lend {
    ($loan:ident, $buffer:ident.$pointer:ident, $device:ident) => {{
        let memory = Memory::Device(DeviceId {
            api: DeviceApi::Cuda,
            ordinal: $buffer.stream().context().ordinal() as u32,
        });
        let len = $buffer.num_bytes();
        let (address, guards) = match order(DeviceSlice::stream($buffer), $device) {
            Order::On(stream, rejoin) => {
                let (address, record) = $buffer.$pointer(stream);
                (address, Some((record, rejoin)))
            }
            Order::Not(idle) => {
                let (address, record) = $buffer.$pointer(&idle);
                std::mem::forget(record);
                (address, None)
            }
        };
        // SAFETY: the buffer is borrowed, and the guards order its later uses and its freeing after the call.
        // Nothing runs during a capture, and launching a graph is `unsafe` or the work of its owner.
        unsafe { $loan::from_raw(Span { ptr: address as *mut u8, len, memory }, guards) }
    }};
}

macro_rules! cuda_buffers {
    (read: $($read:ty),*; write: $($write:ty),*) => {
        $(impl<T: Pod> Buffer for $read {
            type Elem = T;

            fn lend<'a>(&'a self, device: Option<&'a dyn Device>) -> Loan<'a, T> {
                lend!(Loan, self.device_ptr, device)
            }
        })*

        $(impl<T: Pod> BufferMut for $write {
            fn lend_mut<'a>(&'a mut self, device: Option<&'a dyn Device>) -> LoanMut<'a, T> {
                lend!(LoanMut, self.device_ptr_mut, device)
            }
        })*
    };
}

cuda_buffers!(read: CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; write: CudaSlice<T>, CudaViewMut<'_, T>);
