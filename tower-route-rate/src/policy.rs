//! Puts each call in its route's queue, and tells the route what the server answered.

use std::future::poll_fn;
use std::sync::Arc;

use http::{Request, StatusCode};
use tower_outbound_connect::ADAPTER;
use tower_outbound_core::kit::{
    self, Action, Answer, Call, Figure, Guard, Health, Moment, Outcome, PerRoute, Policy,
    PolicyService, Pushback, Resolved, RouteBy, RouteTable,
};
use tower_outbound_core::transport::Adapter;
use tower_outbound_core::{Error, ErrorKind, Phase, RequestBody};

use crate::config::Config;
use crate::queue::{Queue, Refusal};

const WAITING: Phase = Phase::Wait("rate");
const GRPC_UNAVAILABLE: u8 = 14;

/// The service made by [`RouteRateLayer`](crate::RouteRateLayer).
///
/// It is always ready: a call waits for its turn in its future.
pub type RouteRateService<S> = PolicyService<Rates, S>;

/// The future of [`RouteRateService`].
pub type ResponseFuture<F> = kit::ResponseFuture<Rates, F>;

/// The policy of [`RouteRateService`].
#[derive(Debug)]
pub struct Rates {
    is_on_anywhere: bool,
    /// Each set of settings that is on, with the queues that follow it.
    routes: Resolved<Option<(Config, RouteTable<Queue>)>>,
    route_by: RouteBy,
}

impl Rates {
    pub(crate) fn new(configs: &PerRoute<Config>, route_by: RouteBy) -> Self {
        Self {
            is_on_anywhere: configs.all().any(|config| config.is_on()),
            routes: configs.resolve(|it| it.is_on().then(|| (it, RouteTable::default()))),
            route_by,
        }
    }

    fn queue(&self, call: &Call, request: &Request<RequestBody>) -> Option<Arc<Queue>> {
        if !self.is_on_anywhere {
            return None;
        }
        let (route, key) = (call.route(request.uri()), self.route_by.custom(request));
        let own = key.as_ref().and_then(|key| self.routes.own(key));
        let (config, queues) = own.unwrap_or_else(|| self.routes.get(&route)).as_ref()?;
        Some(queues.get_or_insert(key.as_ref().unwrap_or(&route), || Queue::new(*config)))
    }
}

impl Policy for Rates {
    type State = Option<Turn>;

    fn before(
        self: &Arc<Self>,
        call: &Call,
        request: &mut Request<RequestBody>,
    ) -> Action<Self::State> {
        let Some(queue) = self.queue(call, request) else { return Action::go(None) };
        let rate = queue.lock().pace.rate(Moment::now());
        if let Some(value) = rate {
            call.note(Figure { name: "rate", part: 0, value });
        }
        match queue.join(call.budget().map(|budget| budget.head_by.at)) {
            Ok(None) => Action::go(Some(Turn { queue, waited: false })),
            Ok(Some(mut place)) => {
                let call = call.clone();
                Action::wait(Some(Turn { queue, waited: true }), WAITING, async move {
                    let turn = poll_fn(|cx| place.poll_turn(cx)).await;
                    turn.map_err(|refusal| rejection(&call, refusal))
                })
            }
            Err(refusal) => Action::reject(WAITING, rejection(call, refusal)),
        }
    }

    fn after(turn: Self::State, call: &Call, answer: &mut Answer) {
        let Some(turn) = turn.filter(|_| answer.is_ok()) else { return };
        let outcome = call.outcome();
        let is_busy = outcome.health() == Health::Throttled
            || outcome.status == Some(StatusCode::SERVICE_UNAVAILABLE)
            || outcome.grpc_status == Some(GRPC_UNAVAILABLE);
        if is_busy
            && let Pushback::AtLeast(wait) | Pushback::Exactly(wait) =
                Pushback::of(answer, call.is_grpc())
        {
            turn.queue.pause(wait);
        }
        if call.is_grpc() && outcome.grpc_status.is_none() && !is_busy {
            // The status will be in the trailers.
            call.hold(Arc::new(turn));
        } else {
            turn.release(call, &outcome);
        }
    }

    fn adapter(&self) -> Option<&'static Adapter> {
        self.is_on_anywhere.then_some(&ADAPTER)
    }
}

fn rejection(call: &Call, refusal: Refusal) -> Error {
    let (wait, note) = match refusal {
        Refusal::QueueFull(wait) => (wait, "the queue is full".into()),
        Refusal::TooLate(wait) => {
            (wait, format!("its turn in {wait:.1?} is too late for its deadline"))
        }
    };
    call.error(ErrorKind::Rejected("rate_limited")).with_retry_after(wait).with_note(note)
}

/// What is kept of a call until its status is known.
#[derive(Debug)]
pub struct Turn {
    queue: Arc<Queue>,
    waited: bool,
}

impl Guard for Turn {
    fn release(&self, _: &Call, outcome: &Outcome) {
        let Some(sent_at) = outcome.sent_at else { return };
        let mut state = self.queue.lock();
        match outcome.health() {
            Health::Throttled => state.pace.refused(sent_at, outcome.now),
            Health::Success | Health::CallerError => {
                state.pace.accepted(sent_at, self.waited, outcome.now);
                state.add_latency(outcome.to_head().unwrap_or_default());
            }
            _ => {}
        }
    }
}
