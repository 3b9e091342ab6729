//! What the layer does with each call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::{Request, Version};
use http_body::Body;
use tower_outbound_connect::{ADAPTER, SOCKET_ADAPTER};
use tower_outbound_core::kit::{self, Action, Answer, Call, Figure, Policy, PolicyService};
use tower_outbound_core::transport::Adapter;
use tower_outbound_core::{Phase, RequestBody};

use crate::gate::Entry;
use crate::read_ahead;
use crate::routes::Routes;
use crate::slot::{Slot, refusal};

/// With more calls than this in flight, small unread responses could use up the window of hyper's
/// HTTP/2 connection, which is 5 MiB by default, and stall the rest.
const UNREAD_STREAMS: usize = 64;

/// The service made by [`RouteLimitLayer`](crate::RouteLimitLayer).
///
/// It is always ready. A call takes its slot or its place in the queue in `call`, and makes the
/// inner service ready once it has the slot.
pub type RouteLimit<S> = PolicyService<Routes, S>;

/// The future of [`RouteLimit`]. Dropping it gives up the call's place or slot.
pub type ResponseFuture<F> = kit::ResponseFuture<Routes, F>;

impl Policy for Routes {
    type State = Arc<Slot>;

    fn before(
        self: &Arc<Self>,
        call: &Call,
        request: &mut Request<RequestBody>,
    ) -> Action<Arc<Slot>> {
        let route = match self.config.route_by.custom(request) {
            Some(custom) => self.get(&custom),
            None => self.get(&call.route(request.uri())),
        };
        let mut lanes = route.queues.iter().map(|queue| queue.lane.as_ref());
        let lane = lanes.position(|lane| lane.is_some_and(|it| it.matches(request))).unwrap_or(0);
        let queue = &route.queues[lane];
        call.note(Figure { name: Figure::LIMIT, part: lane as u8, value: queue.limit() as f64 });
        let (ticket, waits) = match queue.gate.enter(queue.line, call) {
            Entry::Holding(ticket) => (ticket, false),
            Entry::Waiting(ticket) => (ticket, true),
            Entry::Refused(kind) => {
                return Action::reject(Phase::Queue, refusal(&route, lane, call, kind));
            }
        };
        let slot = Arc::new(Slot { route, lane, ticket });
        call.hold(slot.clone());
        if waits {
            Action::wait(slot.clone(), Phase::Queue, slot.wait(call.clone()))
        } else {
            Action::go(slot)
        }
    }

    #[inline]
    fn after(slot: Arc<Slot>, call: &Call, answer: &mut Answer) {
        let Ok(response) = answer else { return };
        let (queue, common) = (slot.queue(), &slot.route.common);
        let is_http2 = response.version() == Version::HTTP_2;
        // An HTTP/1.1 stream keeps its socket, so its slot would only let another call wait for one.
        if queue.config.release_at_head && (is_http2 || !common.has_connector.load(Relaxed)) {
            slot.free(call);
        } else if !response.body().is_end_stream() {
            let (calls_wait, in_use) = queue.gate.answered(slot.ticket, call);
            if calls_wait
                || common.dials_wait.load(Relaxed)
                || (is_http2 && in_use > UNREAD_STREAMS)
            {
                read_ahead::start(call, queue.config.read_ahead);
            }
        }
    }

    fn adapter(&self) -> Option<&'static Adapter> {
        Some(if self.common.has_connector.load(Relaxed) { &SOCKET_ADAPTER } else { &ADAPTER })
    }
}
