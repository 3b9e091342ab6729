//! One look-up for all layers: from a URI to its route, and to each layer's state of that route.

mod cache;

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use http::Uri;
use http::uri::{Authority, Scheme};
use smallvec::SmallVec;

pub use cache::Sites;

use crate::Route;
use crate::call::{CallObserver, SlotOwner};
use crate::table::{RouteState, RouteTable};

/// One spelling of an origin, with the states that the layers of a stack have for its route.
///
/// A call holds its site, and so needs no reference of its own to any of those states.
pub struct Site {
    route: Route,
    scheme: Option<Scheme>,
    /// As written, less the user info. Inline, to spare a program with many routes a cache miss.
    authority: SmallVec<[u8; 32]>,
    pub(crate) observer: Binding<dyn CallObserver>,
    pub(crate) slot_owner: Binding<dyn SlotOwner>,
    retry: Binding<dyn Any + Send + Sync>,
}

/// The state of the first layer of one kind to ask, and the table that it is from.
pub(crate) struct Binding<D: ?Sized>(OnceLock<(u64, Arc<D>)>);

impl<D: ?Sized> Binding<D> {
    #[inline]
    fn of<T>(&self, table: &RouteTable<T>, find: impl FnOnce() -> Arc<D>) -> Option<&D> {
        let (bound_to, state) = self.0.get().unwrap_or_else(|| self.bind(table.id(), find));
        (*bound_to == table.id()).then_some(state)
    }

    /// `find` runs outside the cell's lock, since it may sweep sites.
    #[cold]
    fn bind(&self, table: u64, find: impl FnOnce() -> Arc<D>) -> &(u64, Arc<D>) {
        let state = find();
        self.0.get_or_init(|| (table, state))
    }
}

/// A call's way to a layer's state: its own reference, or `None` for the one in its site.
pub(crate) struct Hook<D: ?Sized>(pub(crate) Option<Arc<D>>);

impl<D: ?Sized> Hook<D> {
    #[inline]
    pub(crate) fn get<'a>(&'a self, in_site: &'a Binding<D>) -> &'a Arc<D> {
        self.0.as_ref().unwrap_or_else(|| &in_site.0.get().expect("bound before it is hooked").1)
    }
}

/// A layer's state of the route of one call.
#[derive(Debug)]
pub enum Found<'a, T> {
    /// The call's site holds it.
    InSite(&'a T),
    /// It is that of a lane, a custom route or a second layer of one kind, so the call must hold it.
    Own(Arc<T>),
}

impl<'a, T> Found<'a, T> {
    /// `in_site`, or else what `find` gets from the layer's table.
    #[inline]
    pub fn new(in_site: Option<&'a T>, find: impl FnOnce() -> Arc<T>) -> Self {
        in_site.map_or_else(|| Self::Own(find()), Self::InSite)
    }

    /// What the call must hold.
    #[inline]
    pub fn into_own(self) -> Option<Arc<T>> {
        match self {
            Self::InSite(_) => None,
            Self::Own(state) => Some(state),
        }
    }
}

impl<T> Deref for Found<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        match self {
            Self::InSite(state) => state,
            Self::Own(state) => state,
        }
    }
}

#[inline]
fn authority_of(uri: &Uri) -> &str {
    uri.authority().map_or("", Authority::as_str)
}

impl Site {
    fn new(route: Route, scheme: Option<&Scheme>, authority: &str) -> Self {
        Self {
            route,
            scheme: scheme.cloned(),
            authority: authority.as_bytes().into(),
            observer: Binding(OnceLock::new()),
            slot_owner: Binding(OnceLock::new()),
            retry: Binding(OnceLock::new()),
        }
    }

    #[inline]
    pub(crate) fn route(&self) -> &Route {
        &self.route
    }

    #[inline]
    fn is_spelled(&self, scheme: Option<&Scheme>, authority: &str) -> bool {
        *self.authority == *authority.as_bytes() && self.scheme.as_ref() == scheme
    }

    pub(crate) fn serves(&self, uri: &Uri) -> bool {
        self.is_spelled(uri.scheme(), authority_of(uri)) || self.route == Route::from_uri(uri)
    }

    /// The metrics layer's state, which `find` gets from `table` the first time. `None` if the
    /// site holds that of another table.
    #[inline]
    pub fn observer<T: CallObserver>(
        &self,
        table: &RouteTable<T>,
        find: impl FnOnce() -> Arc<T>,
    ) -> Option<&T> {
        (self.observer.of(table, || find())? as &dyn Any).downcast_ref()
    }

    /// A reference of its own to the state that [`observer`](Self::observer) gave.
    pub fn shared_observer<T: CallObserver>(&self) -> Option<Arc<T>> {
        (self.observer.0.get()?.1.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Likewise, the limit layer's state.
    #[inline]
    pub fn slot_owner<T: SlotOwner>(
        &self,
        table: &RouteTable<T>,
        find: impl FnOnce() -> Arc<T>,
    ) -> Option<&T> {
        (self.slot_owner.of(table, || find())? as &dyn Any).downcast_ref()
    }

    /// Likewise, the retry layer's state.
    #[inline]
    pub fn retry<T: Any + Send + Sync>(
        &self,
        table: &RouteTable<T>,
        find: impl FnOnce() -> Arc<T>,
    ) -> Option<&T> {
        self.retry.of(table, || find())?.downcast_ref()
    }
}

impl RouteState for Site {
    fn is_forgettable(&self) -> bool {
        true
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Site").field("route", &self.route).finish_non_exhaustive()
    }
}
