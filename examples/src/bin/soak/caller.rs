//! One call, made and checked.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use fastrand::Rng;
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use testkit::{Network, RequestExt, TestBody, Upstream, full, ms, request, streaming, tls};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt};
use tower_outbound::limit::LimitHandle;
use tower_outbound::metrics::PoolMetrics;
use tower_outbound::retry::{Hedge, RetryBudget};
use tower_outbound::{Client, Error, ResponseBody, Timeout};

use crate::ledger::{Ledger, Promise, is_plain_post, payload};

pub(crate) const MAX_LIMIT: usize = 16;

/// How late a busy machine may run a timer.
const SCHEDULING_SLACK: Duration = Duration::from_secs(1);

/// The ratio, the reserve each second and the window of the retry budget.
pub(crate) const BUDGET: (f64, u32, Duration) = (0.1, 10, Duration::from_secs(10));

type Caller = BoxCloneSyncService<Request<TestBody>, Response<ResponseBody>, Error>;

/// The replicas of a server, and the client that calls them.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) replicas: Vec<Upstream>,
    pub(crate) network: Network,
    pub(crate) url: &'static str,
    pub(crate) limits: LimitHandle,
    pub(crate) metrics: PoolMetrics,
    client: Caller,
    version: Version,
}

impl Target {
    /// With one replica the layers go around hyper-util's client, and with more it is a `Client`.
    pub(crate) fn new(replicas: Vec<Upstream>, version: Version, rng: &mut Rng) -> Self {
        use tower_outbound::limit::Fairness::{Fair, Unfair};
        let network = Network::of(&replicas);
        let is_secure = replicas[0].url("").starts_with("https");
        let url = if is_secure { "https://api.test" } else { "http://api.test" };
        let builder = Client::builder()
            .limit(|it| {
                it.limit(MAX_LIMIT)
                    .fairness(if rng.bool() { Fair } else { Unfair })
                    .idle_timeout(ms(200))
                    .max_age(ms(1500))
            })
            .retry(|it| {
                it.backoff(ms(1), ms(8))
                    .buffer_responses(if rng.bool() { 10_000 } else { 0 })
                    .budget(RetryBudget::new(BUDGET.0, BUDGET.1, BUDGET.2))
            })
            .retry(|it| if rng.bool() { it.hedge(Hedge::after(ms(10)).keyed(true)) } else { it })
            .deadline(|it| if rng.bool() { it.attempt_timeout(ms(100)) } else { it });
        let (limits, metrics, client) = if replicas.len() == 1 {
            let (layer, mut hyper) = (builder.into_layer(), testkit::hyper_builder());
            let connector = layer.connector(tls::connector(network.clone()));
            let client = layer.layer(hyper.http2_only(version == Version::HTTP_2).build(connector));
            (layer.limits(), layer.metrics().clone(), Caller::new(client))
        } else {
            let client = (builder.tls_config(tls::client_config()))
                .pool(|it| {
                    it.resolver(network.resolver()).lookup_interval(ms(100)).leave_after(ms(200))
                })
                .build_with_connector(network.clone());
            (client.limits(), client.metrics().clone(), Caller::new(client))
        };
        Self { replicas, network, url, limits, metrics, client, version }
    }

    /// Returns the name of the outcome.
    pub(crate) async fn call(&self, ledger: &Ledger, id: usize, mut rng: Rng) -> &'static str {
        let data = payload(id);
        let body = if rng.bool() {
            full(data.clone())
        } else {
            let (sender, body) = streaming();
            data.chunks(rng.usize(100..9000)).for_each(|chunk| sender.data(data.slice_ref(chunk)));
            body
        };
        let url = format!("{}/{id}", self.url);
        let mut request = match rng.bool() {
            _ if is_plain_post(id) => request("POST", url, body),
            true => request("POST", url, body).header("idempotency-key", &id.to_string()),
            false => request("PUT", url, body),
        };
        *request.version_mut() = self.version;
        let deadline = if rng.u8(..50) == 0 {
            Duration::from_micros(rng.u64(..5000))
        } else {
            ms(rng.u64(50..300))
        };
        let polls = if rng.u8(..50) == 0 { rng.usize(..6) } else { usize::MAX };

        let whole = async {
            let response =
                self.client.clone().oneshot(request.with(Timeout::total(deadline))).await?;
            Ok::<_, Error>((response.status(), response.collect().await?.to_bytes()))
        };
        let began = Instant::now();
        let result =
            tokio::time::timeout(deadline + SCHEDULING_SLACK, cancel_after(polls, whole)).await;
        let took = began.elapsed();
        ledger.check(Promise::Deadline, result.is_ok(), || {
            format!("call {id} took {took:?} of {deadline:?}")
        });
        match result {
            Ok(Some(Ok((status, body)))) if status.is_success() => {
                ledger.check(Promise::Bodies, body == data, || {
                    format!("response {id} arrived changed")
                });
                "ok"
            }
            Ok(Some(Ok(_))) => "503",
            Ok(Some(Err(error))) => {
                if error.delivery().is_unprocessed() {
                    ledger.reported_unprocessed(id);
                }
                error.kind().as_str()
            }
            Ok(None) | Err(_) => "cancelled",
        }
    }
}

async fn cancel_after<F: Future>(mut polls: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|cx| match polls.checked_sub(1) {
        Some(left) => {
            polls = left;
            future.as_mut().poll(cx).map(Some)
        }
        None => Poll::Ready(None),
    })
    .await
}
