//! What is known of one call. Plain data with no lock, timer or callback of its own.
//!
//! A call passes down through layers, and may branch into several attempts. A [`Position`] names
//! one layer on one of those branches. When a layer is done with the call, so is every position
//! below it.

mod attempt;
mod download;
mod ending;
mod reporting;
mod tree;
mod upload;

pub use attempt::{AttemptOptions, Progress};
pub(crate) use attempt::{AttemptState, Purpose};
pub use download::Buffered;
pub(crate) use download::{BoxBody, with_extra};
pub(crate) use ending::Ended;
pub(crate) use tree::{Held, Position, Record};
