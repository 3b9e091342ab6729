//! What the benchmarks share: the peers, an in-memory upstream, and an interleaved race.

pub mod memory;
pub mod peers;
mod race;
pub mod rows;
pub mod server;

pub use race::{Contestant, Race, verdict, wanted};
