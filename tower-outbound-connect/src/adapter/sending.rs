//! Watching one send to a transport.

use std::any::TypeId;
use std::error::Error as StdError;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_LENGTH;
use http::uri::Scheme;
use http::{HeaderValue, Method, Version, request, response};
use hyper_util::client::legacy::ResponseFuture;
use hyper_util::client::legacy::connect::{Connected, HttpInfo};
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{Attempt, Event, Transience};
use tower_outbound_core::transport::{Adapter, ConnectionInfo, Meaning, Watch};
use tower_outbound_core::{BoxError, Error, ErrorKind, Phase};

use super::evidence::{Evidence, SocketEvidence, Transport};
use super::legacy::{Capture, Probe};
use super::reported::ReportedFuture;
use super::symptom::{Symptom, dial_verdict};
use crate::socket::{Lease, Socket};

/// Reads hyper-util's client, a tonic `Channel`, reqwest, and services built on them.
pub static ADAPTER: Adapter = Adapter { priority: 1, watch: Sending::begin::<false>, read_error };

/// The same for a layer that has handed out a connector layer. It looks for hyper-util's client
/// behind any service.
pub static SOCKET_ADAPTER: Adapter =
    Adapter { priority: 2, watch: Sending::begin::<true>, read_error };

fn read_error(error: &(dyn StdError + 'static)) -> Meaning {
    Symptom::of(error, None).meaning()
}

// The connector gets no request, so this is how it finds the send that it works for.
scoped_tls::scoped_thread_local!(static CURRENT: Arc<Sending>);

/// One send.
#[derive(Debug)]
pub struct Sending {
    attempt: Attempt,
    scheme: Option<Scheme>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    evidence: Evidence,
    capture: Option<Capture>,
    is_polled: bool,
    /// Where a connection that was at hand came from, if no connector layer watches it.
    pooled: Option<Option<SocketAddr>>,
    /// The socket that it has dialled, and how long that took.
    dialled: Option<(Lease, Duration)>,
    lease: Option<Arc<Lease>>,
    changed_socket: bool,
}

/// Recognised by its future, which a layer that sends twice cannot pass on as its own.
fn transport_of(future: TypeId) -> Transport {
    #[cfg(feature = "tonic")]
    if future == TypeId::of::<tonic::transport::channel::ResponseFuture>() {
        return Transport::SendsOnce;
    }
    if future == TypeId::of::<ResponseFuture>() { Transport::HyperUtil } else { Transport::Unknown }
}

/// hyper sends some requests without reading their body, whose being unread then proves nothing.
fn reads_body(head: &request::Parts) -> bool {
    let is_zero = |it: &HeaderValue| it.as_bytes().trim_ascii().iter().all(|digit| *digit == b'0');
    !matches!(head.method, Method::GET | Method::HEAD | Method::CONNECT)
        && head.version >= Version::HTTP_11
        && !head.headers.get(CONTENT_LENGTH).is_some_and(is_zero)
}

pub(crate) fn with_probe(connected: Connected, socket: Arc<Socket>) -> Connected {
    connected.extra(Probe(socket, |socket| {
        Sending::current().iter().for_each(|it| it.checked_out(socket))
    }))
}

impl Sending {
    fn begin<const HAS_CONNECTOR: bool>(
        future: TypeId,
        attempt: &Attempt,
        head: &mut request::Parts,
        has_body: bool,
    ) -> Option<Arc<dyn Watch>> {
        if future == TypeId::of::<ReportedFuture>() {
            return None;
        }
        let transport = transport_of(future);
        let captures = HAS_CONNECTOR || transport == Transport::HyperUtil;
        let capture = captures.then(|| Capture::new(&mut head.extensions)).flatten();
        if has_body && transport != Transport::Unknown {
            attempt.track_upload();
        }
        let evidence = Evidence {
            transport,
            is_captured: capture.is_some(),
            checked_out: false,
            dial_unfinished: false,
            has_upload: has_body && reads_body(head),
            upload_polled: false,
        };
        let state = State {
            evidence,
            capture,
            is_polled: false,
            pooled: None,
            dialled: None,
            lease: None,
            changed_socket: false,
        };
        let (attempt, scheme) = (attempt.clone(), head.uri.scheme().cloned());
        Some(Arc::new(Self { attempt, scheme, state: Mutex::new(state) }))
    }

    /// The send whose transport is being called or polled.
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.is_set().then(|| CURRENT.with(Arc::clone))
    }

    /// The attempt that it is for.
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    pub(crate) fn is_for(&self, attempt: &Attempt) -> bool {
        self.attempt == *attempt
    }

    /// Notes that the transport is known to send this request at most once.
    pub fn is_sent_once(&self) {
        self.state.lock().evidence.transport = Transport::SendsOnce;
    }

    /// Notes that the transport is dialling for it. So a socket that it took earlier has failed it.
    pub fn dialling(self: Arc<Self>) -> AwaitedDial {
        self.reached_pool();
        let mut state = self.state.lock();
        let earlier = state.lease.take();
        (state.changed_socket, state.pooled) = (state.changed_socket || earlier.is_some(), None);
        drop(state);
        earlier.iter().for_each(|lease| lease.end(None));
        AwaitedDial(Some(self))
    }

    /// A pool dials or takes a socket as soon as it is polled. If that was not the first poll, a
    /// service above the pool, such as a `Buffer`, has kept the request until now.
    fn reached_pool(&self) {
        let state = self.state.lock();
        let was_kept = state.is_polled && state.evidence.transport == Transport::Unknown;
        drop(state);
        if was_kept && self.attempt.progress().phase == Phase::Send {
            self.attempt.enter(Phase::Ready);
        }
    }

    /// Notes that the transport took `socket`. May be repeated.
    fn checked_out(&self, socket: &Arc<Socket>) {
        let is_it = |lease: &Lease| Arc::ptr_eq(lease.socket(), socket);
        if self.state.lock().lease.as_deref().is_some_and(is_it) {
            return;
        }
        self.reached_pool();
        let lease = Arc::new(Lease::new(socket, &self.attempt));
        let mut state = self.state.lock();
        let (earlier, dialled) = (state.lease.replace(lease.clone()), state.dialled.take());
        state.changed_socket |= earlier.is_some();
        state.evidence.checked_out = true;
        drop(state);
        earlier.iter().for_each(|lease| lease.end(None));
        let dial = dialled.filter(|(lease, _)| is_it(lease)).map(|(_, time)| time);
        _ = self.attempt.connected(ConnectionInfo {
            reused: Some(dial.is_none()),
            dial,
            ..lease.info()
        });
        self.attempt.hold(lease);
    }

    /// Notes what the poll that just ended did about a connection that no connector layer watches.
    fn look_for_connection(&self) {
        let mut state = self.state.lock();
        let is_first = !std::mem::replace(&mut state.is_polled, true);
        let Some(capture) = state.capture.as_ref().filter(|_| !state.evidence.checked_out) else {
            return;
        };
        if capture.has_happened() {
            let (local, peer) = capture.addresses().unzip();
            (state.evidence.checked_out, state.pooled) = (true, is_first.then_some(local));
            drop(state);
            let reused = is_first.then_some(true);
            _ = self.attempt.connected(ConnectionInfo {
                peer,
                reused,
                ..ConnectionInfo::default()
            });
        } else if is_first && state.evidence.transport == Transport::HyperUtil {
            drop(state);
            self.awaits_connection();
        }
    }

    fn awaits_connection(&self) {
        if self.attempt.progress().phase == Phase::Send {
            self.attempt.enter(Phase::Connect);
        }
    }

    /// What is known now that the send is over.
    fn conclude(&self) -> (Evidence, Option<Arc<Lease>>, Option<Option<SocketAddr>>) {
        let mut state = self.state.lock();
        let capture = state.capture.take().filter(|_| !state.changed_socket);
        let known = (state.evidence, state.lease.take(), state.pooled);
        drop(state);
        capture
            .zip(known.1.as_ref())
            .into_iter()
            .for_each(|(it, lease)| it.hand_over(lease.socket()));
        known
    }
}

impl Watch for Sending {
    fn run(self: Arc<Self>, is_poll: bool, step: &mut dyn FnMut()) {
        // The model checker's threads share one real thread.
        if cfg!(outbound_shuttle) {
            step()
        } else {
            CURRENT.set(&self, step)
        }
        if is_poll {
            self.look_for_connection();
        }
    }

    fn answered(&self, head: &mut response::Parts) {
        // The probe must not travel on, into some other call.
        head.extensions.remove::<Probe>();
        match (self.conclude(), head.extensions.get::<HttpInfo>()) {
            ((_, Some(lease), _), _) => lease.answered(head),
            // The client may have found its pooled connection closed, and silently taken another.
            ((_, None, pooled), Some(info)) if pooled != Some(Some(info.local_addr())) => {
                let peer = Some(info.remote_addr());
                _ = self.attempt.connected(ConnectionInfo { peer, ..ConnectionInfo::default() });
            }
            _ => {}
        }
    }

    fn failed(&self, cause: BoxError) -> Error {
        let (attempt, (mut evidence, lease, pooled)) = (&self.attempt, self.conclude());
        let ours = cause.downcast_ref::<Error>();
        let symptom = match ours.filter(|ours| ours.kind() == ErrorKind::ConnectTimeout) {
            Some(_) => Symptom::Unreachable,
            None => Symptom::of(&*cause, self.scheme.as_ref().map(Scheme::as_str)),
        };
        let socket = match &lease {
            Some(lease)
                if symptom.is_closed_connection()
                    && lease.carried_nothing(symptom == Symptom::Lost) =>
            {
                SocketEvidence::CarriedNothing
            }
            Some(lease) if lease.is_http1() => SocketEvidence::Http1,
            _ => SocketEvidence::Nothing,
        };
        evidence.upload_polled = attempt.progress().upload_polled;
        attempt.set_delivery(evidence.after_error(symptom, socket));
        if symptom.is_connect() {
            self.awaits_connection();
        }
        if let Some(error) =
            attempt.upload_error().or_else(|| ours.or(dial_verdict(&*cause)).cloned())
        {
            return error;
        }
        // Without a connector layer, an HTTP/2 connection that was at hand may have been busy.
        let is_http2 = Error::chain(&*cause).any(|error| error.is::<h2::Error>());
        let was_idle = lease.as_ref().map_or(pooled.is_some() && !is_http2, |it| it.was_idle());
        let mut meaning = symptom.meaning();
        if was_idle && symptom.is_closed_connection() {
            meaning.transience = Transience::StaleConnection;
            attempt.emit(Event::StaleConnection);
            lease.iter().for_each(|lease| lease.proved_stale());
        }
        let wrapped = Error::chain(&*cause).find_map(|error| error.downcast_ref::<Error>());
        let wrapped = wrapped.filter(|_| symptom == Symptom::Foreign && !evidence.upload_polled);
        wrapped.cloned().unwrap_or_else(|| attempt.error(meaning)).with_cause(cause)
    }

    fn dropped(&self) {
        let upload_polled = self.attempt.progress().upload_polled;
        self.attempt.set_delivery(Evidence { upload_polled, ..self.conclude().0 }.after_drop());
    }
}

/// A dial that a send waits for. If it is dropped first, that is evidence that the send never had a
/// connection.
#[derive(Debug)]
pub struct AwaitedDial(Option<Arc<Sending>>);

impl AwaitedDial {
    /// Polled elsewhere, the dial has moved to the background: the send took a pooled connection.
    pub fn is_still_waiting(&mut self) -> bool {
        self.0.take_if(|own| Sending::current().is_none_or(|current| !Arc::ptr_eq(own, &current)));
        self.0.is_some()
    }

    /// The dial has succeeded. With a connector layer, it has a reservation and a time.
    pub fn connected(mut self, dialled: Option<(Lease, Duration)>) {
        if let Some(sending) = self.0.take() {
            let earlier = std::mem::replace(&mut sending.state.lock().dialled, dialled);
            drop(earlier);
        }
    }
}

impl Drop for AwaitedDial {
    fn drop(&mut self) {
        self.0.iter().for_each(|sending| sending.state.lock().evidence.dial_unfinished = true);
    }
}
