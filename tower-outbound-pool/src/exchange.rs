//! One request on one connection, and what its end says about that connection and its replica.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use http::{HeaderName, Request, Response, Version, response};
use hyper::body::Incoming;
use tower_outbound_connect::CloseReason;
use tower_outbound_connect::internal::{Lease, SocketStatus, Symptom};
use tower_outbound_core::kit::{
    Attempt, Call, Ending, Event, Guard, Health, Moment, Outcome, Received, Transience,
};
use tower_outbound_core::transport::ConnectionInfo;
use tower_outbound_core::{Delivery, Error, ErrorKind, RequestBody};

use crate::connection::Connection;
use crate::origin::{Checkout, Origin, State};
use crate::replicas::Wish;
use crate::{capture, request};

/// A call that ran out of time sooner than this many typical latencies had too little of it.
const FAIR_TIMEOUT: u32 = 4;

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// Sends `request` on a connection to `origin`.
pub(crate) async fn send(
    origin: Arc<Origin>,
    attempt: Attempt,
    mut request: Request<RequestBody>,
) -> Result<Response<Incoming>, Error> {
    let (options, hyper) = (attempt.options(), &origin.common.config.hyper);
    loop {
        let (needs_new, is_repeatable) =
            (options.new_connection, options.repeatable && options.may_retry);
        let wish = Wish { tried: attempt.tried(), needs_new, is_repeatable, takes_any: false };
        let checkout =
            origin.check_out(wish, Some(&attempt)).await?.expect("a call waits at the cap");
        let Some(exchange) = Exchange::begin(&origin, &attempt, checkout, &request)? else {
            continue;
        };
        let connection = &exchange.connection;
        let original = if connection.is_http2() {
            request::for_http2(&mut request)
        } else {
            let host = hyper.sets_host.then(|| origin.host_header(request.uri()));
            request::for_http1(&mut request, host, connection.connected.is_proxied())
        };
        capture::fill(request.extensions(), connection);
        let Some(sending) = connection.send(request, exchange.usage) else {
            return Err(attempt
                .failure()
                .unwrap_or_else(|| attempt.error(Symptom::Canceled.meaning())));
        };
        let mut error = match sending.await {
            Ok(response) => {
                let (mut head, body) = response.into_parts();
                exchange.answered(&mut head);
                return Ok(Response::from_parts(head, body));
            }
            Err(error) => error,
        };
        let Some(unsent) = error.take_message() else {
            return Err(exchange.failed(&attempt, error.into_error()));
        };
        attempt.set_delivery(Delivery::NeverSent);
        connection.socket.retire(CloseReason::Peer);
        if exchange.was_dialled || !hyper.resends_canceled {
            return Err(attempt.error(Symptom::Canceled.meaning()).with_cause(error.into_error()));
        }
        exchange.end(None);
        request = unsent;
        original.restore(&mut request);
    }
}

struct Exchange {
    origin: Arc<Origin>,
    connection: Arc<Connection>,
    lease: Lease,
    usage: u64,
    /// The connection was dialled just now, and has not lain in the pool.
    was_dialled: bool,
    sent_at: Moment,
    /// The replica no longer counts it as waiting for its head.
    is_settled: AtomicBool,
    /// It has been judged a failure, or its failure is not the replica's fault.
    is_judged: AtomicBool,
    is_ended: AtomicBool,
}

impl Exchange {
    /// `None` if the connection began to close just now, so that the call needs another.
    #[inline]
    fn begin(
        origin: &Arc<Origin>,
        attempt: &Attempt,
        mut checkout: Checkout,
        request: &Request<RequestBody>,
    ) -> Result<Option<Arc<Self>>, Error> {
        let connection = &checkout.connection;
        if request.version() == Version::HTTP_2 && !connection.is_http2() && attempt.is_grpc() {
            origin.change(|state| state.give_back(checkout));
            let problem = "gRPC needs HTTP/2, which the server did not offer";
            return Err(attempt.error(ErrorKind::InvalidRequest).with_note(problem));
        }
        let dial = checkout.dialled.as_ref().map(|(_, time)| *time);
        let lease = match dial {
            Some(_) => Some(Lease::new(&connection.socket, attempt)),
            None => Lease::try_new(&connection.socket, attempt),
        };
        let connected = lease.as_ref().map(|it| {
            attempt.connected(ConnectionInfo { dial, reused: Some(dial.is_none()), ..it.info() })
        });
        let (Some(lease), Some(Ok(()))) = (lease, &connected) else {
            origin.change(|state| state.give_back(checkout));
            return connected.transpose().map(|_| None);
        };
        drop(checkout.dialled.take());
        let Checkout { connection, usage, at: sent_at, .. } = checkout;
        if origin.common.config.hyper.max_idle == 0 {
            connection.socket.retire(CloseReason::Pool);
        }
        let (origin, (is_settled, is_judged, is_ended)) = (origin.clone(), Default::default());
        let exchange = Arc::new(Self {
            origin,
            connection,
            lease,
            usage,
            was_dialled: dial.is_some(),
            sent_at,
            is_settled,
            is_judged,
            is_ended,
        });
        attempt.hold(exchange.clone());
        Ok(Some(exchange))
    }

    #[inline]
    fn answered(&self, head: &mut response::Parts) {
        let connection = &self.connection;
        self.lease.answered(head);
        let is_tunnel = connection.is_http2()
            && head.extensions.get::<hyper::upgrade::OnUpgrade>().is_some()
            && connection.socket.status().0 == SocketStatus::Upgraded;
        connection.connected.get_extras(&mut head.extensions);
        let grpc_status = connection
            .is_http2()
            .then(|| head.headers.get(GRPC_STATUS)?.to_str().ok()?.parse().ok());
        let is_failure = Health::of_response(head.status, grpc_status.flatten()).is_failure();
        let now = Moment::now();
        self.is_judged.store(is_failure, Relaxed);
        self.origin.change(|state| {
            state.outage.worked();
            self.settle(state, true);
            if is_failure {
                state.replicas.failed(connection.replica, now);
            } else {
                self.count_success(state, now);
            }
            if is_tunnel {
                state.closed(connection);
            }
        });
    }

    #[inline]
    fn count_success(&self, state: &mut State, now: Moment) {
        let typical = state.replicas.typical;
        state.replicas.typical.add(now - self.sent_at, 0.05);
        if let Some(replica) = state.replicas.get(self.connection.replica) {
            replica.health.took(now - self.sent_at, typical, now);
            replica.health.succeeded(now);
        }
    }

    #[inline]
    fn settle(&self, state: &mut State, is_answered: bool) {
        if !self.is_settled.swap(true, Relaxed) {
            state
                .replicas
                .get(self.connection.replica)
                .into_iter()
                .for_each(|it| it.health.settled(is_answered));
        }
    }

    #[cold]
    fn failed(&self, attempt: &Attempt, cause: hyper::Error) -> Error {
        let symptom = Symptom::of(&cause, None);
        let is_closed = symptom.is_closed_connection();
        attempt.set_delivery(match symptom {
            _ if is_closed && self.lease.carried_nothing(symptom == Symptom::Lost) => {
                Delivery::NeverSent
            }
            Symptom::GoneAway => Delivery::Refused,
            // Only below an error of hyper's can these be a connector's, and then it is a tunnel's.
            Symptom::Unreachable | Symptom::Unacceptable | Symptom::Invalid => {
                Delivery::PossiblyProcessed
            }
            _ => symptom.delivery(true),
        });
        if let Some(error) = attempt.upload_error() {
            return error;
        }
        let mut meaning = symptom.meaning();
        let was_stale =
            is_closed && (self.lease.was_idle() || (self.usage == 1 && !self.was_dialled));
        self.is_judged.store(was_stale || symptom == Symptom::GoneAway, Relaxed);
        if is_closed {
            self.connection.socket.retire(CloseReason::Peer);
        }
        if was_stale {
            meaning.transience = Transience::StaleConnection;
            attempt.emit(Event::StaleConnection);
            self.lease.proved_stale();
        }
        attempt.error(meaning).with_cause(cause)
    }

    /// Without an outcome, the request was never sent.
    #[inline]
    fn end(&self, outcome: Option<&Outcome>) {
        if self.is_ended.swap(true, Relaxed) {
            return;
        }
        self.lease.end(outcome);
        let connection = &self.connection;
        let is_plain_end = outcome
            .is_some_and(|it| it.head_at.is_some() && it.grpc_status.is_none_or(|code| code == 0));
        let is_returning = connection.busy_with.load(SeqCst) == self.usage
            && outcome.is_some_and(|it| it.received == Received::All);
        if is_plain_end && !is_returning && !connection.is_http2() {
            return;
        }
        self.origin.change(|state| {
            outcome.filter(|_| !is_plain_end).into_iter().for_each(|it| self.judge(state, it));
            self.settle(state, false);
            if connection.is_http2() {
                state.stream_ended(connection);
            } else if is_returning {
                state.expect_back(connection, self.usage);
            }
        });
    }

    /// Tells the replica of a call that got no head, or a failure in its gRPC trailers.
    fn judge(&self, state: &mut State, outcome: &Outcome) {
        let (id, now, time) = (self.connection.replica, outcome.now, outcome.now - self.sent_at);
        let typical = state.replicas.typical.get();
        let Some(replica) = state.replicas.get(id).filter(|_| !self.is_judged.load(Relaxed)) else {
            return;
        };
        let is_cut_short = outcome.ending.is_timeout() || outcome.ending == Ending::Cancelled;
        if outcome.head_at.is_none() && is_cut_short {
            if typical.is_some_and(|typical| time < FAIR_TIMEOUT * typical) {
                return;
            } else if replica.health.has_been_silent_since(self.sent_at) {
                replica.health.was_silent(time, now);
            }
        }
        if outcome.health().is_failure() {
            // With a head, it has been counted as a success.
            replica.health.calls -=
                u64::from(outcome.head_at.is_some() && replica.health.calls > 0);
            state.replicas.failed(id, now);
        }
    }
}

impl Guard for Exchange {
    #[inline]
    fn release(&self, _: &Call, outcome: &Outcome) {
        self.end(Some(outcome));
    }
}
