//! One attempt of a call: opening it, reporting on it, and looking at it.

use std::ops::Deref;

use smallvec::SmallVec;

use crate::call::{Call, Event, Interest, Locked};
use crate::error::Error;
use crate::phase::{Delivery, Phase, StopReason};
use crate::record::{AttemptOptions, AttemptState, Position, Progress, Purpose};
use crate::report::ConnectionInfo;
use crate::time::Moment;

/// One exchange with the server. It dereferences to the [`Call`] as seen from there.
///
/// A layer that retries opens attempts. A transport says through one what it is doing, and gets it
/// from [`RequestBody::attempt`](crate::RequestBody::attempt).
#[derive(Clone, Debug)]
pub struct Attempt(pub(crate) Call);

impl Deref for Attempt {
    type Target = Call;

    #[inline]
    fn deref(&self) -> &Call {
        &self.0
    }
}

impl PartialEq for Attempt {
    fn eq(&self, other: &Self) -> bool {
        self.is_same_call(other) && self.at.attempt == other.at.attempt
    }
}

impl Attempt {
    /// The first attempt below `call`, to be sent with [`send_attempt`](crate::kit::send_attempt).
    #[inline]
    pub fn first(call: &Call, options: AttemptOptions) -> Self {
        let mut first = call.below();
        first.root = first.at.depth;
        let mut state = call.lock();
        state.stop.get_or_insert(StopReason::Final);
        let attempt = &mut state[call.at];
        (attempt.root, attempt.innermost, attempt.options) = (first.root, first.root, options);
        Self(first)
    }

    /// Another attempt below `call`.
    pub fn another(call: &Call, options: AttemptOptions) -> Self {
        let (mut state, now) = (call.lock(), Moment::now());
        let latest = state.latest(call.at);
        if state[latest].phase == Phase::Backoff {
            state[latest].stop_clock(now);
        }
        let at = state.open(call.at, now);
        state[at].options = options;
        Self(Call { shared: call.shared.clone(), at, root: at.depth })
    }

    /// The attempt that tells what `call` is doing.
    pub fn latest(call: &Call) -> Self {
        let state = call.lock();
        Self::at(call, &state, state.latest(call.at))
    }

    /// The attempts below `call` that are still going on.
    pub fn open(call: &Call) -> impl Iterator<Item = Self> + use<> {
        let state = call.lock();
        let is_open =
            |at: &Position| state[*at].ending.is_none() && state[*at].purpose != Purpose::Wrapper;
        let open = state.attempts_under(call.at).filter(is_open);
        open.map(|at| Self::at(call, &state, at)).collect::<SmallVec<[_; 2]>>().into_iter()
    }

    fn at(call: &Call, state: &Locked<'_>, at: Position) -> Self {
        Self(Call { shared: call.shared.clone(), at, root: state[at].root.min(at.depth) })
    }

    /// How far it has come.
    pub fn progress(&self) -> Progress {
        self.lock()[self.at].progress()
    }

    /// What the layer that opened it has said.
    #[inline]
    pub fn options(&self) -> AttemptOptions {
        self.lock()[self.at].options
    }

    /// Changes whether it runs [in the background](AttemptOptions::background).
    pub fn set_background(&self, background: bool) {
        self.update(|attempt| attempt.options.background = background);
    }

    /// The connections that the call's other attempts have used.
    #[inline]
    pub fn tried(&self) -> Vec<ConnectionInfo> {
        if self.at.attempt == 0 {
            return Vec::new();
        }
        let state = self.lock();
        let others = state.attempts_under(Position::TOP).filter(|it| it.attempt != self.at.attempt);
        others.map(|at| state[at].connection).filter(|it| it.id.is_some()).collect()
    }

    /// Enters a phase before the response head, or [`Phase::Backoff`] once the attempt is over.
    pub fn enter(&self, phase: Phase) {
        self.update(|attempt| {
            if phase == Phase::Backoff {
                attempt.stop_clock(Moment::now());
                (attempt.phase, attempt.since) = (phase, Some(Moment::now()));
            } else if attempt.awaits_head() && attempt.purpose == Purpose::Exchange {
                attempt.enter(phase, Moment::now);
            }
        });
    }

    /// States how far the request has got. Once it has been answered, that stands.
    pub fn set_delivery(&self, delivery: Delivery) {
        let attempt = &mut self.lock()[self.at];
        if attempt.delivery != Delivery::Answered {
            attempt.delivery = delivery;
        }
    }

    /// States that the request is about to go out on `connection`, and so is possibly processed.
    /// The transport must drop each frame of the body once it is written.
    ///
    /// Fails if the attempt has ended, and then the request must not be sent.
    #[inline]
    pub fn connected(&self, connection: ConnectionInfo) -> Result<(), Error> {
        let goes_on = self.update(|attempt| {
            if attempt.awaits_head() {
                (attempt.connection, attempt.upload.tracked) = (connection, true);
                attempt.delivery = Delivery::PossiblyProcessed;
                attempt.enter_exchange();
                if connection.reused == Some(true) {
                    attempt.times.disown_dial();
                }
            }
            attempt.ending.is_none()
        });
        if goes_on { Ok(()) } else { Err(self.ended_error()) }
    }

    /// States that the transport drops each frame of the body once it is written, though it does
    /// not show its connections.
    pub fn track_upload(&self) {
        self.lock()[self.at].upload.tracked = true;
    }

    /// The failure of the request body, which a transport may report as one of its own.
    pub fn upload_error(&self) -> Option<Error> {
        self.lock()[self.at].upload.error.clone()
    }

    /// Changes the attempt, and tells the guards what that did.
    #[inline]
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut AttemptState) -> T) -> T {
        let mut state = self.lock();
        let was_waiting = state[self.at].is_waiting();
        let result = change(&mut state[self.at]);
        if state[self.at].is_waiting() != was_waiting {
            self.emit_from(state, self.at, Interest::NONE, Event::Waiting(!was_waiting));
            state = self.lock();
        }
        self.progressed(state);
        result
    }
}
