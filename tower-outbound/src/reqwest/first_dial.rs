//! Proof that a request never left, over a client that follows redirects.
//!
//! reqwest reports a connect error for a POST that was handled, if the redirect after it fails. But
//! a dial that begins in an attempt's very first poll is for its first request. If the attempt is
//! still waiting for that dial when it comes to nothing, nothing was sent.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use tower_layer::Layer;
use tower_outbound_connect::internal::{DialTimeout, Sending};
use tower_outbound_core::BoxError;
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{Moment, Timer};
use tower_service::Service;

scoped_tls::scoped_thread_local!(static IN_FIRST_POLL: ());

pub(super) async fn watch<F: Future>(attempt: F) -> F::Output {
    let (mut attempt, mut first) = (pin!(attempt), true);
    poll_fn(|cx| {
        let mut poll = || attempt.as_mut().poll(cx);
        if std::mem::take(&mut first) { IN_FIRST_POLL.set(&(), poll) } else { poll() }
    })
    .await
}

#[derive(Clone)]
pub(super) struct FirstDialLayer;

impl<S> Layer<S> for FirstDialLayer {
    type Service = FirstDial<S>;

    fn layer(&self, connector: S) -> FirstDial<S> {
        FirstDial(Arc::new(Mutex::new(connector)))
    }
}

/// One pointer, since the connector is cloned twice for every request and reqwest's is boxed.
#[derive(Clone)]
pub(super) struct FirstDial<S>(Arc<Mutex<S>>);

impl<S, T: Send + 'static> Service<T> for FirstDial<S>
where
    S: Service<T, Future: Send, Error = BoxError> + Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: T) -> Self::Future {
        let sending = Sending::current();
        let cap = sending.as_ref().and_then(|it| it.attempt().guard::<DialTimeout>(|_| true));
        let ends = cap.map(|cap| Moment::now() + cap.0);
        let mut waiting = sending.filter(|_| IN_FIRST_POLL.is_set()).map(Sending::dialling);
        let (mut connector, mut timer) = (self.0.lock().clone(), Timer::default());
        let mut dial = Box::pin(async move {
            poll_fn(|cx| connector.poll_ready(cx)).await?;
            connector.call(target).await
        });
        Box::pin(poll_fn(move |cx| {
            waiting.take_if(|waiting| !waiting.is_still_waiting());
            let result = match dial.as_mut().poll(cx) {
                Poll::Ready(result) => result,
                Poll::Pending if ends.is_some_and(|at| timer.poll_until(at, cx).is_ready()) => {
                    Err(io::Error::from(io::ErrorKind::TimedOut).into())
                }
                Poll::Pending => return Poll::Pending,
            };
            waiting.take().filter(|_| result.is_ok()).into_iter().for_each(|it| it.connected(None));
            Poll::Ready(result)
        }))
    }
}
