//! Everything that is particular to hyper-util's `legacy::Client`.

use std::error::Error as StdError;
use std::sync::Arc;

use http::{Extensions, Request};
pub(super) use hyper_util::client::legacy::ResponseFuture;
use hyper_util::client::legacy::connect::{CaptureConnection, Connected, capture_connection};
use hyper_util::client::legacy::{Error, pool};

use crate::call::Call;
use crate::socket::Socket;

pub(super) fn is_connect(error: &(dyn StdError + 'static)) -> bool {
    error.downcast_ref::<Error>().is_some_and(Error::is_connect)
}

/// The client refuses a relative URI or an unsupported version with an error that has no cause.
pub(super) fn is_invalid_request(error: &(dyn StdError + 'static)) -> bool {
    error.is::<Error>() && error.source().is_none() && error.to_string().contains("(User")
}

pub(super) fn is_pool_error(error: &(dyn StdError + 'static)) -> bool {
    error.is::<pool::Error>()
}

/// The client's report of the connection that it took for a request.
#[derive(Debug)]
pub(crate) struct Checkout(CaptureConnection);

impl Checkout {
    /// Asks for that report, unless the caller already has: a request holds only one capture.
    pub(crate) fn watch<B>(request: &mut Request<B>) -> Option<Self> {
        let theirs = std::mem::take(request.extensions_mut());
        let capture = capture_connection(request);
        let expected = theirs.len() + 1;
        request.extensions_mut().extend(theirs);
        (request.extensions().len() == expected).then_some(Self(capture))
    }

    pub(crate) fn has_happened(&self) -> bool {
        self.0.connection_metadata().is_some()
    }

    /// Keeps the pool from handing the connection out again. Calls on it carry on.
    pub(crate) fn poison(&self) {
        self.0.connection_metadata().iter().for_each(Connected::poison);
    }
}

/// Tells the current call which socket it was given.
///
/// The client copies a connection's extras into the request's capture after the checkout and
/// before the connection gets the request. That is the one moment at which the socket can be
/// marked in use with no gap for an eviction, so the copy is the signal.
struct Probe(Arc<Socket>);

impl Clone for Probe {
    fn clone(&self) -> Self {
        Call::with_current(|call| call.is_sealed().then(|| call.checked_out(&self.0)));
        Self(self.0.clone())
    }
}

pub(crate) fn with_probe(connected: Connected, socket: Arc<Socket>) -> Connected {
    connected.extra(Probe(socket))
}

/// The socket that carried a response. The probe must not travel on, into some other call.
pub(crate) fn take_socket(extensions: &mut Extensions) -> Option<Arc<Socket>> {
    extensions.remove::<Probe>().map(|probe| probe.0)
}
