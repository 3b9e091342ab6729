//! Per-route state that is forgotten once the route is idle.

#![cfg_attr(
    outbound_shuttle,
    allow(
        clippy::modulo_one,
        clippy::unnecessary_min_or_max,
        reason = "tiny sizes for the model checker"
    )
)]

use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use hashbrown::HashTable;
use thread_local::ThreadLocal;

use crate::Route;
use crate::sync::{Mutex, Padded};

const SHARDS: usize = if cfg!(outbound_shuttle) { 1 } else { 16 };

/// A shard this small is left alone, so that a program with few routes never loses what they learned.
const KEPT_PER_SHARD: usize = if cfg!(outbound_shuttle) { 0 } else { 16 };

/// Look-ups per entry between sweeps of a shard that no longer grows.
const LOOKUPS_PER_SWEEP: usize = 8;

const RECENT_PER_THREAD: usize = 8;

/// State kept in a [`RouteTable`].
pub trait RouteState: Send + Sync {
    /// Whether a new value would serve as well. Asked only while nothing else refers to it.
    fn is_forgettable(&self) -> bool;
}

/// A concurrent map from routes to shared state.
///
/// An entry stays while anyone holds its `Arc`, so a route never has two states at once. Sweeps
/// are paid for by look-ups, a constant amount each.
pub struct RouteTable<T: Send + Sync> {
    shards: Box<[Padded<Shard<T>>; SHARDS]>,
    recent: ThreadLocal<Recent<T>>,
}

/// A thread's handles to the routes that it calls most.
type Recent<T> = RefCell<[Option<(Route, Arc<Handle<T>>)>; RECENT_PER_THREAD]>;

/// One thread's reference to a route's state. Calls count references to this, so that threads
/// share neither the table's lock nor the state's own count.
#[derive(Debug)]
pub struct Handle<T>(pub Arc<T>);

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

struct Shard<T> {
    entries: HashTable<Entry<T>>,
    /// What is left to spend before the next sweep.
    credit: usize,
}

struct Entry<T> {
    route: Route,
    state: Arc<T>,
    reused: bool,
}

impl<T: RouteState> Shard<T> {
    #[inline]
    fn find(&mut self, route: &Route) -> Option<Arc<T>> {
        self.spend(1);
        let entry = self.entries.find_mut(route.hash_code(), |entry| entry.route == *route)?;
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
            self.entries.shrink_to(2 * len, |entry| entry.route.hash_code());
        }
        self.credit = len.max(KEPT_PER_SHARD) * LOOKUPS_PER_SWEEP;
    }
}

impl<T: RouteState> RouteTable<T> {
    #[inline]
    fn shard(&self, route: &Route) -> &Mutex<Shard<T>> {
        // The table inside the shard uses the lowest and the highest bits.
        &self.shards[(route.hash_code() >> 32) as usize % SHARDS].0
    }

    /// The state of `route`, if it has one.
    pub fn get(&self, route: &Route) -> Option<Arc<T>> {
        self.shard(route).lock().find(route)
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
        let mut shard = self.shard(route).lock();
        if let Some(state) = shard.find(route) {
            return Ok(state);
        }
        let state = Arc::new(make()?);
        shard.spend(LOOKUPS_PER_SWEEP);
        let entry = Entry { route: route.clone(), state: state.clone(), reused: false };
        shard.entries.insert_unique(route.hash_code(), entry, |entry| entry.route.hash_code());
        Ok(state)
    }

    /// A handle to the state of `route`, which `find` gets from this table unless the thread has one.
    #[inline]
    pub fn handle(&self, route: &Route, find: impl FnOnce() -> Arc<T>) -> Arc<Handle<T>> {
        let recent = self.recent.get_or_default();
        let index = route.hash_code() as usize % RECENT_PER_THREAD;
        match &recent.borrow()[index] {
            Some((known, handle)) if known == route => return handle.clone(),
            _ => {}
        }
        self.new_handle(route, find(), recent, index)
    }

    #[inline(never)]
    fn new_handle(
        &self,
        route: &Route,
        state: Arc<T>,
        recent: &Recent<T>,
        index: usize,
    ) -> Arc<Handle<T>> {
        // A handle keeps its route in the table, which one that is called only once does not deserve.
        let is_regular = |entry: &Entry<T>| entry.reused && Arc::ptr_eq(&entry.state, &state);
        let keep = self.shard(route).lock().entries.find(route.hash_code(), is_regular).is_some();
        let handle = Arc::new(Handle(state));
        if keep && !cfg!(outbound_shuttle) {
            let replaced = recent.borrow_mut()[index].replace((route.clone(), handle.clone()));
            drop(replaced);
        }
        handle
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

impl<T: Send + Sync> Default for RouteTable<T> {
    fn default() -> Self {
        let shard = |_| Padded(Mutex::new(Shard { entries: HashTable::new(), credit: 0 }));
        Self { shards: Box::new(std::array::from_fn(shard)), recent: ThreadLocal::new() }
    }
}

impl<T: Send + Sync> fmt::Debug for RouteTable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouteTable").finish_non_exhaustive()
    }
}
