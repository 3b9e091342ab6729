//! Lets a caller see, and poison, the connection that a request takes.

use std::fmt;
use std::sync::Arc;

use http::{Extensions, Request};
use tokio::sync::watch;
use tower_outbound_connect::CloseReason;

use crate::connection::Connection;

/// Asks for the connection that `request` takes, as hyper-util's function of this name does.
pub fn capture_connection<B>(request: &mut Request<B>) -> CaptureConnection {
    let (sender, receiver) = watch::channel(None);
    request.extensions_mut().insert(Capture(sender));
    CaptureConnection(receiver)
}

#[derive(Clone)]
struct Capture(watch::Sender<Option<CapturedConnection>>);

#[inline]
pub(crate) fn fill(extensions: &Extensions, connection: &Arc<Connection>) {
    if let Some(Capture(sender)) = extensions.get() {
        sender.send_replace(Some(CapturedConnection(connection.clone())));
    }
}

/// Made by [`capture_connection`].
#[derive(Clone, Debug)]
pub struct CaptureConnection(watch::Receiver<Option<CapturedConnection>>);

impl CaptureConnection {
    /// The connection of the latest attempt, if one has taken any.
    pub fn connection_metadata(&self) -> Option<CapturedConnection> {
        self.0.borrow().clone()
    }

    /// Waits until there is one. `None` if the call ends without.
    pub async fn wait_for_connection_metadata(&mut self) -> Option<CapturedConnection> {
        self.0.wait_for(Option::is_some).await.ok()?.clone()
    }
}

/// A connection of the pool.
#[derive(Clone)]
pub struct CapturedConnection(Arc<Connection>);

impl CapturedConnection {
    /// Gives it no further calls, and closes it once those on it have ended.
    pub fn poison(&self) {
        self.0.socket.retire(CloseReason::Pool);
    }

    /// Whether it goes to a forward proxy.
    pub fn is_proxied(&self) -> bool {
        self.0.connected.is_proxied()
    }

    /// Whether TLS negotiated HTTP/2.
    pub fn is_negotiated_h2(&self) -> bool {
        self.0.connected.is_negotiated_h2()
    }

    /// Copies what the connector has said of it, such as its addresses, into `extensions`.
    pub fn get_extras(&self, extensions: &mut Extensions) {
        self.0.connected.get_extras(extensions);
    }
}

impl fmt::Debug for CapturedConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CapturedConnection").field(&self.0.socket.id).finish()
    }
}
