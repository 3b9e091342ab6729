//! Per-route state that is forgotten once the route is idle.

#![cfg_attr(
    outbound_shuttle,
    allow(
        clippy::modulo_one,
        clippy::unnecessary_min_or_max,
        reason = "tiny sizes for the model checker"
    )
)]

use std::fmt;
use std::sync::Arc;

use hashbrown::HashTable;

use crate::route::Route;
use crate::sync::{Mutex, Padded};

const SHARDS: usize = if cfg!(outbound_shuttle) { 1 } else { 16 };

/// A shard this small is left alone, so that a program with few routes never loses what they learned.
const KEPT_PER_SHARD: usize = if cfg!(outbound_shuttle) { 0 } else { 16 };

/// Look-ups per entry between sweeps of a shard that no longer grows.
const LOOKUPS_PER_SWEEP: usize = 8;

/// State kept in a [`RouteTable`].
pub trait RouteState {
    /// Whether a new value would serve as well. Asked only while nothing else refers to it.
    /// It runs under the table's lock, as does the function that makes a state.
    fn is_forgettable(&self) -> bool {
        true
    }
}

/// A concurrent map from routes to shared state.
///
/// An entry stays while anyone holds its `Arc`, so a route never has two states at once. Sweeps
/// are paid for by look-ups, a constant amount each.
pub struct RouteTable<T> {
    shards: Box<[Padded<Shard<T>>; SHARDS]>,
}

struct Shard<T> {
    entries: HashTable<Entry<T>>,
    /// What is left to spend before the next sweep.
    credit: usize,
}

struct Entry<T> {
    hash: u64,
    route: Route,
    state: Arc<T>,
    reused: bool,
}

impl<T: RouteState> Shard<T> {
    #[inline]
    fn find(&mut self, hash: u64, matches: impl Fn(&Route, &T) -> bool) -> Option<Arc<T>> {
        self.spend(1);
        let is_it = |entry: &Entry<T>| entry.hash == hash && matches(&entry.route, &entry.state);
        let entry = self.entries.find_mut(hash, is_it)?;
        entry.reused = true;
        Some(entry.state.clone())
    }

    #[inline]
    fn spend(&mut self, cost: usize) {
        self.credit = self.credit.saturating_sub(cost);
        if self.credit == 0 && self.entries.len() > KEPT_PER_SHARD {
            self.sweep(true);
        }
    }

    #[cold]
    fn sweep(&mut self, spare_reused: bool) {
        self.entries.retain(|entry| {
            (std::mem::take(&mut entry.reused) && spare_reused)
                || Arc::strong_count(&entry.state) > 1
                || !entry.state.is_forgettable()
        });
        let len = self.entries.len();
        if self.entries.capacity() > 4 * len.max(KEPT_PER_SHARD) {
            self.entries.shrink_to(2 * len, |entry| entry.hash);
        }
        self.credit = len.max(KEPT_PER_SHARD) * LOOKUPS_PER_SWEEP;
    }
}

impl<T: RouteState> RouteTable<T> {
    #[inline]
    fn shard(&self, hash: u64) -> &Mutex<Shard<T>> {
        // The table inside the shard uses the lowest and the highest bits.
        &self.shards[(hash >> 32) as usize % SHARDS].0
    }

    /// The state of `route`, if it has one.
    pub fn get(&self, route: &Route) -> Option<Arc<T>> {
        let hash = route.hash_code();
        self.shard(hash).lock().find(hash, |known, _| known == route)
    }

    /// The state of `route`, made by `make` if it has none.
    #[inline]
    pub fn get_or_insert(&self, route: &Route, make: impl FnOnce() -> T) -> Arc<T> {
        match self.get_or_try_insert(route, || Ok::<_, std::convert::Infallible>(make())) {
            Ok(state) => state,
        }
    }

    /// Like [`get_or_insert`](Self::get_or_insert), but `make` may decline.
    #[inline]
    pub fn get_or_try_insert<E>(
        &self,
        route: &Route,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        let make = || Ok((route.clone(), make()?));
        self.find_or_insert(route.hash_code(), |known, _| known == route, make)
    }

    /// The same, for a table whose key is some other part of its state.
    #[inline]
    pub(crate) fn find_or_insert<E>(
        &self,
        hash: u64,
        matches: impl Fn(&Route, &T) -> bool,
        make: impl FnOnce() -> Result<(Route, T), E>,
    ) -> Result<Arc<T>, E> {
        let mut shard = self.shard(hash).lock();
        if let Some(state) = shard.find(hash, matches) {
            return Ok(state);
        }
        let (route, state) = make()?;
        let state = Arc::new(state);
        shard.spend(LOOKUPS_PER_SWEEP);
        let entry = Entry { hash, route, state: state.clone(), reused: false };
        shard.entries.insert_unique(hash, entry, |entry| entry.hash);
        Ok(state)
    }

    /// Forgets every idle route now.
    pub fn sweep(&self) {
        self.shards.iter().for_each(|shard| shard.0.lock().sweep(false));
    }

    /// The state of every route in the table.
    pub fn states(&self) -> Vec<Arc<T>> {
        let mut states = Vec::new();
        for shard in self.shards.iter() {
            states.extend(shard.0.lock().entries.iter().map(|entry| entry.state.clone()));
        }
        states
    }

    /// How many routes the table holds.
    pub fn count(&self) -> usize {
        self.shards.iter().map(|shard| shard.0.lock().entries.len()).sum()
    }
}

impl<T> Default for RouteTable<T> {
    fn default() -> Self {
        let shard = |_| Padded(Mutex::new(Shard { entries: HashTable::new(), credit: 0 }));
        Self { shards: Box::new(std::array::from_fn(shard)) }
    }
}

impl<T> fmt::Debug for RouteTable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouteTable").finish_non_exhaustive()
    }
}
