//! Proof that a request never left, over a client that follows redirects.
//!
//! reqwest reports a connect error for a POST that was handled, if the redirect after it fails. But
//! a dial that begins in an attempt's very first poll is for its first request. If the attempt is
//! still waiting for that dial when it comes to nothing, nothing was sent.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use tower_layer::Layer;
use tower_outbound_core::internal::{Call, Spare};
use tower_service::Service;

scoped_tls::scoped_thread_local!(static IN_FIRST_POLL: Call);

pub(super) async fn watch<F: Future>(call: &Call, attempt: F) -> F::Output {
    let (mut attempt, mut first) = (pin!(attempt), true);
    poll_fn(|cx| {
        let mut poll = || attempt.as_mut().poll(cx);
        if std::mem::take(&mut first) { IN_FIRST_POLL.set(call, poll) } else { poll() }
    })
    .await
}

#[derive(Clone)]
pub(super) struct FirstDialLayer;

impl<S> Layer<S> for FirstDialLayer {
    type Service = FirstDial<S>;

    fn layer(&self, connector: S) -> FirstDial<S> {
        FirstDial(Arc::new(Spare::new(connector)))
    }
}

/// One pointer, since the connector is cloned twice for every request and reqwest's is boxed.
#[derive(Clone)]
pub(super) struct FirstDial<S>(Arc<Spare<S>>);

/// The call that waits for a dial, to be told if the dial is dropped without a connection.
struct Waiting(Option<Call>);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.iter().for_each(Call::dial_unfinished);
    }
}

impl<S, T: Send + 'static> Service<T> for FirstDial<S>
where
    S: Service<T, Future: Send, Error: Send> + Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: T) -> Self::Future {
        let mut waiting = Waiting(IN_FIRST_POLL.is_set().then(|| IN_FIRST_POLL.with(Call::clone)));
        let mut connector = self.0.get();
        let mut dial = Box::pin(async move {
            poll_fn(|cx| connector.poll_ready(cx)).await?;
            connector.call(target).await
        });
        Box::pin(poll_fn(move |cx| {
            let waiting = &mut waiting;
            // Polled elsewhere, it has moved to the background: the call took a pooled connection.
            waiting.0.take_if(|call| Call::in_transport().is_none_or(|current| !current.is(call)));
            let polled = dial.as_mut().poll(cx);
            match &polled {
                Poll::Ready(Ok(_)) => waiting.0 = None,
                Poll::Ready(Err(_)) => waiting.0.take().iter().for_each(Call::dial_unfinished),
                Poll::Pending => {}
            }
            polled
        }))
    }
}
