//! The retry layer alone, over a mock and over real hyper.

mod bodies;
mod budget;
mod eligibility;
mod head;
mod hedging;
mod transport;
mod waiting;

use http::{Request, Response};
use hyper_util::client::legacy::Client;
use testkit::{Dialer, Reply, TestBody, Upstream, hyper_client};
use tower::{Layer, Service};
use tower_idempotent_retry::{
    CallReport, Error, IdempotentRetry, IdempotentRetryLayer, RequestBody, ResponseBody, StopReason,
};

const API: &str = "http://api.test";

fn client(
    layer: &IdempotentRetryLayer,
    upstream: &Upstream,
) -> IdempotentRetry<Client<Dialer, RequestBody>> {
    layer.layer(hyper_client(Dialer::new(upstream)))
}

/// Answers with each status in turn, and from then on with the last.
fn statuses(statuses: &'static [u16]) -> Upstream {
    Upstream::new(|seen| Reply::status(statuses[seen.index.min(statuses.len() - 1)]).text("body"))
}

/// The report of a call, whether it was answered or failed.
async fn report<S>(service: &mut S, request: Request<TestBody>) -> CallReport
where
    S: Service<Request<TestBody>, Response = Response<ResponseBody>, Error = Error>,
{
    service
        .call(request)
        .await
        .map_or_else(|error| error.report().clone(), |response| response.body().report())
}

fn outcome(report: CallReport) -> (u32, StopReason) {
    (report.attempts(), report.stop_reason().unwrap())
}
