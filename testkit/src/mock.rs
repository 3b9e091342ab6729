use std::fmt;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tokio::sync::{mpsc, oneshot};
use tower::Service;

use crate::{BoxError, Reply, TestBody};

type Outcome = Result<Response<TestBody>, BoxError>;

/// An inner service that the test answers by hand.
pub fn mock<B>() -> (Mock<B>, MockHandle<B>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Mock(sender), MockHandle(receiver))
}

/// The service half of [`mock`].
pub struct Mock<B>(mpsc::UnboundedSender<Exchange<B>>);

/// The test's half of [`mock`].
#[derive(Debug)]
pub struct MockHandle<B>(mpsc::UnboundedReceiver<Exchange<B>>);

/// A request that waits for its answer.
#[derive(Debug)]
pub struct Exchange<B> {
    /// The request.
    pub request: Request<B>,
    answer: oneshot::Sender<Outcome>,
}

impl<B> Exchange<B> {
    /// Answers, and returns the request.
    pub fn reply(self, reply: Reply) -> Request<B> {
        _ = self.answer.send(
            reply
                .response
                .ok_or_else(|| std::io::Error::from(std::io::ErrorKind::ConnectionReset).into()),
        );
        self.request
    }

    /// Fails the call.
    pub fn fail(self, error: impl Into<BoxError>) {
        _ = self.answer.send(Err(error.into()));
    }
}

impl<B> MockHandle<B> {
    /// The next request.
    pub async fn next(&mut self) -> Exchange<B> {
        self.0.recv().await.expect("the service is still there")
    }

    /// How many requests have arrived and not been taken.
    pub fn pending(&self) -> usize {
        self.0.len()
    }
}

impl<B> Clone for Mock<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> fmt::Debug for Mock<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mock")
    }
}

impl<B> Service<Request<B>> for Mock<B> {
    type Response = Response<TestBody>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Outcome>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (answer, answered) = oneshot::channel();
        _ = self.0.send(Exchange { request, answer });
        Box::pin(async move { answered.await? })
    }
}
