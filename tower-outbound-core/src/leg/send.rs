//! Watching one send to the inner service.

use std::any::TypeId;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::Request;
use http::response::Parts;

use crate::call::{Call, Expiry};
use crate::socket::Socket;
use crate::time::{Moment, Timer};
use crate::transport::{self, Checkout, Transport};
use crate::{BoxError, Error, ErrorKind, HttpService, RequestBody, ResponseBody};

#[derive(Debug)]
pub(super) struct Sending {
    /// `None` if the inner service is another of our layers.
    transport: Option<Transport>,
    checkout: Option<Checkout>,
    new_socket: Option<Arc<Socket>>,
    connected: bool,
    polled: bool,
    cap: Timer,
}

impl Sending {
    #[inline]
    pub(super) fn prepare<S: HttpService>(call: &Call, request: &mut Request<RequestBody>) -> Self {
        let mut sending = Self {
            transport: None,
            checkout: None,
            new_socket: None,
            connected: false,
            polled: false,
            cap: Timer::default(),
        };
        if TypeId::of::<S::Body>() != TypeId::of::<ResponseBody>() {
            let transport = Transport::of::<S::Future>();
            sending.transport = Some(transport);
            call.seal();
            call.announce(request.headers_mut());
            if transport == Transport::HyperUtil || call.expects_sockets() {
                sending.checkout = Checkout::watch(request);
            }
        }
        sending
    }

    /// Whether the inner service is the transport, as far as our layers are concerned.
    #[inline]
    pub(super) fn is_edge(&self) -> bool {
        self.transport.is_some()
    }

    /// Notes what the poll that just ended did about a connection.
    #[inline]
    pub(super) fn after_poll(&mut self, call: &Call) {
        let Some(checkout) = self.checkout.as_ref().filter(|_| !self.connected) else { return };
        if call.is_checked_out() {
            self.connected = true;
            // Remembered now, since an expiry takes the socket from the record.
            self.new_socket = call.new_socket();
            return;
        }
        let first = !std::mem::replace(&mut self.polled, true);
        if checkout.has_happened() {
            call.checked_out_unknown(first);
        } else if first && self.transport == Some(Transport::HyperUtil) {
            call.awaits_connection();
        }
    }

    /// Ready when the send has hit a cap.
    #[inline]
    pub(super) fn poll_cap(
        &mut self,
        call: &Call,
        cx: &mut Context<'_>,
    ) -> Poll<(Expiry, ErrorKind)> {
        let Some((expiry, kind)) = call.rules().and_then(|rules| call.next_cap(rules)) else {
            return Poll::Pending;
        };
        ready!(self.cap.poll_until(expiry.at, cx));
        Poll::Ready((expiry, kind))
    }

    /// The attempt cap, if a result came no sooner than that. A server that was told the cap gives
    /// up at the same moment, and its answer must not race our timer.
    #[inline]
    pub(super) fn overdue(&self, call: &Call) -> Option<(Expiry, ErrorKind)> {
        let rules = call.rules().filter(|rules| rules.attempt.is_some())?;
        call.next_cap(rules).filter(|(expiry, _)| expiry.at <= Moment::now())
    }

    /// Shows the response head to the socket that carried it.
    #[inline]
    pub(super) fn answered(&mut self, call: &Call, head: &mut Parts) {
        if call.is_checked_out() {
            self.hand_over_checkout(call);
            transport::take_socket(&mut head.extensions)
                .into_iter()
                .for_each(|socket| socket.answered(head));
        }
    }

    /// Gives a socket that still lacks it the means to take itself out of the pool.
    #[inline]
    fn hand_over_checkout(&mut self, call: &Call) {
        if let Some(socket) = self.new_socket.take().filter(|_| !call.changed_socket())
            && let Some(checkout) = self.checkout.take()
        {
            socket.offer_checkout(checkout);
        }
    }

    pub(super) fn failed(&mut self, call: &Call, cause: BoxError) -> Error {
        self.hand_over_checkout(call);
        let transport = self.transport.unwrap_or(Transport::Unknown);
        transport::send_error(call, transport, call.socket().as_deref(), cause)
    }

    pub(super) fn abandoned(&mut self, call: &Call) {
        let watched = self.checkout.is_some();
        self.hand_over_checkout(call);
        let transport = self.transport.unwrap_or(Transport::Unknown);
        call.settle_delivery(|evidence| evidence.after_drop(transport, watched));
    }
}
