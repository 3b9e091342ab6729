//! A layer written from outside: one write at a time to each route, with three more waiting.

use std::sync::Arc;

use http::Request;
use testkit::{Dialer, Reply, Upstream, ms, post, read};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::{Service, ServiceBuilder};
use tower_outbound::metrics::PoolMetrics;
use tower_outbound_core::kit::{Action, Call, Figure, Guard, Policy, PolicyLayer};
use tower_outbound_core::kit::{RouteState, RouteTable};
use tower_outbound_core::{ErrorKind, Phase, RequestBody};

const WAITING: Phase = Phase::Wait("write_turn");
const MAX_WRITERS: usize = 4;

#[derive(Default)]
struct OneWriter(RouteTable<Writers>);

struct Writers {
    admitted: Arc<Semaphore>,
    turn: Arc<Semaphore>,
}

impl RouteState for Writers {}

/// Held by the call, and dropped when its response has ended. It keeps the route's state alive too.
struct Permit(#[expect(dead_code, reason = "held")] (OwnedSemaphorePermit, Arc<Writers>));

impl Guard for Permit {}

impl Policy for OneWriter {
    type State = ();

    fn before(self: &Arc<Self>, call: &Call, request: &mut Request<RequestBody>) -> Action<()> {
        if request.method().is_safe() {
            return Action::go(());
        }
        let writers = self.0.get_or_insert(&call.route(request.uri()), || Writers {
            admitted: Arc::new(Semaphore::new(MAX_WRITERS)),
            turn: Arc::new(Semaphore::new(1)),
        });
        let admitted = writers.admitted.clone().try_acquire_owned();
        let count = MAX_WRITERS - writers.admitted.available_permits();
        call.note(Figure { name: "writers", part: 0, value: count as f64 });
        let Ok(admitted) = admitted else {
            return Action::reject(WAITING, call.error(ErrorKind::Rejected("too_many_writers")));
        };
        call.hold(Arc::new(Permit((admitted, writers.clone()))));
        let call = call.clone();
        Action::wait((), WAITING, async move {
            let turn = writers.turn.clone().acquire_owned().await.expect("never closed");
            call.hold(Arc::new(Permit((turn, writers))));
            Ok(())
        })
    }
}

#[tokio::main]
async fn main() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(20)));
    let metrics = PoolMetrics::new();
    let mut client = ServiceBuilder::new()
        .layer(metrics.layer())
        .layer(PolicyLayer::new(OneWriter::default()))
        .service(testkit::hyper_client(Dialer::new(&upstream)));

    let calls = (0..5).map(|_| client.call(post("http://orders.test", "order")));
    let calls = calls.map(async |call| read(call.await?).await);
    for error in futures_util::future::join_all(calls).await.into_iter().filter_map(Result::err) {
        println!("{error}");
    }
    println!("most writes at once: {}\n{}", upstream.calls().peak(), metrics.snapshot());
}
