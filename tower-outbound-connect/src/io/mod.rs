//! The wrapper around a connection's I/O object.

mod monitor;
mod wrapper;

pub(crate) use monitor::Monitor;
pub(crate) use wrapper::Role;
pub use wrapper::{SocketIo, is_plain};
