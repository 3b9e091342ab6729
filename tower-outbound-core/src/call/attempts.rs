//! Child records: later attempts, hedges, and layers out of the usual order.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::Request;

use super::{Call, Ending, Inherited, Role, State};
use crate::site::Site;
use crate::time::Moment;
use crate::{Delivery, Phase, RequestBody, StopReason};

impl Call {
    fn open_child(&self, site: Arc<Site>, request: &mut Request<RequestBody>, role: Role) -> Self {
        let state = self.0.state.lock();
        let inherited = Box::new(Inherited {
            observer: self.nearest_observer(&state).cloned(),
            slot_owner: self.nearest_slot_owner(&state).cloned(),
            ..self.bequest(&state)
        });
        drop(state);
        Self::open(site, request, role, Some(inherited), self.is_timed());
        let child = Self::of(request).clone();
        child.0.expects_sockets.store(self.expects_sockets(), Relaxed);
        child.0.hedge.store(self.is_hedge(), Relaxed);
        child
    }

    /// Lets `child` stand for the exchange, and stops this record's own phase clock.
    fn adopt(&self, mut state: crate::sync::MutexGuard<'_, State>, child: &Self) {
        if state.report.phase == Phase::Send {
            state.since = None;
        }
        self.stop_clock(&mut state, child.started());
        state.child = Some(child.clone());
        let ending = state.ending;
        drop(state);
        ending.into_iter().for_each(|ending| child.finish(ending));
    }

    /// Makes the record for a layer that cannot share this one.
    #[cold]
    pub(super) fn nest(self, site: Arc<Site>, request: &mut Request<RequestBody>, role: Role) {
        // Wrapped once more, so that both records see the upload.
        let body = std::mem::take(request.body_mut());
        *request.body_mut() = RequestBody::wrap(body);
        let child = self.open_child(site, request, role);
        self.adopt(self.0.state.lock(), &child);
    }

    /// What a new call takes from this one, whose inner service is making it.
    pub(super) fn bequeath(&self) -> Option<Box<Inherited>> {
        // After the original request, it may be a copy from a layer that resends.
        let mut state = self.0.state.lock();
        if self.is_sealed() || state.child.is_some() || state.report.delivery.is_unprocessed() {
            state.earlier = state.earlier.max(Delivery::PossiblyProcessed);
        }
        state.budget.map(|_| Box::new(self.bequest(&state)))
    }

    fn bequest(&self, state: &State) -> Inherited {
        Inherited {
            budget: state.budget,
            rules: self.shared_rules().cloned(),
            ..Inherited::default()
        }
    }

    /// Notes that the retry layer is in the stack.
    #[inline]
    pub fn set_retrying(&self) {
        self.0.retrying.store(true, Relaxed);
    }

    /// Notes why there is no further attempt.
    pub fn stop_retrying(&self, reason: StopReason) {
        self.0.state.lock().report.stop = Some(reason);
    }

    /// Closes the books on the attempt that has just ended, and waits for the next.
    pub fn back_off(&self) {
        self.close_exchange(Ending::Cancelled);
        let mut state = self.0.state.lock();
        if let Some(child) = state.child.take() {
            state.report.absorb(&child.report());
        }
        if state.ending.is_some() {
            return;
        }
        state.earlier = state.earlier.followed_by(state.report.delivery);
        self.enter(&mut state, Phase::Backoff, Some(Moment::now()));
        let report = &mut state.report;
        report.delivery = Delivery::NeverSent;
        (report.status, report.version, report.reused, report.dial) = (None, None, None, None);
        // The answer to the next attempt is a new response, with the whole budget for its head.
        state.response = super::Stage::Awaited;
        if let Some(budget) = state.own_budget() {
            self.expire_by(&mut state, budget.head_by, crate::ErrorKind::DeadlineExceeded);
        }
    }

    /// Makes the record of an attempt: the first, or one after [`back_off`](Self::back_off).
    pub(crate) fn open_attempt(&self, request: &mut Request<RequestBody>) {
        let child = self.open_child(self.0.site.clone(), request, Role::Retry);
        let mut state = self.0.state.lock();
        // The body is the child's now, and reports its end there.
        state.uploading = false;
        if state.report.phase == Phase::Backoff {
            state.report.attempts += 1;
        }
        self.adopt(state, &child);
    }

    /// Makes the record of an attempt that runs beside the current one.
    pub(crate) fn open_hedge(&self, request: &mut Request<RequestBody>) {
        let hedge = self.open_child(self.0.site.clone(), request, Role::Retry);
        hedge.0.hedge.store(true, Relaxed);
    }

    /// Counts `hedge`, which has found a slot, as an attempt of this call.
    pub fn count_hedge(&self, hedge: &Self) {
        let mut state = self.0.state.lock();
        state.report.attempts += 1;
        state.earlier = state.earlier.max(Delivery::PossiblyProcessed);
        state.rare().hedge = Some(hedge.clone());
    }

    /// Lets the hedge stand for the exchange in place of the attempt that it overtook.
    pub fn promote_hedge(&self) {
        let mut state = self.0.state.lock();
        if let Some(hedge) = state.rare().hedge.take() {
            state.child = Some(hedge);
        }
    }
}
