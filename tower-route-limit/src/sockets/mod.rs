//! The connector layer's side of the limit: how many sockets a route may have, and for how long.

mod limiter;
mod table;

pub(crate) use limiter::SocketLimiter;
