//! From a URI to its route, without parsing the same spelling twice.

use std::convert::Infallible;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use http::Uri;
use http::uri::{Authority, Scheme};

use crate::route::Route;
use crate::table::{RouteState, RouteTable};

/// One way of writing an origin, less any user info.
pub(crate) struct Spelling {
    pub(crate) route: Route,
    scheme: Option<Scheme>,
    authority: Box<str>,
}

impl RouteState for Spelling {}

#[inline]
pub(crate) fn host_and_port(uri: &Uri) -> &str {
    let authority = uri.authority().map_or("", Authority::as_str);
    authority.bytes().rposition(|byte| byte == b'@').map_or(authority, |at| &authority[at + 1..])
}

impl Spelling {
    #[inline]
    pub(crate) fn is_that_of(&self, uri: &Uri) -> bool {
        let written = uri.authority().map_or("", Authority::as_str);
        self.scheme.as_ref() == uri.scheme()
            && (*self.authority == *written || *self.authority == *host_and_port(uri))
    }
}

#[derive(Default)]
pub(crate) struct Router {
    hasher: RandomState,
    spellings: RouteTable<Spelling>,
}

impl Router {
    #[inline]
    pub(crate) fn find(&self, uri: &Uri) -> Arc<Spelling> {
        let authority = host_and_port(uri);
        let make = || {
            let (route, scheme) = (Route::from_uri(uri), uri.scheme().cloned());
            Ok::<_, Infallible>((
                route.clone(),
                Spelling { route, scheme, authority: authority.into() },
            ))
        };
        let hash = self.hasher.hash_one(authority);
        let Ok(spelling) = self.spellings.find_or_insert(hash, |_, it| it.is_that_of(uri), make);
        spelling
    }
}
