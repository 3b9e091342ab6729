//! The connector layer that every layer crate hands out.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::Connection;
use tower_layer::Layer;
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{RouteTable, nonzero, or_panic};
use tower_outbound_core::{BoxError, Error, InvalidSetting, Route};
use tower_service::Service;

use crate::adapter::{DialError, Sending};
use crate::dial::Dial;
use crate::io::{Role, SocketIo};
use crate::socket::{Group, Socket};

/// A dial's wait for permission.
pub type Admission = Pin<Box<dyn Future<Output = Result<(), Error>> + Send>>;

/// What a connector layer does with each dial, and hears from our own pool.
pub trait DialHook: Send + Sync {
    /// Attaches to `dial`, and may make it wait.
    fn admit(self: Arc<Self>, dial: &Arc<Dial>) -> Option<Admission>;

    /// The pool has looked up the host of `route`.
    fn resolved(&self, _route: &Route, _time: Duration, _failed: bool) {}

    /// The pool knows the replicas of `route`.
    fn found_replicas(&self, _route: &Route, _source: Weak<dyn ReplicaSource>) {}
}

/// What the pool knows of one route's replicas.
pub trait ReplicaSource: Send + Sync {
    /// Each replica, and whether the route counts as unreachable.
    fn replicas(&self) -> (Vec<ReplicaFigures>, bool);
}

/// One address of a route.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are named for what they hold")]
pub struct ReplicaFigures {
    pub address: SocketAddr,
    pub state: &'static str,
    pub in_flight: u64,
    pub calls: u64,
    pub failures: u64,
    pub latency: Option<Duration>,
}

/// Wraps a hyper connector, so that a request layer can see and manage its sockets.
///
/// Get one from a layer's `connector_layer` method, and put it outside the TLS connector. However
/// many are stacked, each socket is watched once. Any of them caps a dial, DNS and TLS included.
#[derive(Clone, Default)]
pub struct ConnectorLayer {
    hook: Option<Arc<dyn DialHook>>,
    timeout: Option<Duration>,
}

impl ConnectorLayer {
    #[doc(hidden)]
    pub fn with_hook(hook: Arc<dyn DialHook>) -> Self {
        Self { hook: Some(hook), timeout: None }
    }

    #[doc(hidden)]
    pub fn hook(&self) -> Option<&Arc<dyn DialHook>> {
        self.hook.as_ref()
    }

    /// Attaches this layer to `dial`, and waits until it may begin.
    #[doc(hidden)]
    pub async fn admit(&self, dial: &Arc<Dial>) -> Result<(), Error> {
        self.timeout.into_iter().for_each(|timeout| dial.cap(timeout));
        match self.hook.clone().and_then(|hook| hook.admit(dial)) {
            Some(admission) => admission.await,
            None => Ok(()),
        }
    }

    /// Caps one dial. The default is 10 s; of several caps that were set, the smallest holds.
    ///
    /// # Panics
    ///
    /// If `timeout` is zero.
    #[track_caller]
    #[must_use]
    pub fn dial_timeout(self, timeout: Duration) -> Self {
        or_panic(self.try_dial_timeout(timeout))
    }

    /// [`dial_timeout`](Self::dial_timeout), with an error in place of the panic.
    pub fn try_dial_timeout(self, timeout: Duration) -> Result<Self, InvalidSetting> {
        Ok(Self { timeout: Some(nonzero("dial_timeout", timeout)?), ..self })
    }
}

impl<C> Layer<C> for ConnectorLayer {
    type Service = Connector<C>;

    fn layer(&self, inner: C) -> Connector<C> {
        let (inner, groups) = (Mutex::new(inner), RouteTable::default());
        Connector(Arc::new(Parts { inner, layer: self.clone(), groups }))
    }
}

impl fmt::Debug for ConnectorLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectorLayer")
            .field("dial_timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// The connector made by [`ConnectorLayer`].
#[derive(Clone, Debug)]
pub struct Connector<C>(Arc<Parts<C>>);

/// Behind one pointer, since hyper-util clones its connector twice for every request.
#[derive(Debug)]
struct Parts<C> {
    inner: Mutex<C>,
    layer: ConnectorLayer,
    /// By the authority as written, which is how hyper-util's pool goes.
    groups: RouteTable<Group>,
}

impl<C> Service<Uri> for Connector<C>
where
    C: Service<Uri> + Clone + Send + 'static,
    C::Response: Connection + Send + 'static,
    C::Error: Into<BoxError>,
    C::Future: Send,
{
    type Response = SocketIo<C::Response>;
    type Error = DialError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, DialError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), DialError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (parts, mut inner) = (self.0.clone(), self.0.inner.lock().clone());
        Box::pin(async move {
            let sending = Sending::current();
            // Inside another dial, a send of its own is some call that a resolver makes.
            let is_its_send = |dial: &Arc<Dial>| {
                sending
                    .as_ref()
                    .is_none_or(|it| dial.origin().is_some_and(|origin| it.is_for(origin)))
            };
            let joined = Dial::current().filter(is_its_send);
            let dial = joined.clone().unwrap_or_else(|| {
                let group =
                    parts.groups.get_or_insert(&Route::named(uri.to_string()), Group::default);
                let attempt = sending.as_ref().map(|sending| sending.attempt().clone());
                Arc::new(Dial::new(Socket::new(group, attempt.is_some()), &uri, attempt))
            });
            let connect = async {
                parts.layer.admit(&dial).await?;
                poll_fn(|cx| inner.poll_ready(cx).map_err(Into::into)).await?;
                inner.call(uri).await.map_err(Into::into)
            };
            let io = match joined {
                Some(_) => connect.await.map(|io| SocketIo::new(io, Role::None)),
                None => run_for(sending, &dial, connect).await,
            };
            io.map_err(|cause| cause.downcast().map_or_else(DialError, |nested| *nested))
        })
    }
}

/// Runs a dial of hyper-util's, and tells the send that began it what comes of it.
async fn run_for<T: Connection + 'static>(
    sending: Option<Arc<Sending>>,
    dial: &Arc<Dial>,
    connect: impl Future<Output = Result<T, BoxError>>,
) -> Result<SocketIo<T>, BoxError> {
    let mut waiting = sending.map(Sending::dialling);
    let mut running = pin!(dial.run(connect));
    let (io, reservation) = poll_fn(|cx| {
        if waiting.as_mut().is_some_and(|waiting| !waiting.is_still_waiting()) {
            dial.stop_reporting();
        }
        running.as_mut().poll(cx)
    })
    .await?;
    if let Some(waiting) = waiting {
        waiting.connected(reservation.map(|lease| (lease, dial.phase().1.elapsed())));
    }
    Ok(io)
}
