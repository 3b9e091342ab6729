//! Settings from a file.

mod value;

mod breaker;
mod deadline;
mod pool;
mod rate;
mod retry;

mod lanes;
mod limit;

mod applied;
mod file;

pub(crate) use applied::Applied;
pub use file::Settings;
