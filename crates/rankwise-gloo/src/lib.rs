//! The Gloo backend of rankwise: TCP between ranks, and shared memory inside each host of several.

mod connect;
mod layered;
mod letters;
mod mesh;
mod post;

pub use connect::Gloo;

fn failed(error: gloo_sys::Exception) -> rankwise_core::Error {
    rankwise_core::Error::Backend(format!("Gloo: {}", error.what()))
}
