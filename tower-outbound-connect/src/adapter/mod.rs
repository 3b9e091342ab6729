//! Works out what a transport did that does not say so itself.

mod evidence;
mod legacy;
mod reported;
mod sending;
mod symptom;

pub use reported::ReportedFuture;
pub(crate) use sending::with_probe;
pub use sending::{ADAPTER, AwaitedDial, SOCKET_ADAPTER, Sending};
pub(crate) use symptom::NoTls;
pub use symptom::{DialError, Symptom};
