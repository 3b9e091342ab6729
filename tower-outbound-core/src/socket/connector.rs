//! The connector layer that every layer crate hands out.

use std::error::Error as StdError;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::Connection;
use tower_layer::Layer;
use tower_service::Service;

use super::{Dial, DialHook, SocketIo};
use crate::BoxError;
use crate::service::Spare;
use crate::setting::{nonzero, or_panic};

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

    /// Caps one dial. The default is 10 s; of several caps that were set, the smallest holds.
    ///
    /// # Panics
    ///
    /// If `timeout` is zero.
    #[track_caller]
    #[must_use]
    pub fn dial_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(or_panic(nonzero("dial_timeout", timeout)));
        self
    }
}

impl<C> Layer<C> for ConnectorLayer {
    type Service = Connector<C>;

    fn layer(&self, inner: C) -> Connector<C> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Connector(Arc::new(Parts { inner: Spare::new(inner), layer: self.clone(), id }))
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
    inner: Spare<C>,
    layer: ConnectorLayer,
    id: u64,
}

impl<C> Service<Uri> for Connector<C>
where
    C: Service<Uri> + Clone + Send + 'static,
    C::Response: Connection + Send,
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
        let (mut inner, layer, id) = (self.0.inner.get(), self.0.layer.clone(), self.0.id);
        Box::pin(async move {
            let joined = Dial::current().filter(|dial| dial.covers(&uri));
            let dial = joined.clone().unwrap_or_else(|| Dial::new(id, &uri));
            layer.timeout.into_iter().for_each(|timeout| dial.cap(timeout));
            let connect = async {
                if let Some(admission) = layer.hook.and_then(|hook| hook.admit(&dial)) {
                    admission.await?;
                }
                poll_fn(|cx| inner.poll_ready(cx).map_err(Into::into)).await?;
                inner.call(uri).await.map_err(Into::into)
            };
            let io = match joined {
                Some(_) => connect.await.map(|io| SocketIo::new(io, None)),
                None => dial.drive(connect).await,
            };
            io.map_err(|cause| cause.downcast().map_or_else(DialError, |nested| *nested))
        })
    }
}

/// The error of a [`Connector`].
///
/// Its source is the inner connector's error, or our [`Error`](crate::Error) if time ran out.
#[derive(Debug)]
pub struct DialError(BoxError);

impl fmt::Display for DialError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("dial failed")
    }
}

impl StdError for DialError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0)
    }
}
