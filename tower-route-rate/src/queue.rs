//! The calls that wait for their turn on one route.
//!
//! Nothing is reserved: the first in line takes a token at the moment that it leaves. So a call that
//! is cancelled costs nothing, and a pause or a new rate applies to those that already wait.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tower_outbound_core::kit::{Moment, RouteState, Timer};

use crate::config::Config;
use crate::pace::Pace;

/// Once a turn has gone unused for this long, calls that nobody polls are passed over.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Queue(Mutex<State>);

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) pace: Pace,
    max_queue: usize,
    /// By ticket, which is the order of arrival.
    waiting: BTreeMap<u64, Waker>,
    next_ticket: u64,
    /// A moving average of the time to the response head.
    latency: Option<Duration>,
}

/// Why a call gets no turn, and about how long it would have waited.
pub(crate) enum Refusal {
    QueueFull(Duration),
    TooLate(Duration),
}

impl Queue {
    pub(crate) fn new(config: Config) -> Self {
        Self(Mutex::new(State {
            pace: Pace::new(config, Moment::now()),
            max_queue: config.max_queue,
            waiting: BTreeMap::new(),
            next_ticket: 0,
            latency: None,
        }))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives a call its place in line, or `None` if it goes now.
    pub(crate) fn join(
        self: &Arc<Self>,
        deadline: Option<Moment>,
    ) -> Result<Option<Place>, Refusal> {
        let (mut state, now) = (self.lock(), Moment::now());
        let ahead = state.waiting.len();
        if ahead == 0 && state.pace.next_turn(now) <= now {
            state.pace.take(false, now);
            return Ok(None);
        }
        let turn = state.pace.turn_behind(ahead, now);
        if ahead >= state.max_queue {
            return Err(Refusal::QueueFull(turn - now));
        }
        // Without time for the answer, a standing queue would send every call only to time out.
        let answer = state.latency.unwrap_or_default().saturating_mul(2);
        if deadline.is_some_and(|deadline| turn + answer.min((deadline - now) / 2) >= deadline) {
            return Err(Refusal::TooLate(turn - now));
        }
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        state.waiting.insert(ticket, Waker::noop().clone());
        Ok(Some(Place { queue: self.clone(), ticket, deadline, timer: Timer::default() }))
    }

    /// Pauses the route, and has those that wait look at their deadlines.
    pub(crate) fn pause(&self, wait: Duration) {
        let mut state = self.lock();
        if state.pace.pause(wait, Moment::now()) {
            let wakers: Vec<_> = state.waiting.values().cloned().collect();
            drop(state);
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

impl State {
    pub(crate) fn add_latency(&mut self, sample: Duration) {
        self.latency = Some(self.latency.map_or(sample, |mean| mean - mean / 8 + sample / 8));
    }
}

impl RouteState for Queue {
    fn is_forgettable(&self) -> bool {
        self.lock().pace.is_idle(Moment::now())
    }
}

/// One call's place in line, which it leaves when this is dropped.
pub(crate) struct Place {
    queue: Arc<Queue>,
    ticket: u64,
    deadline: Option<Moment>,
    timer: Timer,
}

impl Place {
    pub(crate) fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        loop {
            let waker = cx.waker().clone();
            let (mut state, now) = (self.queue.lock(), Moment::now());
            let turn = state.pace.next_turn(now);
            if self.deadline.is_some_and(|deadline| turn >= deadline) {
                return Poll::Ready(Err(Refusal::TooLate(turn - now)));
            }
            let replaced = state.waiting.insert(self.ticket, waker);
            let first = state.waiting.keys().next().map_or(self.ticket, |first| *first);
            if first == self.ticket && turn <= now {
                state.pace.take(true, now);
                drop(state);
                return Poll::Ready(Ok(()));
            }
            if turn + PATIENCE <= now && self.timer.is_elapsed() {
                // Each of those ahead gets its place back when it is next polled.
                let rest = state.waiting.split_off(&self.ticket);
                let passed = std::mem::replace(&mut state.waiting, rest);
                state.pace.take(true, now);
                drop(state);
                passed.into_values().for_each(Waker::wake);
                return Poll::Ready(Ok(()));
            }
            // A call is woken when it becomes the first. Before that, its timer is only a fallback.
            let look_at = match (self.ticket - first).min(state.waiting.len() as u64) {
                0 => turn,
                ahead => state.pace.turn_behind(ahead as usize, now).max(turn) + PATIENCE,
            };
            drop((state, replaced));
            ready!(self.timer.poll_until(look_at, cx));
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.queue.lock();
        let own = state.waiting.remove(&self.ticket);
        let first = state.waiting.first_key_value().filter(|(first, _)| **first > self.ticket);
        let next = first.map(|(_, waker)| waker.clone());
        drop((state, own));
        next.into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use tower_outbound_core::Route;
    use tower_outbound_core::kit::RouteTable;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_route_is_forgotten_once_its_turn_pause_and_found_rate_have_passed() {
        let config = Config { rate: Some(1.0), adaptive: true, ..Config::default() };
        let table = RouteTable::default();
        let queue = |name| table.get_or_insert(&Route::named(name), || Queue::new(config));
        assert!(queue("called").join(None).is_ok());
        queue("paused").pause(Duration::from_secs(10));
        queue("refused").lock().pace.refused(Moment::now(), Moment::now());
        for (seconds, left) in [(0, 3), (2, 2), (10, 1), (50, 0)] {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            table.sweep();
            assert_eq!(table.count(), left);
        }
    }
}
