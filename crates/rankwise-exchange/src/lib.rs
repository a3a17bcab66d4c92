//! Exchanges for data engines: messages of any size, a sparse all-to-all, tables and plans. They are made
//! of the contract's calls, so they run on every backend and the simulator checks them. Programs use this
//! crate as `rankwise::exchange`.

mod block;
mod calls;
mod message;
mod plan;
mod share;
mod sparse;
#[cfg(feature = "arrow")]
mod table;
mod values;
mod wire;

pub use calls::{Exchange, StartExchange};
pub use message::{Frame, Message};
pub use plan::Plan;
pub use share::{Mapping, Shared};
pub use sparse::SparseAllToAll;
#[cfg(feature = "arrow")]
pub use {
    arrow_array, arrow_schema,
    table::{Column, Table},
};
