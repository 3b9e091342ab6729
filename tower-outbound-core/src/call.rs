//! A layer's handle to a call, and the guards that it leaves with it.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::ops::{BitOr, Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Waker;
use std::time::Duration;

use http::{HeaderMap, Uri};
use smallvec::SmallVec;
use tokio::runtime::Handle;

use crate::alarm::{Alarm, AlarmGuard, Alarms};
use crate::error::{Error, Meaning};
use crate::outcome::{Ending, Figure, Outcome};
use crate::phase::{ErrorKind, StopReason};
use crate::record::{Ended, Held, Position, Record};
use crate::report::CallReport;
use crate::route::Route;
use crate::router::Spelling;
use crate::sync::{Mutex, MutexGuard};
use crate::time::{Budget, Moment};

/// Something that a layer leaves with a call: a slot, a permit, an observer.
///
/// It is released when that layer is done with the call: the response has ended or was dropped, or
/// the call failed, expired or was cancelled. Below a retry layer that is the end of the attempt.
/// Every method is called with nothing locked, from any thread.
#[allow(unused_variables, reason = "the names are for implementors")]
pub trait Guard: Any + Send + Sync {
    /// Its layer is done with the call. Called once.
    fn release(&self, call: &Call, outcome: &Outcome) {}

    /// Something happened to the call.
    fn event(&self, call: &Call, event: Event) {}

    /// An attempt is going to the transport. Needs [`Interest::SENDS`].
    fn sending(&self, attempt: &Call, headers: &mut HeaderMap) {}

    /// Says what the call waits for, if it times out in a queue.
    fn explain(&self) -> Option<String> {
        None
    }

    /// What else it wants to hear of.
    fn interest(&self) -> Interest {
        Interest::NONE
    }
}

/// What a [`Guard`] asks for, since it costs every call something. Combine them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interest(u8);

impl Interest {
    /// Nothing more.
    pub const NONE: Self = Self(0);
    /// [`Guard::sending`].
    pub const SENDS: Self = Self(1);
    /// [`Event::Progress`].
    pub const PROGRESS: Self = Self(2);
    /// To be held as well by the calls that layers below make on this one's behalf.
    pub const INHERIT: Self = Self(4);
    /// To stay when a layer below [expires](Call::expire) the call, since a layer in between may
    /// yet make another that must inherit it.
    pub const OUTLAST: Self = Self(8);

    #[inline]
    pub(crate) fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Interest {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Something that happened to a call, in or below a guard's layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// It began or ceased to wait for its turn.
    Waiting(bool),
    /// An attempt's [`Progress`](crate::kit::Progress) has changed.
    Progress,
    /// A time given to [`Call::wake_at`] may have come. A guard that still has one gives it again.
    Due,
    /// The caller has dropped a successful response, and the upload goes on.
    ResponseDropped,
    /// An attempt failed on a connection that had died while idle.
    StaleConnection,
    /// Another attempt follows.
    Retry {
        /// A short, fixed name for the cause.
        reason: &'static str,
        /// The wait before it.
        backoff: Duration,
    },
}

type Stored = (Arc<dyn Guard>, Interest);

/// One layer's view of a call: itself and what lies below it. Clones are cheap.
#[derive(Clone)]
pub struct Call {
    pub(crate) shared: Arc<Shared>,
    pub(crate) at: Position,
    /// The depth at which this layer's attempt begins.
    pub(crate) root: u16,
}

pub(crate) struct Shared {
    spelling: Arc<Spelling>,
    kind: Kind,
    /// Spares the lock while no layer is done.
    any_ended: AtomicBool,
    /// Identifies the waker that was registered last, which most polls bring again.
    last_waker: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Http,
    Grpc,
    #[cfg(feature = "tonic")]
    Tonic,
}

pub(crate) struct State {
    record: Record<Stored>,
    /// Of all guards together.
    pub(crate) interest: Interest,
    pub(crate) due: Option<Moment>,
    /// The guards have been told that a time has come, and another thread may still be at it.
    has_fallen_due: bool,
    /// One for each runtime that the call has been on, since any of them may stop.
    alarms: SmallVec<[AlarmGuard; 1]>,
}

impl State {
    #[inline]
    pub(crate) fn may_be_due(&self, now: impl FnOnce() -> Moment) -> bool {
        self.has_fallen_due || self.due.is_some_and(|due| due <= now())
    }
}

impl Deref for State {
    type Target = Record<Stored>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.record
    }
}

impl DerefMut for State {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.record
    }
}

pub(crate) type Locked<'a> = MutexGuard<'a, State>;

impl Call {
    /// The route of `uri`. That of the call's own request is known, and costs no look-up.
    #[inline]
    pub fn route(&self, uri: &Uri) -> Cow<'_, Route> {
        let known = &self.shared.spelling;
        if known.is_that_of(uri) {
            Cow::Borrowed(&known.route)
        } else {
            Cow::Owned(Route::from_uri(uri))
        }
    }

    /// Whether the request is gRPC, by its content type.
    #[inline]
    pub fn is_grpc(&self) -> bool {
        self.shared.kind != Kind::Http
    }

    /// Whether this layer is done with the call.
    #[inline]
    pub fn is_ended(&self) -> bool {
        self.shared.any_ended.load(SeqCst) && self.lock().is_ended(self.at)
    }

    /// Whether this layer has returned a response.
    pub fn is_answered(&self) -> bool {
        self.lock().has_returned(self.at)
    }

    /// When the outermost layer began it.
    pub fn started(&self) -> Moment {
        self.lock()[Position::TOP].started
    }

    /// The time that the call has, if a layer has given it any.
    #[inline]
    pub fn budget(&self) -> Option<Budget> {
        self.lock().budget(self.at)
    }

    /// Tells the layers below how much time the call has. It enforces nothing.
    #[inline]
    pub fn set_budget(&self, budget: Budget) {
        self.lock().set_budget(self.at, budget);
    }

    /// Keeps `guard` until this layer is done with the call, which may be now.
    pub fn hold(&self, guard: Arc<dyn Guard>) {
        let interest = guard.interest();
        let mut state = self.lock();
        state.interest = state.interest | interest;
        state.guards.push(Held { at: self.at, guard: (guard, interest) });
        if state.is_ended(self.at) {
            let mut ended = Ended::default();
            state.release_guards(self.at, |_| true, (Ending::Cancelled, Moment::now()), &mut ended);
            self.carry_out(state, self.at, ended);
        }
    }

    /// The nearest guard of type `G` that this layer or one above holds, and that `is_it` accepts.
    pub fn guard<G: Guard>(&self, is_it: impl Fn(&G) -> bool) -> Option<Arc<G>> {
        let guards = self.guards_above(&self.lock(), self.at, Interest::NONE).into_iter().rev();
        let mut guards =
            guards.filter_map(|it| (it.1 as Arc<dyn Any + Send + Sync>).downcast().ok());
        guards.find(|guard| is_it(guard))
    }

    /// Tells the guards of this layer and those above.
    pub fn emit(&self, event: Event) {
        self.emit_from(self.lock(), self.at, Interest::NONE, event);
    }

    /// Has every guard told [`Event::Due`] by `at`, whether or not anybody polls the call.
    pub fn wake_at(&self, alarms: &Alarms, at: Moment) {
        let mut state = self.lock();
        if state.due.is_none_or(|due| at < due) && !state.is_ended(Position::TOP) {
            state.due = Some(at);
            if let Some(alarm) = alarms.set(at, self.shared.clone()) {
                state.alarms.retain(|other| other.runtime() != alarm.runtime());
                state.alarms.push(alarm);
            }
        }
    }

    /// Fails the call from this layer down, whether or not anybody polls it.
    pub fn abort(&self, error: Error) {
        self.cut_short(error, self.at);
    }

    /// Like [`abort`](Self::abort), for a call that has no time left for anything else. The layers
    /// above in the same attempt give back their slots too, without waiting to be polled.
    pub fn expire(&self, error: Error) {
        self.cut_short(error, Position { depth: self.root, ..self.at });
    }

    /// An error of this call, as things stand.
    pub fn error(&self, meaning: impl Into<Meaning>) -> Error {
        Error::new(meaning.into(), self.shared.spelling.route.clone(), self.report())
    }

    /// The error with which this layer's part was cut short, if it was.
    pub fn failure(&self) -> Option<Error> {
        self.is_ended().then(|| self.ended_error())
    }

    /// What has happened at and below this layer.
    pub fn report(&self) -> CallReport {
        self.lock().report(self.at)
    }

    /// What a guard would learn if the response ended now.
    pub fn outcome(&self) -> Outcome {
        let state = self.lock();
        state.outcome(self.at, state.latest(self.at), Ending::Answered, Moment::now())
    }

    /// Notes this layer's state as the call met it, for the metrics.
    #[inline]
    pub fn note(&self, figure: Figure) {
        let figures = &mut self.lock().figures;
        match figures.iter_mut().find(|it| (it.part, it.name) == (figure.part, figure.name)) {
            Some(known) => *known = figure,
            None => figures.push(figure),
        }
    }

    /// What layers have [noted](Self::note).
    #[inline]
    pub fn figures(&self) -> impl Iterator<Item = Figure> + use<> {
        SmallVec::<[_; 1]>::from_slice(&self.lock().figures).into_iter()
    }

    /// Notes why there is no further attempt.
    pub fn set_stop_reason(&self, reason: StopReason) {
        self.lock().stop = Some(reason);
    }

    /// Notes what the server says that it spent on the call.
    pub fn set_server_time(&self, time: Duration) {
        self.lock().server_time = Some(time);
    }
}

impl Call {
    #[inline]
    pub(crate) fn new(spelling: Arc<Spelling>, kind: Kind) -> Self {
        let record = Record::new(Moment::now());
        let state = State {
            record,
            interest: Interest::NONE,
            due: None,
            has_fallen_due: false,
            alarms: SmallVec::new(),
        };
        let (any_ended, last_waker) = Default::default();
        let shared = Shared { spelling, kind, any_ended, last_waker, state: Mutex::new(state) };
        Self::top(Arc::new(shared))
    }

    #[inline]
    pub(crate) fn top(shared: Arc<Shared>) -> Self {
        Self { shared, at: Position::TOP, root: 0 }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_> {
        self.shared.state.lock()
    }

    /// The view of the next layer down.
    #[inline]
    pub(crate) fn below(&self) -> Self {
        let at = Position { depth: self.at.depth + 1, ..self.at };
        Self { shared: self.shared.clone(), at, root: self.root }
    }

    #[inline]
    pub(crate) fn is_same_call(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// The guards at or above `at` that have `interest`, outermost first.
    pub(crate) fn guards_above(
        &self,
        state: &State,
        at: Position,
        interest: Interest,
    ) -> SmallVec<[(Position, Arc<dyn Guard>); 4]> {
        let wanted =
            |it: &&Held<Stored>| it.guard.1.includes(interest) && state.is_within(at, it.at);
        state.guards.iter().filter(wanted).map(|it| (it.at, it.guard.0.clone())).collect()
    }

    /// Runs `visit` with each guard's own view of the call.
    #[inline]
    fn visit<T>(&self, guards: impl Iterator<Item = (Position, u16, T)>, visit: impl Fn(&Self, T)) {
        let mut view = None;
        for (at, root, guard) in guards {
            let view = view.get_or_insert_with(|| self.clone());
            (view.at, view.root) = (at, root);
            visit(view, guard);
        }
    }

    fn tell(&self, state: Locked<'_>, guards: &[(Position, Arc<dyn Guard>)], event: Event) {
        // The first attempt begins at its root, but the layers above it begin at the top.
        let root = |at: Position| if at.depth < state[at].root { 0 } else { state[at].root };
        let views: SmallVec<[_; 4]> = guards.iter().map(|(at, it)| (*at, root(*at), it)).collect();
        drop(state);
        self.visit(views.into_iter(), |view, guard| guard.event(view, event));
    }

    pub(crate) fn emit_from(
        &self,
        state: Locked<'_>,
        at: Position,
        interest: Interest,
        event: Event,
    ) {
        let guards = self.guards_above(&state, at, interest);
        self.tell(state, &guards, event);
    }

    /// Unlocks, and tells the guards that follow the progress of this attempt.
    #[inline]
    pub(crate) fn progressed(&self, state: Locked<'_>) {
        if state.interest.includes(Interest::PROGRESS) {
            self.emit_from(state, self.at, Interest::PROGRESS, Event::Progress);
        }
    }

    /// Unlocks, and has every guard look at the time.
    #[cold]
    pub(crate) fn fall_due(&self, mut state: Locked<'_>) {
        (state.due, state.has_fallen_due) = (None, true);
        let guards: Vec<_> = state.guards.iter().map(|it| (it.at, it.guard.0.clone())).collect();
        self.tell(state, &guards, Event::Due);
    }

    /// Does so if the time has come, though the alarm has yet to ring.
    pub(crate) fn check_due(&self) {
        let state = self.lock();
        if state.may_be_due(Moment::now) {
            self.fall_due(state);
        }
    }

    fn cut_short(&self, mut error: Error, release_from: Position) {
        if error.0.note.is_none() && error.phase().is_local() {
            let state = self.lock();
            let guards = self.guards_above(&state, state.latest(self.at), Interest::NONE);
            drop(state);
            error.0.note = guards.iter().rev().find_map(|(_, guard)| guard.explain());
        }
        let (mut state, mut ended) = (self.lock(), Ended::default());
        if state.is_ended(self.at) {
            return;
        }
        let returned_to = state.returned_to(state.answering(self.at));
        let at = if state.is_within(self.at, returned_to) { returned_to } else { self.at };
        let (ending, now) = (Ending::Failed(error.kind()), Moment::now());
        state.end(at, ending, Some(&error), now, &mut ended);
        let is_slot = |(_, interest): &Stored| !interest.includes(Interest::OUTLAST);
        state.release_guards(release_from, is_slot, (ending, now), &mut ended);
        self.carry_out(state, at, ended);
    }

    /// Ends `at` and everything below it.
    pub(crate) fn end(
        &self,
        mut state: Locked<'_>,
        (at, ending): (Position, Ending),
        error: Option<&Error>,
        now: Moment,
    ) {
        let mut ended = Ended::default();
        state.end(at, ending, error, now, &mut ended);
        self.carry_out(state, at, ended);
    }

    #[inline]
    fn carry_out(&self, mut state: Locked<'_>, at: Position, mut ended: Ended<Stored>) {
        self.shared.any_ended.store(true, SeqCst);
        let alarms = (at == Position::TOP).then(|| std::mem::take(&mut state.alarms));
        if ended.left_wait {
            self.emit_from(state, at, Interest::NONE, Event::Waiting(false));
        } else {
            drop(state);
        }
        drop(alarms);
        ended.wakers.drain(..).for_each(Waker::wake);
        let guards = ended.guards.iter().map(|it| (it.0.at, it.0.at.depth, it));
        self.visit(guards, |view, (held, index)| {
            held.guard.0.release(view, &ended.outcomes[*index])
        });
    }

    /// Has `waker` woken if the call is cut short, with an alarm on the runtime that polls.
    #[inline]
    pub(crate) fn register(&self, waker: &Waker) {
        let id = waker.data().addr();
        if id == 0
            || self.shared.last_waker.load(SeqCst) != id
            || self.shared.any_ended.load(SeqCst)
        {
            self.register_anew(waker);
        }
    }

    fn register_anew(&self, waker: &Waker) {
        let mut state = self.lock();
        if state.is_ended(self.at) {
            drop(state);
            return waker.wake_by_ref();
        } else if state.wakers.iter().any(|(_, known)| known.will_wake(waker)) {
            return;
        }
        // Another layer may rely on the waker that is replaced, and registers again when woken.
        let own = state.wakers.iter().position(|(at, _)| *at == self.at);
        let replaced = own.map(|index| state.wakers.swap_remove(index).1);
        state.wakers.push((self.at, waker.clone()));
        self.shared.last_waker.store(waker.data().addr(), SeqCst);
        let lacks_alarm =
            |runtime: Handle| state.alarms.iter().all(|it| it.runtime() != runtime.id());
        if state.due.is_some() && Handle::try_current().is_ok_and(lacks_alarm) {
            self.fall_due(state);
        } else {
            drop(state);
        }
        replaced.into_iter().for_each(Waker::wake);
    }

    /// The error for whoever goes on using a call that has ended.
    #[cold]
    pub(crate) fn ended_error(&self) -> Error {
        let error = self.lock()[self.at].error.clone();
        error
            .unwrap_or_else(|| self.error(ErrorKind::Other).with_note("the call had already ended"))
    }

    /// Brings an error from further in up to date with what this layer knows.
    pub(crate) fn refresh(&self, error: &mut Error) {
        error.0.report = self.report();
        #[cfg(feature = "tonic")]
        if self.shared.kind == Kind::Tonic {
            error.add_grpc_status();
        }
    }
}

impl Alarm for Shared {
    fn ring(self: Arc<Self>, now: Moment) {
        let call = Call::top(self);
        let mut state = call.lock();
        state.alarms.retain(|alarm| alarm.at() > now);
        call.fall_due(state);
    }

    /// Whoever still polls the call sets a new alarm as it registers again.
    fn orphaned(&self) {
        let mut state = self.state.lock();
        self.last_waker.store(0, SeqCst);
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        wakers.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

/// Views of the same call are equal.
impl PartialEq for Call {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.is_same_call(other)
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("route", &self.shared.spelling.route).finish_non_exhaustive()
    }
}

/// Gives the report of a call after its response body has been consumed.
///
/// It holds no slot or connection. Responses to gRPC calls and to calls through the reqwest adapter,
/// whose bodies are hidden, have one in their extensions.
#[derive(Clone, Debug)]
pub struct CallHandle(pub(crate) Call);

impl CallHandle {
    /// What has happened to the call so far.
    pub fn report(&self) -> CallReport {
        self.0.report()
    }

    /// An error of the call, for a caller that finds fault with its response.
    pub fn error(&self, kind: ErrorKind) -> Error {
        self.0.error(kind)
    }
}
