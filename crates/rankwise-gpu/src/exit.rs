//! Ending a process in which the library is still starting a communicator.
//!
//! Such a start cannot be stopped, and crashes when the exit handlers of the library and the driver free what it
//! uses. So a handler that runs before theirs ends the process there, with its own status.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static STRAYS: AtomicUsize = AtomicUsize::new(0);

// The vendors' libraries need glibc, which has these.
unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn fflush(stream: *mut c_void) -> c_int;
    safe fn _exit(status: c_int) -> !;
}

extern "C" fn cut_short(status: c_int, _: *mut c_void) {
    if STRAYS.load(SeqCst) > 0 {
        // SAFETY: null stands for all of C's streams.
        unsafe { fflush(std::ptr::null_mut()) };
        _exit(status);
    }
}

/// Lives while a start that was given up is in the library.
pub(crate) struct Stray(());

impl Stray {
    pub(crate) fn new() -> Stray {
        STRAYS.fetch_add(1, SeqCst);
        if cfg!(target_env = "gnu") {
            // SAFETY: the handler uses no argument. Handlers run last to first, so it is added anew each time.
            unsafe { on_exit(cut_short, std::ptr::null_mut()) };
        }
        Stray(())
    }
}

impl Drop for Stray {
    fn drop(&mut self) {
        STRAYS.fetch_sub(1, SeqCst);
    }
}
