//! One dial, shared by every connector layer and timer that it passes through.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use http::{Extensions, Uri};
use hyper_util::client::legacy::connect::{Connection, HttpInfo};
use scoped_tls::scoped_thread_local;
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{Attempt, Expiry, Guard, Interest, Moment, Timer};
use tower_outbound_core::{BoxError, Error, ErrorKind, Phase, Route};

use crate::io::{Monitor, Role, SocketIo, is_plain};
use crate::socket::{Group, Lease, Protocol, Socket, SocketEvent, SocketStatus};

/// A dial can outlive its call, so it always has a cap of its own.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

scoped_thread_local!(static CURRENT: Arc<Dial>);

/// Held by a call, caps the dials that it begins.
#[derive(Debug)]
pub struct DialTimeout(pub Duration);

impl Guard for DialTimeout {
    fn interest(&self) -> Interest {
        Interest::INHERIT
    }
}

/// The cap on a dial or lookup that `attempt` begins.
pub fn dial_timeout(attempt: Option<&Attempt>) -> Duration {
    attempt.and_then(|it| it.guard::<DialTimeout>(|_| true)).map_or(DEFAULT_TIMEOUT, |cap| cap.0)
}

/// One dial.
#[derive(Debug)]
pub struct Dial {
    socket: Arc<Socket>,
    uri: Uri,
    route: Route,
    address: Option<SocketAddr>,
    /// The attempt that began it.
    origin: Option<Attempt>,
    /// What our own pool will speak, unless TLS negotiates HTTP/2. `None` for hyper-util's.
    protocol: Option<Protocol>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    began: Moment,
    phase: Phase,
    timeout: Option<Duration>,
    /// The attempt that began it still waits for it.
    is_awaited: bool,
}

impl Dial {
    /// A dial of our own pool.
    pub fn pooled(
        group: Arc<Group>,
        (uri, address): (&Uri, Option<SocketAddr>),
        protocol: Protocol,
        origin: Option<Attempt>,
    ) -> Arc<Self> {
        let mut dial = Self::new(Socket::new(group, true), uri, origin);
        (dial.address, dial.protocol) = (address, Some(protocol));
        address.into_iter().for_each(|address| _ = dial.socket.peer.set(address));
        Arc::new(dial)
    }

    pub(crate) fn new(socket: Arc<Socket>, uri: &Uri, origin: Option<Attempt>) -> Self {
        let timeout = origin.as_ref().and_then(|it| Some(it.guard::<DialTimeout>(|_| true)?.0));
        let (began, is_awaited) = (Moment::now(), origin.is_some());
        let state = Mutex::new(State { began, phase: Phase::Connect, timeout, is_awaited });
        let (route, uri) = (Route::from_uri(uri), uri.clone());
        Self { socket, uri, route, address: None, origin, protocol: None, state }
    }

    /// The dial that is being polled.
    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.is_set().then(|| CURRENT.with(Arc::clone))
    }

    /// The socket to be.
    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    /// The origin being dialled.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// The address that the pool has chosen.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// Whether a `DialAddress` in the connector has made the connection.
    pub fn has_used_address(&self) -> bool {
        self.socket.is_counted_below.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Whether it is hyper-util's, whose pool we cannot see.
    pub fn is_inferred(&self) -> bool {
        self.protocol.is_none()
    }

    /// Whether the connection will be secured, so that a protocol is negotiated.
    pub fn is_secure(&self) -> bool {
        matches!(self.uri.scheme_str(), Some("https" | "wss"))
    }

    /// The attempt that began it.
    pub fn origin(&self) -> Option<&Attempt> {
        self.origin.as_ref()
    }

    /// That attempt, while it has no other connection.
    pub fn waiting(&self) -> Option<&Attempt> {
        self.origin.as_ref().filter(|_| self.state.lock().is_awaited)
    }

    /// Notes that the attempt that began it has found another connection.
    pub fn stop_reporting(&self) {
        self.state.lock().is_awaited = false;
    }

    pub(crate) fn cap(&self, timeout: Duration) {
        let mut state = self.state.lock();
        state.timeout = Some(state.timeout.map_or(timeout, |other| other.min(timeout)));
    }

    /// What it is doing, and since when it has been dialling. `Queue` is a wait for a free socket.
    pub fn phase(&self) -> (Phase, Moment) {
        let state = self.state.lock();
        (state.phase, state.began)
    }

    /// Moves on to `phase`, and returns the one before.
    pub fn enter(&self, phase: Phase) -> Phase {
        let mut state = self.state.lock();
        let before = std::mem::replace(&mut state.phase, phase);
        if before == Phase::Queue {
            state.began = Moment::now();
        }
        drop(state);
        self.waiting().into_iter().for_each(|attempt| attempt.enter(phase));
        before
    }

    /// An error of this dial.
    pub fn error(&self, kind: ErrorKind) -> Error {
        Error::unsent(kind, self.route.clone(), self.phase().0)
    }

    /// When it must end.
    pub fn expiry(&self) -> Expiry {
        let state = self.state.lock();
        Expiry::new(state.began, state.timeout.unwrap_or(DEFAULT_TIMEOUT))
    }

    /// Runs `connect` under the dial's cap, and wraps the connection that it makes. The lease keeps
    /// that from being closed before its first call.
    pub async fn run<T: Connection + 'static>(
        self: &Arc<Self>,
        connect: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<(SocketIo<T>, Option<Lease>), BoxError> {
        let socket = &self.socket;
        let mut monitor = Monitor::new(socket.clone(), self.is_secure(), self.is_inferred());
        self.enter(Phase::Connect);
        // Declared after `monitor`, so that a half-open socket is closed before its place is free.
        let mut connect = pin!(connect);
        let mut timer = Timer::default();
        let result = poll_fn(|cx| {
            if let Poll::Ready(result) = CURRENT.set(self, || connect.as_mut().poll(cx)) {
                return Poll::Ready(result);
            }
            if self.phase().0 != Phase::Queue {
                socket.move_to(socket.lock(), (SocketStatus::Dialling, Protocol::Http1));
            } else if self.origin.is_some() || !self.is_inferred() {
                // A call's wait for a socket is queueing, which has its own limits.
                return Poll::Pending;
            }
            let expiry = self.expiry();
            ready!(timer.poll_until(expiry.at, cx));
            Poll::Ready(Err(self
                .error(ErrorKind::ConnectTimeout)
                .with_timeout(expiry.length())
                .into()))
        })
        .await;

        let (phase, began) = self.phase();
        if result.is_err() && phase != Phase::Queue {
            socket.emit(socket.lock(), SocketEvent::DialFailed);
        }
        let io = result?;
        let (connected, mut extras) = (io.connected(), Extensions::new());
        connected.get_extras(&mut extras);
        extras.get().into_iter().for_each(|it: &HttpInfo| _ = socket.peer.set(it.remote_addr()));
        let protocol = match connected.is_negotiated_h2() {
            true => Protocol::Http2,
            false => self.protocol.unwrap_or(Protocol::Http1),
        };
        let is_wanted = self.waiting().is_some() || !self.is_inferred();
        let reservation = is_wanted.then(|| Lease::reserve(socket));
        socket.open(protocol, began.elapsed());
        monitor.needs_tls_above = self.is_secure() && is_plain::<T>();
        Ok((SocketIo::new(io, Role::Monitor(Box::new(monitor))), reservation))
    }
}
