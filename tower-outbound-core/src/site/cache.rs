//! Finding a site, without a lock if the thread calls it often.

use std::cell::{RefCell, RefMut};
use std::convert::Infallible;
use std::fmt;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use foldhash::fast::RandomState;
use http::Uri;
use thread_local::ThreadLocal;

use super::{Site, authority_of};
use crate::Route;
use crate::table::RouteTable;

const KEPT_PER_THREAD: usize = 16;

/// A thread that calls more sites than it can keep makes room for one at every so many misses.
const MISSES_PER_REPLACEMENT: u32 = 16;

/// The sites of the calls that begin in one layer.
#[derive(Default)]
pub struct Sites {
    hasher: RandomState,
    shared: RouteTable<Site>,
    /// Copies, so that threads share neither the table's lock nor a site's reference count.
    own: ThreadLocal<RefCell<OwnSites>>,
    sweeps: AtomicU32,
}

#[derive(Default)]
struct OwnSites {
    sites: [Option<Arc<Site>>; KEPT_PER_THREAD],
    misses: u32,
    /// How many sweeps there had been when these were kept.
    sweeps: u32,
}

impl Sites {
    #[inline]
    pub(crate) fn get(&self, uri: &Uri) -> Arc<Site> {
        let authority = authority_of(uri);
        let hash = self.hasher.hash_one(authority);
        match &self.own().sites[hash as usize % KEPT_PER_THREAD] {
            Some(site) if site.is_spelled(uri.scheme(), authority) => return site.clone(),
            _ => {}
        }
        self.get_shared(uri, hash)
    }

    #[inline]
    fn own(&self) -> RefMut<'_, OwnSites> {
        let (mut own, sweeps) = (self.own.get_or_default().borrow_mut(), self.sweeps.load(Relaxed));
        if own.sweeps != sweeps {
            *own = OwnSites { sweeps, ..OwnSites::default() };
        }
        own
    }

    #[inline(never)]
    fn get_shared(&self, uri: &Uri, mut hash: u64) -> Arc<Site> {
        let (scheme, mut authority) = (uri.scheme(), authority_of(uri));
        if let Some((_user_info, rest)) = authority.rsplit_once('@') {
            (authority, hash) = (rest, self.hasher.hash_one(rest));
        }
        // A copy keeps its route in the layers' tables, which one called only once does not deserve.
        // Under the model checker none does, so that eviction is always possible.
        let mut is_regular = !cfg!(outbound_shuttle);
        let Ok(site) = self.shared.find_or_insert(
            hash,
            |_, site| site.is_spelled(scheme, authority),
            || {
                let route = Route::from_uri(uri);
                is_regular = false;
                Ok::<_, Infallible>((route.clone(), Site::new(route, scheme, authority)))
            },
        );
        if is_regular {
            let OwnSites { sites, misses, .. } = &mut *self.own();
            let place = &mut sites[hash as usize % KEPT_PER_THREAD];
            *misses = (*misses + 1) % MISSES_PER_REPLACEMENT;
            if place.is_none() || *misses == 0 {
                *place = Some(Arc::new(Site::new(site.route.clone(), scheme, authority)));
            }
        }
        site
    }

    /// Lets go of the sites that no call holds, so that their routes can go. Other threads let go
    /// of their copies at their next call.
    pub fn sweep(&self) {
        self.sweeps.fetch_add(1, Relaxed);
        drop(self.own());
        self.shared.sweep();
    }

    /// Lets go of every site, so that later calls find their states anew.
    pub fn clear(&self) {
        self.shared.clear();
        self.sweep();
    }
}

impl fmt::Debug for Sites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sites").finish_non_exhaustive()
    }
}
