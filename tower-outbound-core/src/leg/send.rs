//! Watching one send to the inner service.

use std::mem;
use std::sync::Arc;
use std::task::Context;

use http::{Request, Response};

use crate::call::{Call, Expiry, Rules};
use crate::service::is_our_body;
use crate::socket::Socket;
use crate::time::{Moment, Timer};
use crate::transport::{self, Checkout, Transport};
use crate::{BoxError, Error, ErrorKind, HttpService, RequestBody};

#[derive(Debug, Default)]
pub(super) struct Sending {
    begun: bool,
    /// `None` if the inner service is another of our layers.
    transport: Option<Transport>,
    /// Boxed, since of a stack's nested futures only the innermost has one.
    watch: Option<Box<Watch>>,
}

#[derive(Debug, Default)]
struct Watch {
    checkout: Option<Checkout>,
    new_socket: Option<Arc<Socket>>,
    connected: bool,
    polled: bool,
    cap: Timer,
}

impl Sending {
    #[inline]
    pub(super) fn begin<S: HttpService>(
        &mut self,
        call: &Call,
        request: &mut Request<RequestBody>,
    ) {
        self.begun = true;
        if is_our_body::<S::Body>() {
            return;
        }
        let transport = Transport::of::<S::Future>();
        self.transport = Some(transport);
        call.seal();
        if let Some(rules) = call.rules() {
            call.announce(rules, request.headers_mut());
        }
        if transport == Transport::HyperUtil || call.expects_sockets() {
            let checkout = Checkout::watch(request);
            self.watch = Some(Box::new(Watch { checkout, ..Watch::default() }));
        }
    }

    /// Whether the inner service is the transport, as far as our layers are concerned.
    #[inline]
    pub(super) fn is_edge(&self) -> bool {
        self.transport.is_some()
    }

    /// Notes what the poll that just ended did about a connection. Returns the cap that was hit.
    #[inline]
    pub(super) fn after_poll(
        &mut self,
        call: &Call,
        is_ready: bool,
        cx: &mut Context<'_>,
    ) -> Option<(Expiry, ErrorKind)> {
        if let Some(watch) = self.watch.as_mut().filter(|watch| !watch.connected) {
            watch.look_for_connection(call, self.transport);
        }
        self.cap_hit(call, call.rules()?, is_ready, cx)
    }

    fn cap_hit(
        &mut self,
        call: &Call,
        rules: &Rules,
        is_ready: bool,
        cx: &mut Context<'_>,
    ) -> Option<(Expiry, ErrorKind)> {
        if is_ready {
            // A server that was told the attempt cap gives up at the same moment as we do, and its
            // answer must not race our timer.
            rules.attempt?;
            return call.next_cap(rules).filter(|(expiry, _)| expiry.at <= Moment::now());
        }
        let cap = call.next_cap(rules)?;
        self.watch.get_or_insert_default().cap.poll_until(cap.0.at, cx).is_ready().then_some(cap)
    }

    /// Shows the response head to the socket that carried it.
    #[inline]
    pub(super) fn answered<B>(&mut self, call: &Call, response: &mut Response<B>) {
        if self.begun && call.is_checked_out() {
            self.hand_over_checkout(call);
            if let Some(socket) = transport::take_socket(response.extensions_mut()) {
                socket.answered(response);
            }
        }
        self.watch = None;
    }

    /// Gives a socket that still lacks it the means to take itself out of the pool.
    #[inline]
    fn hand_over_checkout(&mut self, call: &Call) {
        if let Some(watch) = &mut self.watch
            && let Some(socket) = watch.new_socket.take().filter(|_| !call.changed_socket())
            && let Some(checkout) = watch.checkout.take()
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
        if self.begun {
            let watched = self.watch.as_ref().is_some_and(|watch| watch.checkout.is_some());
            self.hand_over_checkout(call);
            let transport = self.transport.unwrap_or(Transport::Unknown);
            call.settle_delivery(|evidence| evidence.after_drop(transport, watched));
        }
    }
}

impl Watch {
    fn look_for_connection(&mut self, call: &Call, transport: Option<Transport>) {
        let Some(checkout) = &self.checkout else { return };
        if call.is_checked_out() {
            self.connected = true;
            // Remembered now, since an expiry takes the socket from the record.
            self.new_socket = call.new_socket();
            return;
        }
        let first = !mem::replace(&mut self.polled, true);
        if checkout.has_happened() {
            call.checked_out_unknown(first);
        } else if first && transport == Some(Transport::HyperUtil) {
            call.awaits_connection();
        }
    }
}
