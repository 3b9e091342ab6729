//! The record of one call, which the layers write to and read from.
//!
//! A record hosts at most one exchange with the server. Layers in the usual order (see [`Role`])
//! share one record. A later attempt, or a layer out of that order, gets a child record, which
//! the parent's report and ending include.
//!
//! Locks are taken in this order: `download`, a limit's gate, `state`, a child's `state`, a list
//! of alarms. Only the last is taken under a roster's lock. Slots, sockets and observers are told
//! of an ending only after `state` is unlocked.

mod attempts;
mod budget;
mod download;
mod duties;
mod ending;
mod expiry;
mod observer;
mod opening;
mod progress;
mod read_ahead;
mod reporting;
mod roster;
mod scope;
mod slot;

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use http::Request;

pub use budget::{Announce, Budget, Expiry, Rules, deadline_in_scope, with_deadline};
use download::Download;
pub(crate) use duties::Duties;
pub use ending::Ending;
pub use observer::{CallEvent, CallObserver};
pub use reporting::CallHandle;
use roster::Listing;
pub(crate) use scope::Scope;
pub use slot::{ExchangeEnd, SlotLimit, SlotOwner};

use crate::alarm::AlarmGuard;
use crate::leg::Answer;
use crate::site::{Hook, Site};
use crate::socket::Lease;
use crate::sync::Mutex;
use crate::time::Moment;
use crate::{CallReport, Delivery, Error, ErrorKind, RequestBody, Route};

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
    /// The [`Role`] of the layer that has the request, or [`SEALED`].
    innermost: AtomicU8,
    duties: AtomicU8,
    timed: AtomicBool,
    retrying: AtomicBool,
    expects_sockets: AtomicBool,
    hedge: AtomicBool,
    granted: AtomicBool,
    /// How much of the response to read into memory, because calls wait for its slot.
    read_ahead: AtomicU32,
    checked_out: AtomicBool,
    on_new_socket: AtomicBool,
    upload_polled: AtomicBool,
    upload_cut: AtomicBool,
    /// It has an expiry and no timer, for want of a runtime.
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

impl Call {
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

    /// The state, if no other handle refers to the record.
    #[inline]
    fn unshared(&mut self) -> Option<&mut State> {
        Some(triomphe::Arc::get_mut(&mut self.0)?.state.get_mut())
    }

    /// Changes the state, which is locked only if the record is shared.
    #[inline]
    fn edit<T>(&mut self, change: impl FnOnce(&mut State) -> T) -> T {
        match self.unshared() {
            Some(state) => change(state),
            None => change(&mut self.0.state.lock()),
        }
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

    #[inline]
    fn is_timed(&self) -> bool {
        self.0.timed.load(Relaxed)
    }

    #[inline]
    fn now(&self) -> Option<Moment> {
        self.is_timed().then(Moment::now)
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("route", self.route()).finish_non_exhaustive()
    }
}
