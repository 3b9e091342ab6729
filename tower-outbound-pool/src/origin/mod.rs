//! The connections to one origin, the calls that wait for one, and the dials under way.
//!
//! `state` and the modules that extend it decide, under one lock. What they decide to do is done
//! by `shared`, with nothing locked.

mod dials;
mod lookups;
mod shared;
mod state;
mod waiting;

pub(crate) use shared::{Common, Origin};
pub(crate) use state::{Checkout, State};
