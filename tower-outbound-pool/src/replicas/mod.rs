//! A route's addresses, each with its connections and its health, and the choice among them.

mod choice;
mod replica;
mod set;

pub(crate) use choice::{Pick, Wish};
pub(crate) use set::Replicas;
