//! One shared library that exports what rankwise uses of NCCL, RCCL, the CUDA driver and the HIP runtime.
//!
//! A stream is a thread, device memory is host memory that is kept track of, and the simulator moves the
//! data. It is stricter than the real ones: it checks every pointer, and aborts the process on a misuse.
//! `run`, beside the manifest, links it under the vendors' names and runs the tests.
#![allow(
    unsafe_code,
    non_snake_case,
    clippy::missing_safety_doc,
    reason = "these are the vendors' functions"
)]

mod device;
mod nccl;
mod runtime;

/// Exports a function under each of its names. Its body runs as `unsafe`, on the caller's pointers.
macro_rules! export {
    ($($(#[$when:meta])? fn $($name:ident)|+ ($($params:tt)*) $(-> $out:ty)? $body:block)*) => {
        $($crate::export!(@one [$(#[$when])?] [$($name)+] ($($params)*) [$($out)?] $body);)*
    };
    (@one $when:tt [$($name:ident)+] $params:tt $out:tt $body:block) => {
        $($crate::export!(@named $when $name $params $out $body);)+
    };
    (@named [$($when:tt)*] $name:ident $params:tt [$out:ty] $body:block) => {
        $($when)*
        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn)]
        unsafe extern "C" fn $name $params -> $out $body
    };
    (@named [$($when:tt)*] $name:ident $params:tt [] $body:block) => {
        $crate::export!(@named [$($when)*] $name $params [i32] { $body; 0 });
    };
}
pub(crate) use export;
