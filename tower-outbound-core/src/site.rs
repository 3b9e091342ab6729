//! One look-up for all layers: from a URI to its route, and to each layer's state of that route.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use foldhash::fast::RandomState;
use http::Uri;
use http::uri::{Authority, Scheme};
use thread_local::ThreadLocal;

use crate::Route;
use crate::call::{CallObserver, SlotOwner};
use crate::table::{RouteState, RouteTable};

const KEPT_PER_THREAD: usize = 16;

/// A thread that calls more sites than it can keep makes room for one at every so many misses.
const MISSES_PER_REPLACEMENT: u32 = 16;

/// One spelling of an origin, with the states that the layers of a stack have for its route.
///
/// A call holds its site, and so needs no reference of its own to any of those states.
pub struct Site {
    route: Route,
    scheme: Option<Scheme>,
    /// As written, less the user info.
    authority: Box<str>,
    pub(crate) observer: Binding<dyn CallObserver>,
    pub(crate) slot_owner: Binding<dyn SlotOwner>,
    retry: Binding<dyn Any + Send + Sync>,
}

/// The state of the first layer of one kind to ask, and the table that it is from.
pub(crate) struct Binding<D: ?Sized>(OnceLock<(u64, Arc<D>)>);

impl<D: ?Sized> Binding<D> {
    #[inline]
    fn of<T>(&self, table: &RouteTable<T>, find: impl FnOnce() -> Option<Arc<D>>) -> Option<&D> {
        let (bound_to, state) = match self.0.get() {
            Some(bound) => bound,
            None => self.bind(table.id(), find)?,
        };
        (*bound_to == table.id()).then_some(state)
    }

    #[cold]
    fn bind(&self, table: u64, find: impl FnOnce() -> Option<Arc<D>>) -> Option<&(u64, Arc<D>)> {
        let state = find()?;
        Some(self.0.get_or_init(|| (table, state)))
    }

    #[inline]
    pub(crate) fn state(&self) -> &Arc<D> {
        &self.0.get().expect("bound before a call refers to it").1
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
            authority: authority.into(),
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
        *self.authority == *authority && self.scheme.as_ref() == scheme
    }

    pub(crate) fn serves(&self, uri: &Uri) -> bool {
        self.is_spelled(uri.scheme(), authority_of(uri)) || self.route == Route::from_uri(uri)
    }

    /// The metrics layer's state, which `find` gets from `table` the first time. `None` if `find`
    /// declines, or if the site holds that of another table. The next two are alike.
    #[inline]
    pub fn observer<T: CallObserver>(
        &self,
        table: &RouteTable<T>,
        find: impl FnOnce() -> Option<Arc<T>>,
    ) -> Option<&T> {
        (self.observer.of(table, || Some(find()?))? as &dyn Any).downcast_ref()
    }

    /// The limit layer's state.
    #[inline]
    pub fn slot_owner<T: SlotOwner>(
        &self,
        table: &RouteTable<T>,
        find: impl FnOnce() -> Arc<T>,
    ) -> Option<&T> {
        (self.slot_owner.of(table, || Some(find()))? as &dyn Any).downcast_ref()
    }

    /// The retry layer's state.
    #[inline]
    pub fn retry<T: Any + Send + Sync>(
        &self,
        table: &RouteTable<T>,
        find: impl FnOnce() -> Arc<T>,
    ) -> Option<&T> {
        self.retry.of(table, || Some(find()))?.downcast_ref()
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

/// The sites of the calls that begin in one layer.
#[derive(Default)]
pub struct Sites {
    hasher: RandomState,
    shared: RouteTable<Site>,
    /// Copies, so that threads share neither the table's lock nor a site's reference count.
    own: ThreadLocal<RefCell<OwnSites>>,
}

#[derive(Default)]
struct OwnSites {
    sites: [Option<Arc<Site>>; KEPT_PER_THREAD],
    misses: u32,
}

impl Sites {
    #[inline]
    pub(crate) fn get(&self, uri: &Uri) -> Arc<Site> {
        let authority = authority_of(uri);
        let (own, hash) = (self.own.get_or_default(), self.hasher.hash_one(authority));
        match &own.borrow().sites[hash as usize % KEPT_PER_THREAD] {
            Some(site) if site.is_spelled(uri.scheme(), authority) => return site.clone(),
            _ => {}
        }
        self.get_shared(uri, hash, own)
    }

    #[inline(never)]
    fn get_shared(&self, uri: &Uri, mut hash: u64, own: &RefCell<OwnSites>) -> Arc<Site> {
        let (scheme, mut authority) = (uri.scheme(), authority_of(uri));
        if let Some((_user_info, rest)) = authority.rsplit_once('@') {
            (authority, hash) = (rest, self.hasher.hash_one(rest));
        }
        // A copy keeps its route in the layers' tables, which one called only once does not deserve.
        let mut is_regular = !cfg!(outbound_shuttle);
        let Ok(site) = self.shared.find_or_insert(
            hash,
            |_, site| site.is_spelled(scheme, authority),
            || {
                let route = Route::from_uri(uri);
                is_regular = false;
                Ok::<_, std::convert::Infallible>((
                    route.clone(),
                    Site::new(route, scheme, authority),
                ))
            },
        );
        if is_regular {
            let OwnSites { sites, misses } = &mut *own.borrow_mut();
            let place = &mut sites[hash as usize % KEPT_PER_THREAD];
            *misses = (*misses + 1) % MISSES_PER_REPLACEMENT;
            if place.is_none() || *misses == 0 {
                *place = Some(Arc::new(Site::new(site.route.clone(), scheme, authority)));
            }
        }
        site
    }

    /// Lets go of the sites that no call holds and no thread keeps, so that their routes can go.
    pub fn sweep(&self) {
        self.shared.sweep();
    }
}

impl fmt::Debug for Sites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sites").finish_non_exhaustive()
    }
}
