//! An origin as calls and tasks share it: its lock, and the tasks that dial and look up.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Poll, ready};
use std::time::Duration;

use http::{HeaderValue, Uri};
use tokio::runtime::Handle;
use tower_outbound_connect::internal::{Dial, ReplicaFigures, ReplicaSource, Symptom};
use tower_outbound_connect::{CloseReason, Protocol};
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{Attempt, Moment, RouteState, Timer};
use tower_outbound_core::{BoxError, Error, ErrorKind, Phase, Route};

use super::state::{Checkout, Effect, State};
use crate::config::Config;
use crate::connection::{Connection, Open, Opened};
use crate::replicas::Wish;
use crate::request::host_header;
use crate::source::{Changes, Source};

/// What all origins of a pool share.
pub(crate) struct Common {
    pub(crate) config: Arc<Config>,
    pub(crate) open: Open,
}

pub(crate) struct Origin {
    pub(crate) common: Arc<Common>,
    /// Its scheme and authority.
    uri: Uri,
    host: HeaderValue,
    route: Route,
    source: Option<Source>,
    changes: Option<Changes>,
    state: Mutex<State>,
}

impl RouteState for Origin {}

impl Origin {
    pub(crate) fn new(common: Arc<Common>, uri: &Uri, route: Route, protocol: Protocol) -> Self {
        // Copied, since a part of the request's URI would keep all of it in memory.
        let (scheme, authority) =
            (uri.scheme_str().unwrap_or("http"), uri.authority().map_or("", |it| it.as_str()));
        let uri = Uri::try_from(format!("{scheme}://{authority}/")).unwrap_or_else(|_| uri.clone());
        let config = &common.config;
        let source = config.sources.get(&route).or(config.resolver.as_ref());
        let source = source
            .filter(|_| matches!(scheme, "http" | "https") && !(config.is_left_to_connector)(&uri))
            .cloned();
        let state = Mutex::new(State::new(config.clone(), uri.clone(), protocol, source.is_some()));
        let changes = source.as_ref().and_then(Source::changes);
        Self { host: host_header(&uri), uri, route, source, changes, state, common }
    }

    #[inline]
    pub(crate) fn host_header(&self, uri: &Uri) -> HeaderValue {
        let is_same =
            uri.authority().map(|it| it.as_str()) == self.uri.authority().map(|it| it.as_str());
        if is_same { self.host.clone() } else { host_header(uri) }
    }

    /// Changes the state, and then does what that calls for.
    #[inline]
    pub(crate) fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if !state.effects.is_empty() {
            let effects = std::mem::take(&mut state.effects);
            drop(state);
            effects.into_iter().for_each(|effect| self.carry_out(effect));
        }
        result
    }

    /// Keeps no connection from now on.
    pub(crate) fn start_draining(self: &Arc<Self>) {
        self.change(|state| {
            state.is_draining = true;
            state.serve();
        });
    }

    /// Fails every waiting call, and closes every socket at once.
    pub(crate) fn abort(self: &Arc<Self>, kind: ErrorKind) {
        let error = Error::unsent(kind, self.route.clone(), Phase::Connect);
        self.change(|state| state.abort(&error));
    }

    /// Outside a runtime a task is dropped, and the next review by a waiter starts another.
    fn carry_out(self: &Arc<Self>, effect: Effect) {
        match effect {
            Effect::Wake(waker) => waker.wake(),
            Effect::Abort(task) => task.abort(),
            Effect::Release(_) => {}
            Effect::LookUp { id, timeout } => {
                let task = LookupTask { origin: self.clone(), id };
                Handle::try_current()
                    .into_iter()
                    .zip([task])
                    .for_each(|(it, task)| drop(it.spawn(task.run(timeout))));
            }
            Effect::Dial { id, replica, dial } => {
                let task = ConnectionTask { origin: self.clone(), id, connection: None };
                let Ok(runtime) = Handle::try_current() else { return };
                let handle = runtime.spawn(task.run(dial, replica)).abort_handle();
                match self.state.lock().tasks.get_mut(&id) {
                    Some(place) => *place = Some(handle),
                    None => handle.abort(),
                }
            }
        }
    }

    /// A connection for `attempt`. Without an attempt, `None` says that the socket cap is reached.
    #[inline]
    pub(crate) async fn check_out(
        self: &Arc<Self>,
        wish: Wish,
        attempt: Option<&Attempt>,
    ) -> Result<Option<Checkout>, Error> {
        let now = Moment::now();
        let arrive = |state: &mut State| {
            if let Some(list) = self.changes.as_ref().and_then(|it| it.next(self.route.port()?)) {
                state.looked_up(Ok(list), true);
            }
            state.arrive(&wish, attempt, now).ok_or_else(|| state.enqueue(wish, attempt, now))
        };
        match self.change(arrive) {
            Ok(checkout) => Ok(Some(checkout)),
            Err(Ok(id)) => Box::pin(Place { origin: self, id: Some(id) }.wait(attempt)).await,
            Err(Err(error)) => {
                attempt.into_iter().for_each(|attempt| attempt.enter(Phase::Connect));
                Err(error)
            }
        }
    }

    fn dial_error(&self, cause: BoxError, phase: Phase) -> Error {
        cause.downcast::<Error>().map_or_else(
            |cause| {
                let meaning = Symptom::of_dial(&*cause, self.uri.scheme_str()).meaning();
                Error::unsent(meaning, self.route.clone(), phase).with_cause(cause)
            },
            |ours| match ours.route() == &self.route && ours.phase().is_connecting() {
                true => *ours,
                // It is that of some call which the connector has made.
                false => Error::unsent(Symptom::Unreachable.meaning(), self.route.clone(), phase)
                    .with_cause(ours),
            },
        )
    }
}

impl ReplicaSource for Origin {
    fn replicas(&self) -> (Vec<ReplicaFigures>, bool) {
        let (state, now) = (self.state.lock(), Moment::now());
        let figures = state.replicas.figures(now);
        (figures, state.outage.is_unreachable(&state.config.outage, now))
    }
}

/// A call's place among the waiters.
struct Place<'a> {
    origin: &'a Arc<Origin>,
    id: Option<u64>,
}

impl Place<'_> {
    async fn wait(mut self, attempt: Option<&Attempt>) -> Result<Option<Checkout>, Error> {
        let (id, mut timer, mut phase) = (self.id.expect("it waits"), Timer::default(), None);
        attempt.into_iter().for_each(|attempt| attempt.enter(Phase::Connect));
        let result = poll_fn(|cx| {
            loop {
                match self.origin.change(|state| state.poll_waiter(id, cx.waker(), Moment::now())) {
                    Ok(result) => return Poll::Ready(result),
                    Err(waiting) if timer.poll_until(waiting.review_at, cx).is_pending() => {
                        return waiting.report(attempt, &mut phase);
                    }
                    Err(_) => {}
                }
            }
        })
        .await;
        self.id = None;
        result
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.id.into_iter().for_each(|id| self.origin.change(|state| state.abandon(id)));
    }
}

/// Dials, and then does the connection's I/O. Dropping it, for any reason, takes both off the books.
struct ConnectionTask {
    origin: Arc<Origin>,
    id: u64,
    connection: Option<Arc<Connection>>,
}

impl ConnectionTask {
    async fn run(mut self, dial: Arc<Dial>, replica: u64) {
        let (origin, id) = (self.origin.clone(), self.id);
        origin.show_replicas();
        let (mut open, mut was_queued) =
            ((origin.common.open)(dial.clone(), origin.uri.clone(), replica), None);
        let opened = poll_fn(|cx| {
            let (polled, is_queued) = (open.as_mut().poll(cx), dial.phase().0 == Phase::Queue);
            if was_queued.replace(is_queued) != Some(is_queued) {
                origin.change(|state| state.dial_moved(id, is_queued, Moment::now()));
            }
            polled
        });
        let Opened { connection, mut driver, reservation } = match opened.await {
            Ok(opened) => opened,
            Err(cause) => {
                let error = origin.dial_error(cause, dial.phase().0);
                return origin.change(|state| state.dial_failed(id, &error));
            }
        };
        self.connection = Some(connection.clone());
        origin.change(|state| state.dial_connected(id, &connection, reservation));
        drop((open, dial));
        let mut streams = driver.max_streams();
        poll_fn(|cx| {
            let polled = driver.poll(cx);
            if polled.is_pending() && connection.has_come_free() {
                origin.change(|state| state.came_free(connection.clone()));
            }
            let before = std::mem::replace(&mut streams, driver.max_streams());
            match streams {
                _ if streams == before => {}
                Some(streams) => origin.change(|state| state.set_max_streams(&connection, streams)),
                None => {
                    connection.socket.retire(CloseReason::Peer);
                    origin.change(|state| state.closed(&connection));
                }
            }
            // The calls on it have been given the error.
            _ = ready!(polled);
            Poll::Ready(())
        })
        .await;
    }
}

impl Drop for ConnectionTask {
    fn drop(&mut self) {
        let mut dial = None;
        self.origin.change(|state| {
            state.tasks.remove(&self.id);
            dial = state.remove_dial(self.id);
            self.connection
                .iter()
                .filter(|it| !it.is_closed.load(Relaxed))
                .for_each(|it| state.closed(it));
        });
    }
}

struct LookupTask {
    origin: Arc<Origin>,
    id: u64,
}

impl LookupTask {
    async fn run(self, timeout: Duration) {
        let (origin, began) = (&self.origin, Moment::now());
        let Some(source) = &origin.source else { return };
        let (host, port) =
            (origin.uri.host().unwrap_or_default(), origin.route.port().unwrap_or(0));
        let answer = match tokio::time::timeout(timeout, source.look_up(host, port)).await {
            Ok(answer) => answer.map_err(|cause| {
                Error::unsent(Symptom::Unreachable.meaning(), origin.route.clone(), Phase::Dns)
                    .with_cause(cause)
            }),
            Err(_) => {
                Err(Error::unsent(ErrorKind::ConnectTimeout, origin.route.clone(), Phase::Dns)
                    .with_timeout(timeout))
            }
        };
        let is_exact = matches!(source, Source::Discovery(_));
        if !is_exact && host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_err() {
            let hooks = origin.common.config.layers.iter().filter_map(|layer| layer.hook());
            hooks.for_each(|hook| hook.resolved(&origin.route, began.elapsed(), answer.is_err()));
        }
        origin.change(|state| state.looked_up(answer, is_exact));
    }
}

impl Drop for LookupTask {
    fn drop(&mut self) {
        self.origin.state.lock().lookup_lost(self.id);
    }
}

impl Origin {
    fn show_replicas(self: &Arc<Self>) {
        let source: Weak<dyn ReplicaSource> = Arc::<Self>::downgrade(self);
        let hooks = self.common.config.layers.iter().filter_map(|layer| layer.hook());
        hooks.for_each(|hook| hook.found_replicas(&self.route, source.clone()));
    }
}
