//! The record of one call, which the layers write to and read from.
//!
//! A record hosts at most one exchange with the server. Layers in the usual order (see [`Role`])
//! share one record. A later attempt, or a layer out of that order, gets a child record, which
//! the parent's report and ending include.
//!
//! Locks are taken in this order: `download`, a limit's gate, `state`, a child's `state`. Slots,
//! sockets and observers are told of an ending only after `state` is unlocked.

mod attempts;
mod budget;
mod download;
mod duties;
mod ending;
mod hooks;
mod progress;
mod roster;
mod scope;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use castaway::cast;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Version};
use http_body::Body;

pub use budget::{Announce, Budget, Expiry, Rules, deadline_in_scope, with_deadline};
use download::Download;
pub(crate) use duties::Duties;
use hooks::Hook;
pub use hooks::{CallEvent, CallObserver, Ending, ExchangeEnd, SlotLimit, SlotOwner};
use roster::Listing;
pub(crate) use scope::Scope;

use crate::alarm::AlarmGuard;
use crate::leg::Answer;
use crate::site::{Site, Sites};
use crate::socket::Lease;
use crate::sync::{Mutex, MutexGuard};
use crate::time::Moment;
use crate::{CallReport, Delivery, Error, ErrorKind, HttpBody, RequestBody, Route, StopReason};

/// The layers, in the order from outermost to innermost in which they share one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// `tower-pool-metrics`
    Metrics,
    /// `tower-deadline`
    Deadline,
    /// `tower-idempotent-retry`
    Retry,
    /// `tower-route-limit`
    Limit,
}

/// Stands for the innermost role once the request has gone to the transport: nobody may join.
const SEALED: u8 = u8::MAX;

/// A shared handle to a call's record.
///
/// This `Arc` tells with a plain load whether it is the only one, which spares new calls the lock.
#[derive(Clone)]
pub struct Call(triomphe::Arc<Record>);

struct Record {
    site: Arc<Site>,
    grpc: bool,
    /// Absent unless a layer needs times, which saves reading the clock.
    started: Option<Moment>,
    inherited: Option<Box<Inherited>>,
    rules: OnceLock<Arc<Rules>>,
    innermost: AtomicU8,
    duties: AtomicU8,
    timed: AtomicBool,
    retrying: AtomicBool,
    expects_sockets: AtomicBool,
    hedge: AtomicBool,
    granted: AtomicBool,
    read_ahead: AtomicU32,
    checked_out: AtomicBool,
    on_new_socket: AtomicBool,
    upload_polled: AtomicBool,
    upload_cut: AtomicBool,
    alarm_lost: AtomicBool,
    over: AtomicBool,
    state: Mutex<State>,
    download: Mutex<Download>,
}

/// What a record takes from the call on whose behalf it is made.
#[derive(Default)]
struct Inherited {
    budget: Option<Budget>,
    rules: Option<Arc<Rules>>,
    observer: Option<Arc<dyn CallObserver>>,
    slot_owner: Option<Arc<dyn SlotOwner>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Awaited,
    Streaming,
    Received,
    /// The exchange is over, one way or another.
    Closed,
}

struct State {
    report: CallReport,
    /// When the current phase began. `None` while it is not being timed.
    since: Option<Moment>,
    sent_at: Option<Moment>,
    head_at: Option<Moment>,
    /// The delivery of the attempts before the current one.
    earlier: Delivery,
    response: Stage,
    has_upload: bool,
    uploading: bool,
    /// The caller has read the response to its end.
    consumed: bool,
    queued: bool,
    dial_unfinished: bool,
    changed_socket: bool,
    ending: Option<Ending>,
    observer: Option<(Hook<dyn CallObserver>, u8)>,
    /// With its ticket, unless the slot's owner does not know of the call.
    slot: Option<(Hook<dyn SlotOwner>, Option<u32>)>,
    lease: Option<Lease>,
    child: Option<Call>,
    budget: Option<Budget>,
    /// The budget is this record's own, not that of the call which it serves.
    enforced: bool,
    expiry: Option<(Expiry, ErrorKind)>,
    listing: Option<Listing>,
    waker: Option<Waker>,
    rare: Option<Box<Rare>>,
}

/// Kept apart so that the record of an ordinary call stays small.
#[derive(Default)]
struct Rare {
    hedge: Option<Call>,
    /// For an expiry other than the one with which the call was listed.
    alarm: Option<AlarmGuard>,
    read_ahead_alarm: Option<AlarmGuard>,
    upload_waker: Option<Waker>,
    upload_error: Option<Error>,
    expiry_note: Option<String>,
}

impl State {
    fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }
}

/// A record's state, locked only if the record is shared.
enum Edit<'a> {
    Unshared(&'a mut State),
    Locked(MutexGuard<'a, State>),
}

impl Deref for Edit<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        match self {
            Self::Unshared(state) => state,
            Self::Locked(state) => state,
        }
    }
}

impl DerefMut for Edit<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        match self {
            Self::Unshared(state) => state,
            Self::Locked(state) => state,
        }
    }
}

fn is_grpc(request: &Request<RequestBody>) -> bool {
    const GRPC: &[u8] = b"application/grpc";
    request.method() == Method::POST
        && (request.headers().get(CONTENT_TYPE))
            .and_then(|value| value.as_bytes().trim_ascii_start().get(..GRPC.len()))
            .is_some_and(|prefix| prefix.eq_ignore_ascii_case(GRPC))
}

/// hyper sends some requests without reading their body, whose being unread then proves nothing.
fn must_be_read(request: &Request<RequestBody>) -> bool {
    let is_zero =
        |length: &HeaderValue| length.as_bytes().trim_ascii().iter().all(|it| *it == b'0');
    !matches!(*request.method(), Method::GET | Method::HEAD | Method::CONNECT)
        && request.version() >= Version::HTTP_11
        && request.body().size_hint().upper() != Some(0)
        && !request.headers().get(CONTENT_LENGTH).is_some_and(is_zero)
}

impl Call {
    /// Gives `request` a record, unless the layer of `role` can share the one that it has. Says
    /// whether it did.
    pub(crate) fn join(request: &mut Request<RequestBody>, role: Role, sites: &Sites) -> bool {
        match request.body().call() {
            None => {
                let inherited = Self::with_current(Self::bequeath);
                Self::open(sites.get(request.uri()), request, role, inherited, false);
            }
            Some(call)
                if call.0.innermost.load(Relaxed) < role as u8
                    && call.0.site.serves(request.uri()) =>
            {
                return false;
            }
            Some(parent) => parent.clone().nest(sites.get(request.uri()), request, role),
        }
        true
    }

    /// The call of a request whose layer has joined it.
    #[inline]
    pub fn of(request: &Request<RequestBody>) -> &Self {
        request.body().call().expect("set by `join`")
    }

    /// The same, for what a layer sets before it sends the request on.
    #[inline]
    pub fn of_mut(request: &mut Request<RequestBody>) -> &mut Self {
        request.body_mut().call_mut().as_mut().expect("set by `join`")
    }

    /// The call of an answer that its layer has yet to conclude.
    #[inline]
    pub fn of_answer(answer: &Answer) -> &Self {
        match answer {
            Ok(response) => response.body().call(),
            Err(error) => error.0.call.as_ref().expect("sent up with the error"),
        }
    }

    /// Makes a record, and gives it to `request`.
    fn open(
        site: Arc<Site>,
        request: &mut Request<RequestBody>,
        role: Role,
        inherited: Option<Box<Inherited>>,
        timed: bool,
    ) {
        let budget = inherited.as_ref().and_then(|inherited| inherited.budget);
        let timed = timed || role <= Role::Deadline || budget.is_some();
        let started = timed.then(Moment::now);
        let has_upload = !request.body().is_end_stream();
        let call = Self(triomphe::Arc::new(Record {
            site,
            grpc: is_grpc(request),
            started,
            inherited,
            rules: OnceLock::new(),
            innermost: AtomicU8::new(role as u8),
            duties: AtomicU8::new(0),
            timed: AtomicBool::new(timed),
            retrying: AtomicBool::new(false),
            expects_sockets: AtomicBool::new(false),
            hedge: AtomicBool::new(false),
            granted: AtomicBool::new(false),
            read_ahead: AtomicU32::new(0),
            checked_out: AtomicBool::new(false),
            on_new_socket: AtomicBool::new(false),
            upload_polled: AtomicBool::new(false),
            upload_cut: AtomicBool::new(false),
            alarm_lost: AtomicBool::new(false),
            over: AtomicBool::new(false),
            state: Mutex::new(State {
                report: CallReport::new(),
                since: started,
                sent_at: started,
                head_at: None,
                earlier: Delivery::NeverSent,
                response: Stage::Awaited,
                has_upload: has_upload && must_be_read(request),
                uploading: has_upload,
                consumed: false,
                queued: false,
                dial_unfinished: false,
                changed_socket: false,
                ending: None,
                observer: None,
                slot: None,
                lease: None,
                child: None,
                budget,
                enforced: false,
                expiry: None,
                listing: None,
                waker: None,
                rare: None,
            }),
            download: Mutex::new(Download::default()),
        }));
        *request.body_mut().call_mut() = Some(call);
    }

    /// The state, if no other handle refers to the record.
    #[inline]
    fn unshared(&mut self) -> Option<&mut State> {
        Some(triomphe::Arc::get_mut(&mut self.0)?.state.get_mut())
    }

    #[inline]
    fn edit(&mut self) -> Edit<'_> {
        if self.0.is_unique() {
            Edit::Unshared(self.unshared().expect("only this handle could share it"))
        } else {
            Edit::Locked(self.0.state.lock())
        }
    }

    /// Gives `request` the body type that carries a record.
    #[inline(always)]
    pub fn carrier<B: HttpBody>(request: Request<B>) -> Request<RequestBody> {
        cast!(request, Request<RequestBody>)
            .unwrap_or_else(|request| request.map(RequestBody::wrap))
    }

    /// Whether both handles refer to one record.
    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        triomphe::Arc::ptr_eq(&self.0, &other.0)
    }

    /// The origin that the request's URI names.
    #[inline]
    pub fn route(&self) -> &Route {
        self.0.site.route()
    }

    /// Where the layers find their states of that route.
    #[inline]
    pub fn site(&self) -> &Site {
        &self.0.site
    }

    /// Whether the request is gRPC, by its content type.
    #[inline]
    pub fn is_grpc(&self) -> bool {
        self.0.grpc
    }

    /// When the record was made, if it was timed from the start.
    #[inline]
    pub fn started(&self) -> Option<Moment> {
        self.0.started
    }

    /// Whether the call has ended: completed, failed, cancelled or expired.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.0.over.load(Acquire)
    }

    /// Whether this attempt is a hedge, which takes a free slot or none.
    #[inline]
    pub fn is_hedge(&self) -> bool {
        self.0.hedge.load(Relaxed)
    }

    /// Says that a connector layer lies below, which needs to hear of checkouts.
    #[inline]
    pub fn expect_sockets(&self) {
        self.0.expects_sockets.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn expects_sockets(&self) -> bool {
        self.0.expects_sockets.load(Relaxed)
    }

    #[inline]
    pub(crate) fn seal(&self) {
        self.0.innermost.store(SEALED, Relaxed);
    }

    /// Whether no layer below `role` has joined this record.
    #[inline]
    pub(crate) fn is_innermost(&self, role: Role) -> bool {
        self.0.innermost.load(Relaxed) == role as u8
    }

    /// Whether any layer needs its times. If not, it has no budget.
    #[inline]
    pub fn is_timed(&self) -> bool {
        self.0.timed.load(Relaxed)
    }

    #[inline]
    fn now(&self) -> Option<Moment> {
        self.is_timed().then(Moment::now)
    }

    /// What has happened so far.
    pub fn report(&self) -> CallReport {
        let state = self.0.state.lock();
        let mut report = state.report.clone();
        if state.ending.is_none() && state.since.or(self.0.started).is_some() {
            let now = Moment::now();
            report.total = self.0.started.map(|started| now - started);
            if let Some(since) = state.since {
                report.charge(report.phase, now.nanos_since(since));
            }
        }
        self.complete_report(&state, &mut report);
        report
    }

    /// Adds what is known beside the record's own copy of the report.
    #[inline]
    fn complete_report(&self, state: &State, report: &mut CallReport) {
        if self.0.retrying.load(Relaxed) {
            report.stop.get_or_insert(StopReason::Final);
        }
        if let Some(child) = &state.child {
            report.absorb(&child.report());
        }
        report.delivery = state.earlier.followed_by(report.delivery);
    }

    /// A handle for users.
    pub fn handle(&self) -> CallHandle {
        CallHandle(self.clone())
    }

    /// An error of this call, as things stand.
    pub fn error(&self, kind: ErrorKind) -> Error {
        Error::new(kind, self.route().clone(), self.report())
    }

    /// Brings an error from further in up to date with what this record knows.
    pub(crate) fn refresh(&self, error: &mut Error) {
        error.0.report = self.report();
        #[cfg(feature = "tonic")]
        if self.0.grpc {
            error.0.status = crate::transport::grpc_status(error);
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("route", self.route()).finish_non_exhaustive()
    }
}

/// Gives the report of a call after its response body has been consumed.
///
/// It holds no slot or connection. Responses to gRPC calls and to calls through the reqwest adapter,
/// whose bodies are hidden, have one in their extensions.
#[derive(Clone, Debug)]
pub struct CallHandle(Call);

impl CallHandle {
    /// What has happened to the call so far.
    pub fn report(&self) -> CallReport {
        self.0.report()
    }
}
