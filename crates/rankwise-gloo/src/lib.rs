//! The Gloo backend of rankwise: TCP between ranks, and shared memory inside each host of several.

mod connect;
mod layered;
mod letters;
mod mesh;
mod post;

pub use connect::Gloo;

fn failed(error: gloo_sys::Exception) -> rankwise_core::Error {
    let hint = match error.what().contains("Too many open files") {
        true => {
            "\nhint: each communicator has a socket for each other member; close some, or raise ulimit -n"
        }
        false => "",
    };
    rankwise_core::Error::Backend(format!("Gloo: {}{hint}", error.what()))
}
