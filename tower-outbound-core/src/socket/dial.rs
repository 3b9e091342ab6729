//! One dial, shared by every connector layer and timer that it passes through.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::Connection;
use scoped_tls::scoped_thread_local;

use super::io::Watch;
use super::{Socket, SocketEvent, SocketIo, SocketStatus};
use crate::call::Call;
use crate::sync::Mutex;
use crate::time::{Moment, Timer};
use crate::{BoxError, CallReport, Delivery, Error, ErrorKind, Phase, Route};

/// A dial can outlive its call, so it always has a cap of its own.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

scoped_thread_local!(static CURRENT: Arc<Dial>);

/// One dial.
#[derive(Debug)]
pub struct Dial {
    socket: Arc<Socket>,
    route: Route,
    /// The call whose poll began it.
    call: Option<Call>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    began: Moment,
    phase: Phase,
    timeout: Option<Duration>,
    dns: Option<Duration>,
    /// The call got a pooled connection, and the client moved the dial to a task of its own.
    orphaned: bool,
}

impl Dial {
    pub(super) fn new(connector: u64, uri: &Uri) -> Arc<Self> {
        let call = Call::in_transport();
        let socket = Socket::new(connector, uri.clone(), call.is_some());
        let timeout = call.as_ref().and_then(|call| call.rules()?.dial);
        let state = State {
            began: socket.created,
            phase: Phase::Connect,
            timeout,
            dns: None,
            orphaned: false,
        };
        Arc::new(Self { socket, route: Route::from_uri(uri), call, state: Mutex::new(state) })
    }

    /// The dial that is being polled.
    pub(super) fn current() -> Option<Arc<Self>> {
        CURRENT.is_set().then(|| CURRENT.with(Arc::clone))
    }

    /// Whether a connector that is asked for `uri` works for this dial, perhaps through a proxy,
    /// and not for some call that a resolver makes.
    pub(super) fn covers(&self, uri: &Uri) -> bool {
        self.socket.pool.1 == *uri || self.is_in_its_call()
    }

    fn is_in_its_call(&self) -> bool {
        self.call
            .as_ref()
            .zip(Call::in_transport())
            .is_some_and(|(call, current)| call.is(&current))
    }

    /// The socket to be.
    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    /// The origin being dialled.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Whether the connection will be secured, so that a protocol is negotiated.
    pub(super) fn is_secure(&self) -> bool {
        matches!(self.socket.pool.1.scheme_str(), Some("https" | "wss"))
    }

    /// The call that began this dial.
    pub fn call(&self) -> Option<&Call> {
        self.call.as_ref()
    }

    /// Whether the call that began it has found another connection.
    pub fn is_orphaned(&self) -> bool {
        self.state.lock().orphaned
    }

    fn waiting_call(&self) -> Option<&Call> {
        self.call.as_ref().filter(|_| !self.is_orphaned())
    }

    pub(super) fn cap(&self, timeout: Duration) {
        let mut state = self.state.lock();
        state.timeout = Some(state.timeout.map_or(timeout, |other| other.min(timeout)));
    }

    /// Moves on to `phase`, and returns the one before. `Queue` is a wait for a free socket.
    pub fn enter(&self, phase: Phase) -> Phase {
        let mut state = self.state.lock();
        let before = std::mem::replace(&mut state.phase, phase);
        if before == Phase::Queue {
            state.began = Moment::now();
        }
        drop(state);
        self.waiting_call().into_iter().for_each(|call| call.connecting(phase));
        before
    }

    pub(super) fn resolved(&self, time: Duration) {
        self.state.lock().dns = Some(time);
    }

    /// An error of this dial.
    pub fn error(&self, kind: ErrorKind) -> Error {
        let mut report = self.waiting_call().map_or_else(CallReport::new, Call::report);
        (report.phase, report.delivery) = (self.state.lock().phase, Delivery::NeverSent);
        Error::new(kind, self.route.clone(), report)
    }

    /// When the dial must end. A call's wait for a socket is queueing, which has its own limits.
    fn due(&self) -> Option<(Moment, Duration)> {
        let state = self.state.lock();
        let timeout = state.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let queueing = state.phase == Phase::Queue;
        if !queueing {
            self.socket.state.lock().set_status(SocketStatus::Dialling);
        }
        (!queueing || self.call.is_none()).then(|| (state.began + timeout, timeout))
    }

    /// Runs `connect` under the dial's cap, and wraps the connection that it makes.
    pub(super) async fn drive<T: Connection>(
        self: &Arc<Self>,
        connect: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<SocketIo<T>, BoxError> {
        let watch = Watch::new(self.socket.clone());
        let unfinished = Unfinished(self);
        if let Some(call) = &self.call {
            if let Some(budget) = call.budget().filter(|budget| budget.head_by.at <= Moment::now())
            {
                return Err(self
                    .error(ErrorKind::DeadlineExceeded)
                    .with_timeout(budget.head_by.length())
                    .into());
            }
            call.connecting(Phase::Connect);
        }
        // Declared after `watch`, so that a half-open socket is closed before its place is free.
        let mut connect = pin!(connect);
        let mut timer = Timer::default();
        let result = poll_fn(|cx| {
            if self.call.is_some() && !self.is_in_its_call() {
                self.state.lock().orphaned = true;
            }
            if let Poll::Ready(result) = CURRENT.set(self, || connect.as_mut().poll(cx)) {
                return Poll::Ready(result);
            }
            let Some((due, timeout)) = self.due() else { return Poll::Pending };
            ready!(timer.poll_until(due, cx));
            Poll::Ready(Err(self.error(ErrorKind::ConnectTimeout).with_timeout(timeout).into()))
        })
        .await;

        let State { began, phase, dns, .. } = *self.state.lock();
        if result.is_err() && phase != Phase::Queue {
            self.socket.state.lock().emit(SocketEvent::DialFailed);
        }
        let io = result?;
        std::mem::forget(unfinished);
        let time = began.elapsed();
        self.waiting_call().into_iter().for_each(|call| call.dialled(&self.socket, time));
        self.socket.open(io.connected().is_negotiated_h2(), time, dns);
        Ok(SocketIo::new(io, Some(watch)))
    }
}

/// Tells the call, as evidence that it never had a connection, that its dial came to nothing.
struct Unfinished<'a>(&'a Dial);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.waiting_call().into_iter().for_each(Call::dial_unfinished);
    }
}
