//! A call's `tracing` spans. Without that feature they are nothing at all.

#[cfg(not(feature = "tracing"))]
mod disabled;
#[cfg(feature = "tracing")]
mod enabled;

#[cfg(not(feature = "tracing"))]
pub(crate) use disabled::{CallSpan, Tracing};
#[cfg(feature = "tracing")]
pub(crate) use enabled::{CallSpan, Tracing};
