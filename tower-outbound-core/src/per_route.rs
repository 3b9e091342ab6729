//! Settings that differ by route, and routes that users define.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use foldhash::fast::RandomState;
use http::Request;

use crate::body::RequestBody;
use crate::route::Route;
use crate::setting::InvalidSetting;

type RouteFn = dyn Fn(&Request<RequestBody>) -> Route + Send + Sync;

/// A user's route function, if there is one.
#[derive(Clone, Default)]
pub struct RouteBy(Option<Arc<RouteFn>>);

impl RouteBy {
    /// Uses `function` in place of the URI.
    pub fn new(function: impl Fn(&Request<RequestBody>) -> Route + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(function)))
    }

    /// Whether there is a function.
    pub fn is_set(&self) -> bool {
        self.0.is_some()
    }

    /// What the function says. `None` means the route of the URI.
    #[inline]
    pub fn custom(&self, request: &Request<RequestBody>) -> Option<Route> {
        self.0.as_ref().map(|function| function(request))
    }
}

impl fmt::Debug for RouteBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "function" } else { "uri" })
    }
}

type Change<T> = Arc<dyn Fn(&mut T) + Send + Sync>;

/// Settings with overrides for some routes.
///
/// A route keeps its changes rather than their result, so the order of setters does not matter.
/// They apply on top of the defaults and of any wildcard that covers the route.
#[derive(Clone)]
pub struct PerRoute<T> {
    default: T,
    changes: Vec<Change<T>>,
    routes: HashMap<Route, Vec<Change<T>>, RandomState>,
    has_wildcards: bool,
}

impl<T: Clone + Send + Sync + 'static> PerRoute<T> {
    /// `default` for every route.
    pub fn new(default: T) -> Self {
        let mut settings = Self::starting_from(default.clone());
        settings.change(move |all| *all = default.clone());
        settings
    }

    fn starting_from(default: T) -> Self {
        Self { default, changes: Vec::new(), routes: HashMap::default(), has_wildcards: false }
    }

    /// Changes the defaults.
    pub fn change(&mut self, change: impl Fn(&mut T) + Send + Sync + 'static) {
        change(&mut self.default);
        self.changes.push(Arc::new(change));
    }

    /// The settings of `route`, to be changed and then passed to [`set_route`](Self::set_route).
    pub fn for_route(&self, route: &Route) -> Self {
        Self::starting_from(self.get(route))
    }

    /// Gives `route` the changes that were made to `own`.
    pub fn set_route(&mut self, route: Route, own: Self) -> Result<(), InvalidSetting> {
        if !own.routes.is_empty() {
            return Err(InvalidSetting::new("route", "a route cannot have routes of its own"));
        }
        self.has_wildcards |= route.is_wildcard();
        self.routes.entry(route).or_default().extend(own.changes);
        Ok(())
    }

    /// The settings of routes that have none of their own.
    pub fn default_settings(&self) -> &T {
        &self.default
    }

    /// The settings of `route`.
    pub fn get(&self, route: &Route) -> T {
        let mut settings = self.default.clone();
        let wildcards = self.has_wildcards.then(|| route.wildcards()).into_iter().flatten();
        for key in wildcards.filter(|key| key != route).chain([route.clone()]) {
            self.routes.get(&key).into_iter().flatten().for_each(|change| change(&mut settings));
        }
        settings
    }

    /// The route or closest wildcard whose settings `route` has, unless it has the defaults.
    #[inline]
    pub fn key_of(&self, route: &Route) -> Option<&Route> {
        let known = |route: &Route| Some(self.routes.get_key_value(route)?.0);
        known(route).or_else(|| {
            self.has_wildcards.then(|| route.wildcards().rev().find_map(|it| known(&it)))?
        })
    }

    /// The routes and wildcards that have settings of their own.
    pub fn keys(&self) -> impl Iterator<Item = &Route> {
        self.routes.keys()
    }

    /// The defaults, and the settings of each of the [`keys`](Self::keys).
    pub fn all(&self) -> impl Iterator<Item = T> {
        self.keys().map(|route| self.get(route)).chain([self.default.clone()])
    }

    /// Runs `make` once on each of [`all`](Self::all), so that a call only has to look up the result.
    pub fn resolve<U>(&self, make: impl Fn(T) -> U) -> Resolved<U> {
        let routes = self.keys().map(|route| (route.clone(), make(self.get(route)))).collect();
        Resolved { default: make(self.default.clone()), routes, has_wildcards: self.has_wildcards }
    }
}

/// What [`PerRoute::resolve`] made of each route's settings.
#[derive(Debug)]
pub struct Resolved<T> {
    default: T,
    routes: HashMap<Route, T, RandomState>,
    has_wildcards: bool,
}

impl<T> Resolved<T> {
    /// That of `route` or of the closest wildcard, unless it has the defaults.
    #[inline]
    pub fn own(&self, route: &Route) -> Option<&T> {
        self.routes.get(route).or_else(|| {
            self.has_wildcards
                .then(|| route.wildcards().rev().find_map(|it| self.routes.get(&it)))?
        })
    }

    /// That of `route`.
    #[inline]
    pub fn get(&self, route: &Route) -> &T {
        self.own(route).unwrap_or(&self.default)
    }
}

impl<T: Clone + Default + Send + Sync + 'static> Default for PerRoute<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: fmt::Debug> fmt::Debug for PerRoute<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("PerRoute");
        out.field("default", &self.default).field("routes", &self.routes.keys()).finish()
    }
}
