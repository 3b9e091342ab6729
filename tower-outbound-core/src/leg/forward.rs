//! The future at the heart of every layer.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Response;
use pin_project_lite::pin_project;
use sync_wrapper::SyncWrapper;

use super::{Answer, Leg};
use crate::body::erase;
use crate::call::{Call, Ending, Expiry};
use crate::service::downcast;
use crate::{BoxError, Error, ErrorKind, HttpBody, ResponseBody, transport};

type Deferred = Pin<Box<dyn Future<Output = Answer> + Send>>;

pin_project! {
    /// Drives the inner service's future, and gives its result our types.
    pub struct Forward<F> {
        // Dropped before `leg`, which then judges what the drop proves.
        #[pin]
        step: Step<F>,
        leg: Leg,
    }
}

pin_project! {
    #[project = StepProjection]
    enum Step<F> {
        Sent { #[pin] future: F },
        Deferred { work: SyncWrapper<Deferred> },
        Rejected { error: Option<Error> },
        Done,
    }
}

impl<F> Forward<F> {
    #[inline]
    pub(super) fn sent(leg: Leg, future: F) -> Self {
        Self { step: Step::Sent { future }, leg }
    }

    pub(super) fn deferred(leg: Leg, work: Deferred) -> Self {
        Self { step: Step::Deferred { work: SyncWrapper::new(work) }, leg }
    }

    pub(super) fn rejected(leg: Leg, error: Error) -> Self {
        Self { step: Step::Rejected { error: Some(error) }, leg }
    }

    /// The call.
    #[inline]
    pub fn call(&self) -> &Call {
        &self.leg.call
    }

    /// Carries on with `work`, in place of the answer that [`poll_answer`](Self::poll_answer) gave.
    pub fn defer(self: Pin<&mut Self>, work: impl Future<Output = Answer> + Send + 'static) {
        self.project().step.set(Step::Deferred { work: SyncWrapper::new(Box::pin(work)) });
    }

    /// Makes `answer` this layer's result.
    #[inline(always)]
    pub fn conclude(self: Pin<&mut Self>, mut answer: Answer) -> Answer {
        let leg = self.project().leg;
        leg.concluded = true;
        match &mut answer {
            Ok(response) if leg.owner => {
                response.body_mut().set_ends_call();
                // tonic hides the body from its caller, but passes extensions on.
                if leg.call.is_grpc() {
                    response.extensions_mut().insert(leg.call.handle());
                }
            }
            Ok(_) => {}
            Err(error) => {
                if leg.owner {
                    leg.call.finish(Ending::Failed(error.kind()));
                }
                leg.call.refresh(error);
            }
        }
        answer
    }
}

impl<F, B, E> Forward<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
    E: Into<BoxError> + 'static,
{
    /// Polls for the inner service's answer, without yet making it this layer's result.
    #[inline(always)]
    pub fn poll_answer(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        let this = self.project();
        let (mut step, leg) = (this.step, this.leg);
        if leg.call.is_over() {
            step.set(Step::Done);
            leg.abandon(Ending::Cancelled);
            return Poll::Ready(Err(leg.call.ended_error()));
        }
        let answer = match step.as_mut().project() {
            StepProjection::Sent { future } => match ready!(leg.poll_sent(future, cx)) {
                Ok(Ok(response)) => Ok(leg.accept(response)),
                Ok(Err(cause)) => Err(leg.failed(cause)),
                Err((expiry, kind)) => {
                    step.set(Step::Done);
                    leg.abandon(Ending::Failed(kind));
                    Err(leg.call.error(kind).with_timeout(expiry.length()))
                }
            },
            StepProjection::Deferred { work } => {
                ready!(work.get_mut().as_mut().poll(cx)).map(|response| leg.accept(response))
            }
            StepProjection::Rejected { error } => Err(error.take().expect("set until `Done`")),
            StepProjection::Done => panic!("polled after completion"),
        };
        step.set(Step::Done);
        leg.sending = None;
        Poll::Ready(answer)
    }
}

impl Leg {
    /// The inner future's output, or the cap that it hit.
    #[inline(always)]
    fn poll_sent<F: Future>(
        &mut self,
        future: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<F::Output, (Expiry, ErrorKind)>> {
        let innermost = self.is_innermost();
        let (call, sending) = (&self.call, self.sending.as_mut().expect("set when sent"));
        let scoped = sending.is_edge() || self.owner;
        let polled = if scoped { call.scope(|| future.poll(cx)) } else { future.poll(cx) };
        if !innermost {
            return polled.map(Ok);
        }
        sending.after_poll(call);
        match polled {
            Poll::Ready(output) => Poll::Ready(sending.overdue(call).map_or(Ok(output), Err)),
            Poll::Pending => sending.poll_cap(call, cx).map(Err),
        }
    }

    #[inline(always)]
    fn accept<B: HttpBody>(&mut self, response: Response<B>) -> Response<ResponseBody> {
        match downcast::<Response<ResponseBody>, _>(response) {
            Ok(response) if response.body().belongs_to(&self.call) => response,
            Ok(response) => self.adopt(response),
            Err(response) => self.adopt(response),
        }
    }

    /// Moves a body that is not yet this call's into its record.
    #[inline]
    fn adopt<B: HttpBody>(&mut self, response: Response<B>) -> Response<ResponseBody> {
        let (mut head, body) = response.into_parts();
        if let Some(sending) = &mut self.sending {
            sending.answered(&self.call, &mut head);
        }
        let body = self.call.answer(&head, erase(body, usize::MAX));
        Response::from_parts(head, body)
    }

    #[cold]
    fn failed<E: Into<BoxError> + 'static>(&mut self, cause: E) -> Error {
        let innermost = self.is_innermost();
        let Some(sending) = self.sending.as_mut().filter(|_| innermost) else {
            return downcast(cause)
                .unwrap_or_else(|e| transport::layer_error(&self.call, e.into()));
        };
        let mut error = sending.failed(&self.call, cause.into());
        self.call.close_exchange(Ending::Failed(error.kind()));
        self.call.refresh(&mut error);
        error
    }
}

impl<F, B, E> Future for Forward<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
    E: Into<BoxError> + 'static,
{
    type Output = Answer;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        let answer = ready!(self.as_mut().poll_answer(cx));
        Poll::Ready(self.conclude(answer))
    }
}

impl<F> fmt::Debug for Forward<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.leg.call.fmt(f)
    }
}
