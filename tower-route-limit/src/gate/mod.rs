//! Who holds a slot, who waits, and who is next.

mod line;
mod list;
mod lock;
mod slots;

pub(crate) use lock::Gate;
pub(crate) use slots::{Entry, Ticket, Turn};
