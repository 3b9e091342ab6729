//! The service below a layer, and whether it is another of ours.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use crate::call::Role;

/// The type of every layer's service that has been made. Generic code has no other way to tell one
/// of ours from a user's layer that passes on our response and error types.
static OURS: Mutex<BTreeMap<TypeId, Role>> = Mutex::new(BTreeMap::new());

/// A layer's inner service.
#[derive(Clone)]
pub struct Next<S> {
    pub(super) service: S,
    /// It is one of our layers that shares the record, with nothing in between.
    pub(super) is_adjacent: bool,
}

impl<S: 'static> Next<S> {
    /// `service` as the inner service of an `Outer`, which has `role`.
    pub fn new<Outer: 'static>(role: Role, service: S) -> Self {
        let mut ours = OURS.lock().unwrap_or_else(PoisonError::into_inner);
        ours.insert(TypeId::of::<Outer>(), role);
        let is_adjacent = ours.get(&TypeId::of::<S>()).is_some_and(|inner| *inner > role);
        Self { service, is_adjacent }
    }
}

impl<S: fmt::Debug> fmt::Debug for Next<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.service.fmt(f)
    }
}
