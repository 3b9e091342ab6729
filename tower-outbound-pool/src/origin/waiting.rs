//! Calls that found no free connection: who gets the next one, and who gives up.

use std::task::{Poll, Waker};
use std::time::Duration;

use tower_outbound_core::kit::{Attempt, Figure, Moment, Transience};
use tower_outbound_core::{Error, ErrorKind, Phase};

use super::state::{Checkout, Effect, State, Waiter};
use crate::outage::Verdict;
use crate::replicas::Wish;

/// A waiting call looks at the time at this interval. No task does, so none runs without traffic.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);
const REVIEW_INTERVAL_IN_QUEUE: Duration = Duration::from_millis(250);

/// How many waiters that want something particular are passed over in the search for one that does not.
const MAX_PASSED_OVER: usize = 16;

/// What a call that goes on waiting is told.
pub(super) struct Waiting {
    /// `None` if its own dial reports that.
    pub(super) phase: Option<Phase>,
    pub(super) review_at: Moment,
    /// The server's limit on streams, if the call waits because of it.
    stream_limit: Option<usize>,
}

impl Waiter {
    fn is_particular(&self) -> bool {
        self.wish.needs_new || (!self.wish.tried.is_empty() && !self.wish.takes_any)
    }
}

impl State {
    /// Takes a free connection for a call that has just arrived.
    #[inline]
    pub(super) fn arrive(
        &mut self,
        wish: &Wish,
        attempt: Option<&Attempt>,
        now: Moment,
    ) -> Option<Checkout> {
        let is_busy = self.count_call(now);
        self.look_up_if_due(attempt, now);
        let (checkout, wanted) = self.take(wish, now)?;
        wanted.filter(|_| is_busy).into_iter().for_each(|replica| self.dial_ahead(replica, now));
        Some(checkout)
    }

    /// Makes a call wait, unless the route counts as unreachable.
    pub(super) fn enqueue(
        &mut self,
        wish: Wish,
        attempt: Option<&Attempt>,
        now: Moment,
    ) -> Result<u64, Error> {
        self.aborted.clone().map_or(Ok(()), Err)?;
        let rules = self.config.outage;
        if self.dials.len() == self.queued_dials.len() {
            self.outage.forget_if_old(&rules, now);
        }
        let verdict = self.outage.verdict(&rules, now);
        if let Verdict::Fail { start_probe } = verdict {
            if start_probe {
                self.probe(attempt, now);
            }
            return Err(self.unreachable());
        }
        let patience =
            attempt.filter(|it| it.options().may_retry).map_or(Duration::ZERO, |attempt| {
                attempt.budget().map_or(rules.restart_wait, |it| {
                    rules.restart_wait.min((it.head_by.at - now) / 2)
                })
            });
        let waiter = Waiter {
            attempt: attempt.cloned(),
            wish,
            since: now,
            patient_until: now + patience,
            is_test: verdict == Verdict::Test,
            dial: None,
            waker: Waker::noop().clone(),
        };
        let id = self.next_in_order();
        self.waiters.insert(id, waiter);
        self.without_dial.insert(id);
        Ok(id)
    }

    /// Another attempt at once would be refused too, so it is not called transient.
    fn unreachable(&self) -> Error {
        let hung = || Error::unsent(ErrorKind::Connect, self.route.clone(), Phase::Connect);
        let last = self.last_failure.as_ref().filter(|_| self.outage.is_failing());
        (last.map_or_else(hung, |(_, error)| error.clone()))
            .with_note("the route is unreachable: no recent dial has succeeded")
            .with_transience(Transience::Permanent)
            .with_retry_after(self.config.outage.probe_interval)
    }

    pub(super) fn poll_waiter(
        &mut self,
        id: u64,
        waker: &Waker,
        now: Moment,
    ) -> Result<Result<Option<Checkout>, Error>, Waiting> {
        if self.waiters.contains_key(&id) {
            self.review(id, now);
        }
        let is_queued = !self.dials.is_empty() && self.queued_dials.len() == self.dials.len();
        let is_looking_up = self.awaits_lookup(now);
        let Some(waiter) = self.waiters.get_mut(&id) else {
            return Ok(self.results.remove(&id).expect("a waiter that has left has a result"));
        };
        waiter.waker.clone_from(waker);
        let phase = match () {
            () if is_looking_up => Phase::Dns,
            () if is_queued => Phase::Queue,
            () => Phase::Connect,
        };
        let is_open = self.replicas.all.iter().any(|replica| replica.open > 0);
        let stream_limit = Some(self.streams_per_dial).filter(|it| is_queued && is_open && *it > 1);
        let interval = if is_queued { REVIEW_INTERVAL_IN_QUEUE } else { REVIEW_INTERVAL };
        Err(Waiting {
            phase: waiter.dial.is_none().then_some(phase),
            review_at: now + interval,
            stream_limit,
        })
    }

    /// Acts on what time alone has changed.
    fn review(&mut self, id: u64, now: Moment) {
        if self.reviewed_at.is_none_or(|at| now >= at + REVIEW_INTERVAL / 2) {
            self.reviewed_at = Some(now);
            self.find_overdue_dials(now);
            if self.outage.is_unreachable(&self.config.outage, now)
                && self.waiters.values().any(|it| !it.is_test)
            {
                self.outage.gave_up(now);
                self.fail_waiters(&self.unreachable(), |waiter| !waiter.is_test);
            }
        }
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        waiter.wish.takes_any = now >= waiter.since + self.config.race_after;
        let (attempt, is_patient) = (waiter.attempt.clone(), now < waiter.patient_until);
        let has_dial = waiter.dial.is_some() && waiter.since == waiter.patient_until;
        let needs_own_dial = waiter.is_particular() && waiter.dial.is_none();
        let seen = self.last_failure.as_ref().filter(|(order, _)| id < *order);
        if let Some((_, error)) =
            seen.filter(|_| self.outage.is_restarting() && !is_patient && !has_dial)
        {
            return self.finish(id, Err(error.clone()));
        }
        self.look_up_if_due(attempt.as_ref(), now);
        if needs_own_dial
            && (self.streams_per_dial == 1 || self.expected_dials() == 0)
            && self.may_dial(now)
        {
            self.dial_for(id, now);
        }
        self.serve();
    }

    /// Gives free connections to the waiters in their order, and dials for those that are left.
    #[inline]
    pub(super) fn serve(&mut self) {
        if !self.waiters.is_empty() {
            self.serve_waiters(Moment::now());
        }
        if self.is_draining && self.waiters.is_empty() && self.results.is_empty() {
            self.drain();
        }
    }

    fn serve_waiters(&mut self, now: Moment) {
        let (mut from, mut passed_over) = (0, 0);
        while let Some((&id, waiter)) = self.waiters.range(from..).next() {
            let (wish, is_particular) = (waiter.wish.clone(), waiter.is_particular());
            match self.take(&wish, now) {
                Some((checkout, _)) => self.finish(id, Ok(Some(checkout))),
                None if is_particular && passed_over < MAX_PASSED_OVER => passed_over += 1,
                None => break,
            }
            from = id + 1;
        }
        self.dial_for_waiters(now);
    }

    pub(super) fn finish(&mut self, id: u64, result: Result<Option<Checkout>, Error>) {
        if let Some(waiter) = self.remove_waiter(id) {
            self.results.insert(id, result);
            self.effects.push(Effect::Wake(waiter.waker));
        }
    }

    pub(super) fn fail_waiters(&mut self, error: &Error, is_chosen: impl Fn(&Waiter) -> bool) {
        let chosen = self.waiters.iter().filter(|(_, waiter)| is_chosen(waiter));
        for id in chosen.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.finish(id, Err(error.clone()));
        }
    }

    fn remove_waiter(&mut self, id: u64) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.without_dial.remove(&id);
        if let Some(pending) = waiter.dial.and_then(|dial| self.dials.get_mut(&dial)) {
            pending.waiter = None;
            pending.dial.stop_reporting();
        }
        self.cancel_needless_dial(waiter.dial);
        Some(waiter)
    }

    /// A waiting call was dropped.
    pub(super) fn abandon(&mut self, id: u64) {
        self.remove_waiter(id);
        if let Some(Ok(Some(checkout))) = self.results.remove(&id) {
            self.give_back(checkout);
        }
        self.serve();
    }
}

impl Waiting {
    pub(super) fn report<T>(&self, attempt: Option<&Attempt>, last: &mut Option<Phase>) -> Poll<T> {
        if std::mem::replace(last, self.phase) != self.phase {
            attempt.zip(self.phase).into_iter().for_each(|(attempt, phase)| attempt.enter(phase));
        }
        if let Some((attempt, streams)) = attempt.zip(self.stream_limit) {
            attempt.note(Figure { name: "stream_limit", part: 0, value: streams as f64 });
        }
        Poll::Pending
    }
}
