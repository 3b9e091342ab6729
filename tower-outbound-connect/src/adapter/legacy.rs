//! How to learn which connection hyper-util's `legacy::Client` has taken.

use std::net::SocketAddr;
use std::sync::Arc;

use http::{Extensions, Request};
use hyper_util::client::legacy::connect::{
    CaptureConnection, Connected, HttpInfo, capture_connection,
};

use crate::socket::{Socket, SocketStatus};

/// The client's report of the connection that it took for a request.
#[derive(Debug)]
pub(super) struct Capture(CaptureConnection);

impl Capture {
    /// Asks for that report, unless the caller already has: a request holds only one capture.
    pub(super) fn new(extensions: &mut Extensions) -> Option<Self> {
        let mut request = Request::new(());
        let capture = capture_connection(&mut request);
        let theirs = std::mem::replace(extensions, std::mem::take(request.extensions_mut()));
        let expected = theirs.len() + 1;
        extensions.extend(theirs);
        (extensions.len() == expected).then_some(Self(capture))
    }

    pub(super) fn has_happened(&self) -> bool {
        self.0.connection_metadata().is_some()
    }

    /// The local and the remote address, if the connector is hyper-util's.
    pub(super) fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        let mut extras = Extensions::new();
        self.0.connection_metadata().as_ref()?.get_extras(&mut extras);
        extras.get::<HttpInfo>().map(|info| (info.local_addr(), info.remote_addr()))
    }

    /// Gives `socket` the means to keep the pool from handing it out again.
    pub(super) fn hand_over(self, socket: &Socket) {
        let mut state = socket.lock();
        let is_open = state.status != SocketStatus::Closed;
        if state.leave_pool.is_none() && is_open && self.has_happened() {
            let poison = move || self.0.connection_metadata().iter().for_each(Connected::poison);
            if socket.is_retiring() {
                poison();
            }
            state.leave_pool = Some(Box::new(poison));
        }
    }
}

/// An extra that calls a function whenever it is copied.
///
/// The client copies a connection's extras into the request's capture after the checkout and
/// before the connection gets the request. That is the one moment at which the socket can be
/// marked in use with no gap for an eviction, so the copy is the signal.
pub(super) struct Probe(pub(super) Arc<Socket>, pub(super) fn(&Arc<Socket>));

impl Clone for Probe {
    fn clone(&self) -> Self {
        self.1(&self.0);
        Self(self.0.clone(), self.1)
    }
}
