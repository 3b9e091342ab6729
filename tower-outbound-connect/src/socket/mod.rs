//! One socket: whether it is in use, how long it may live, and the means to close it.

mod events;
mod keep_alive;
mod lease;
mod state;

pub use events::{CloseReason, Protocol, SocketEvent, SocketStatus};
pub use lease::Lease;
pub use state::{Group, Socket, SocketObserver};
