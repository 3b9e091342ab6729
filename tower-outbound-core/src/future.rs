//! The future of every layer.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use http::{Request, Response};
use pin_project_lite::pin_project;
use sync_wrapper::SyncWrapper;

use crate::body::{HttpBody, RequestBody};
use crate::call::Call;
use crate::error::{BoxError, Error};
use crate::outcome::Ending;
use crate::phase::Phase;
use crate::policy::{Answer, Choice, Policy, Wait};
use crate::record::{Position, Purpose};
use crate::send::{self, Sent};
use crate::service::HttpService;
use crate::time::Moment;
use crate::watch::{Adapter, Watch};

pin_project! {
    /// The future of a [`PolicyService`](crate::kit::PolicyService). Dropping it cancels the call.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<P: Policy, F> {
        // Dropped before `layer`, which then judges what the drop proves.
        #[pin]
        step: Step<F>,
        layer: LayerCall,
        state: Option<P::State>,
    }
}

type Later<F> = SyncWrapper<Pin<Box<dyn Future<Output = Result<Sent<F>, Error>> + Send>>>;

pin_project! {
    #[project = StepProjection]
    enum Step<F> {
        Sent { #[pin] future: F },
        HeldBack { work: Later<F> },
        Failed { error: Option<Error> },
    }
}

/// One layer's part in a call, which is cancelled if this is dropped before the answer.
pub(crate) struct LayerCall {
    call: Option<Call>,
    adapter: Option<&'static Adapter>,
    watch: Option<Arc<dyn Watch>>,
}

impl LayerCall {
    #[inline]
    pub(crate) fn new(call: Call, adapter: Option<&'static Adapter>) -> Self {
        Self { call: Some(call), adapter, watch: None }
    }

    #[inline]
    pub(crate) fn call(&self) -> &Call {
        self.call.as_ref().expect("polled after completion")
    }

    #[inline(always)]
    fn send<S: HttpService>(
        &mut self,
        inner: &mut S,
        request: Request<RequestBody>,
    ) -> Step<S::Future> {
        match send::poll_ready(inner, &mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => {
                let sent = send::send(&mut self.call, inner, request);
                self.sent(sent)
            }
            Poll::Ready(Err(cause)) => {
                self.reject(Phase::Ready, send::inner_error(self.call(), self.adapter, cause))
            }
            Poll::Pending => {
                // The instance that is called must be the one that was made ready.
                let clone = inner.clone();
                self.hold_back(Phase::Ready, None, std::mem::replace(inner, clone), request)
            }
        }
    }

    #[inline(always)]
    fn sent<F>(&mut self, sent: Result<Sent<F>, Error>) -> Step<F> {
        match sent {
            Ok((future, watch)) => {
                self.watch = watch;
                Step::Sent { future }
            }
            Err(error) => Step::Failed { error: Some(error) },
        }
    }

    #[cold]
    fn hold_back<S: HttpService>(
        &self,
        phase: Phase,
        wait: Option<Wait>,
        inner: S,
        request: Request<RequestBody>,
    ) -> Step<S::Future> {
        send::hold_back(self.call(), phase);
        let work = send::send_later(self.call().clone(), wait, inner, request);
        Step::HeldBack { work: SyncWrapper::new(Box::pin(work)) }
    }

    #[cold]
    fn reject<F>(&self, phase: Phase, error: Error) -> Step<F> {
        let call = self.call();
        send::hold_back(call, phase);
        let ending = (call.at, Ending::Failed(error.kind()));
        call.end(call.lock(), ending, Some(&error), Moment::now());
        Step::Failed { error: Some(error) }
    }

    #[cold]
    fn failed(&mut self, cause: BoxError) -> Error {
        let is_wrapper = self.call().lock()[self.call().at].purpose == Purpose::Wrapper;
        match self.watch.take() {
            Some(watch) if !is_wrapper => watch.failed(cause),
            _ => send::inner_error(self.call(), self.adapter, cause),
        }
    }

    /// Makes `answer` this layer's result. From here on the response body ends its part.
    #[inline]
    fn conclude(&mut self, answer: &mut Answer) {
        let call = self.call.take().expect("polled after completion");
        let mut state = call.lock();
        match answer {
            Ok(response) => {
                let at = response.body().attempt.at;
                state.return_to(at, call.at);
                if let Some(completion) = state.completion(at) {
                    let error = state[at].error.clone();
                    call.end(state, completion, error.as_ref(), Moment::now());
                } else {
                    drop(state);
                }
                // tonic hides the body from its caller, but passes extensions on.
                if call.at == Position::TOP && call.is_grpc() {
                    let handle = response.body().handle();
                    response.extensions_mut().insert(handle);
                }
            }
            Err(error) => {
                call.end(
                    state,
                    (call.at, Ending::Failed(error.kind())),
                    Some(error),
                    Moment::now(),
                );
                call.refresh(error);
            }
        }
    }
}

impl Drop for LayerCall {
    #[inline]
    fn drop(&mut self) {
        if let Some(call) = &self.call {
            self.watch.iter().for_each(|watch| watch.dropped());
            call.end(call.lock(), (call.at, Ending::Cancelled), None, Moment::now());
        }
    }
}

impl<P: Policy, F> ResponseFuture<P, F> {
    #[inline(always)]
    pub(crate) fn new<S: HttpService<Future = F>>(
        mut layer: LayerCall,
        choice: Choice<P::State>,
        inner: &mut S,
        request: Request<RequestBody>,
    ) -> Self {
        match choice {
            Choice::Go(mut state) => {
                let entered = P::enter(&mut state, layer.call());
                let step = layer.send(inner, request);
                drop(entered);
                Self { step, layer, state: Some(state) }
            }
            Choice::Wait(state, phase, wait) => {
                let step = layer.hold_back(phase, Some(wait), inner.clone(), request);
                Self { step, layer, state: Some(state) }
            }
            Choice::Reject(phase, error) => {
                Self { step: layer.reject(phase, error), layer, state: None }
            }
        }
    }
}

impl<F, B, E> Step<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
    E: Into<BoxError> + 'static,
{
    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, layer: &mut LayerCall, cx: &mut Context<'_>) -> Poll<Answer> {
        loop {
            return Poll::Ready(match self.as_mut().project() {
                StepProjection::Failed { error } => {
                    Err(error.take().expect("polled after completion"))
                }
                _ if layer.call().is_ended() => {
                    self.set(Self::Failed { error: None });
                    layer.watch.take().iter().for_each(|watch| watch.dropped());
                    Err(layer.call().ended_error())
                }
                StepProjection::HeldBack { work } => {
                    let sent = ready!(work.get_mut().as_mut().poll(cx));
                    self.set(layer.sent(sent));
                    continue;
                }
                StepProjection::Sent { future } => {
                    let scope = send::OnBehalfOf::new(&mut layer.call);
                    let polled = send::watched(&layer.watch, true, || future.poll(cx));
                    drop(scope);
                    match ready!(polled) {
                        Ok(response) => {
                            let watch = layer.watch.take();
                            Ok(send::accept(layer.call(), watch, response))
                        }
                        Err(cause) => Err(layer.failed(cause.into())),
                    }
                }
            });
        }
    }
}

impl<P: Policy, F, B, E> Future for ResponseFuture<P, F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
    E: Into<BoxError> + 'static,
{
    type Output = Answer;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        let mut this = self.project();
        let entered = this.state.as_mut().map(|state| P::enter(state, this.layer.call()));
        let mut polled = this.step.as_mut().poll(this.layer, cx);
        drop(entered);
        let Poll::Ready(answer) = &mut polled else {
            this.layer.call().register(cx.waker());
            return Poll::Pending;
        };
        this.step.set(Step::Failed { error: None });
        let call = this.layer.call();
        if answer.is_err() {
            call.check_due();
        }
        // Whatever else came of it, a call that was cut short says so.
        if let Some(error) = call.failure() {
            *answer = Err(error);
        }
        if let Some(state) = this.state.take() {
            P::after(state, call, answer);
        }
        this.layer.conclude(answer);
        polled
    }
}

impl<P: Policy, F> fmt::Debug for ResponseFuture<P, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
