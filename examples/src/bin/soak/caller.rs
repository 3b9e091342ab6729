//! One call, made and checked.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use fastrand::Rng;
use http::Version;
use http_body_util::BodyExt;
use testkit::{Dialer, RequestExt, Upstream, full, ms, request, streaming, tls};
use tower_outbound::retry::Hedge;
use tower_outbound::{Client, Error, Timeout};

use crate::ledger::{Ledger, Promise, is_plain_post, payload};

pub(crate) const MAX_LIMIT: usize = 16;

/// How late a busy machine may run a timer.
const SCHEDULING_SLACK: Duration = Duration::from_secs(1);

/// A server, and the client that calls it.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) upstream: Upstream,
    pub(crate) dialer: Dialer,
    pub(crate) client: Client,
    version: Version,
}

impl Target {
    pub(crate) fn new(upstream: Upstream, version: Version, rng: &mut Rng) -> Self {
        use tower_outbound::limit::Fairness::{Fair, Unfair};
        let dialer = Dialer::new(&upstream);
        let client = Client::builder()
            .limit(|it| {
                it.limit(MAX_LIMIT)
                    .fairness(if rng.bool() { Fair } else { Unfair })
                    .idle_timeout(ms(200))
                    .max_age(ms(1500))
            })
            .retry(|it| {
                it.backoff(ms(1), ms(8)).buffer_responses(if rng.bool() { 10_000 } else { 0 })
            })
            .retry(|it| if rng.bool() { it.hedge(Hedge::after(ms(10)).keyed(true)) } else { it })
            .deadline(|it| if rng.bool() { it.attempt_timeout(ms(100)) } else { it })
            .build_with_connector(tls::connector(dialer.clone()));
        Self { upstream, dialer, client, version }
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
        let url = self.upstream.url(&format!("/{id}"));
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
            let response = self.client.send(request.with(Timeout::total(deadline))).await?;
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
