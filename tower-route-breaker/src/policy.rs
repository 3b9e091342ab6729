//! Asks a route's circuit about each call, and tells it the outcome.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use http::Request;
use tower_outbound_connect::ADAPTER;
use tower_outbound_core::kit::{
    self, Action, Alarms, Answer, Call, Event, Figure, Guard, Moment, Outcome, PerRoute, Policy,
    PolicyService, Resolved, RouteBy, RouteState, RouteTable,
};
use tower_outbound_core::transport::Adapter;
use tower_outbound_core::{ErrorKind, Phase, RequestBody, Route};

use crate::circuit::{BreakerState, Circuit, Pass};
use crate::config::{Config, Verdict};

/// The label of both the rejection and the figure.
const OPEN: &str = "breaker_open";

/// The service made by [`RouteBreakerLayer`](crate::RouteBreakerLayer). It is always ready.
pub type RouteBreakerService<S> = PolicyService<Breakers, S>;

/// The future of [`RouteBreakerService`].
pub type ResponseFuture<F> = kit::ResponseFuture<Breakers, F>;

/// The policy of [`RouteBreakerService`].
#[derive(Debug)]
pub struct Breakers {
    is_on_anywhere: bool,
    configs: Resolved<Arc<Config>>,
    route_by: RouteBy,
    pub(crate) table: RouteTable<Breaker>,
    alarms: Alarms,
}

impl Breakers {
    pub(crate) fn new(configs: &PerRoute<Config>, route_by: RouteBy) -> Self {
        Self {
            is_on_anywhere: configs.all().any(|config| config.is_on()),
            configs: configs.resolve(Arc::new),
            route_by,
            table: RouteTable::default(),
            alarms: Alarms::default(),
        }
    }

    /// Whether any call could meet a breaker under `key`.
    pub(crate) fn covers(&self, key: &Route) -> bool {
        match self.configs.own(key) {
            None if self.route_by.is_set() => self.is_on_anywhere,
            _ => self.configs.get(key).is_on(),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Breaker(Mutex<Circuit>);

impl Breaker {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Circuit> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl RouteState for Breaker {
    fn is_forgettable(&self) -> bool {
        self.lock().is_stale(Moment::now())
    }
}

impl Policy for Breakers {
    /// Set for a trial.
    type State = Option<Arc<Permit>>;

    fn before(
        self: &Arc<Self>,
        call: &Call,
        request: &mut Request<RequestBody>,
    ) -> Action<Self::State> {
        if !self.is_on_anywhere {
            return Action::go(None);
        }
        let (route, key) = (call.route(request.uri()), self.route_by.custom(request));
        let own = key.as_ref().and_then(|key| self.configs.own(key));
        let config = own.unwrap_or_else(|| self.configs.get(&route));
        if !config.is_on() {
            return Action::go(None);
        }
        let breaker = self.table.get_or_insert(key.as_ref().unwrap_or(&route), Breaker::default);
        let (now, mut circuit) = (Moment::now(), breaker.lock());
        let (admitted, state) = (circuit.admit(now, config), circuit.state());
        drop(circuit);
        note(call, state);

        match admitted {
            Ok(pass) => {
                let permit = Arc::new(Permit {
                    breakers: self.clone(),
                    breaker,
                    config: config.clone(),
                    pass,
                    judge_by: OnceLock::new(),
                    is_judged: AtomicBool::new(false),
                });
                call.hold(permit.clone());
                Action::go(pass.is_trial.then_some(permit))
            }
            Err(next_trial) => {
                let error = call.error(ErrorKind::Rejected(OPEN));
                let error = match next_trial {
                    Some(wait) => {
                        error.with_retry_after(wait).with_note(format!("next trial in {wait:.1?}"))
                    }
                    None => error.with_note("forced open"),
                };
                Action::reject(Phase::Ready, error)
            }
        }
    }

    /// A trial may be a stream that never ends. It is judged once it has lasted a trial interval.
    fn after(trial: Self::State, call: &Call, answer: &mut Answer) {
        if let Some(trial) = trial.filter(|_| answer.is_ok()) {
            let at = trial.judge_by.get_or_init(|| Moment::now() + trial.config.trial_interval);
            call.wake_at(&trial.breakers.alarms, *at);
        }
    }

    fn adapter(&self) -> Option<&'static Adapter> {
        self.is_on_anywhere.then_some(&ADAPTER)
    }
}

fn note(call: &Call, state: BreakerState) {
    call.note(Figure { name: OPEN, part: 0, value: u8::from(state.is_open()).into() });
}

/// Held by a call that was let through, until its response has ended.
#[derive(Debug)]
pub struct Permit {
    breakers: Arc<Breakers>,
    breaker: Arc<Breaker>,
    config: Arc<Config>,
    pass: Pass,
    judge_by: OnceLock<Moment>,
    is_judged: AtomicBool,
}

impl Guard for Permit {
    fn release(&self, call: &Call, outcome: &Outcome) {
        if self.is_judged.swap(true, Relaxed) {
            return;
        }
        let verdict = self.config.judge(outcome);
        let mut circuit = self.breaker.lock();
        if verdict != Verdict::Ignore {
            circuit.record(self.pass, verdict == Verdict::Failure, outcome.now, &self.config);
        }
        let state = circuit.state();
        drop(circuit);
        note(call, state);
    }

    fn event(&self, call: &Call, event: Event) {
        match self.judge_by.get().filter(|_| event == Event::Due) {
            Some(at) if *at <= Moment::now() => self.release(call, &call.outcome()),
            Some(at) => call.wake_at(&self.breakers.alarms, *at),
            None => {}
        }
    }
}
