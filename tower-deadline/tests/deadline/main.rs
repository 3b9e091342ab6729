//! The deadline layer alone, over a mock and over real hyper.

mod body;
mod inherit;
mod phases;
mod propagation;

use std::time::Duration;

use http::{Request, Response};
use testkit::{Mock, MockHandle, TestBody, mock};
use tokio::time::Instant;
use tower::{Layer, Service};
use tower_deadline::{DeadlineLayer, DeadlineService, Error, RequestBody, ResponseBody};

const API: &str = "http://api.test";

fn mocked(layer: DeadlineLayer) -> (DeadlineService<Mock<RequestBody>>, MockHandle<RequestBody>) {
    let (service, handle) = mock();
    (layer.layer(service), handle)
}

/// The error of a whole call, body included, and when it came.
async fn failure<S>(service: &mut S, request: Request<TestBody>) -> (Error, Duration)
where
    S: Service<Request<TestBody>, Response = Response<ResponseBody>, Error = Error>,
{
    let began = Instant::now();
    let call = async { testkit::read(service.call(request).await?).await };
    (call.await.expect_err("a failure"), began.elapsed())
}
