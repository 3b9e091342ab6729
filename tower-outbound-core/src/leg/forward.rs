//! The future at the heart of every layer.

use std::fmt;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};

use castaway::cast;
use http::Response;
use pin_project_lite::pin_project;
use sync_wrapper::SyncWrapper;

use super::{Answer, Leg, Sending, call_of, held};
use crate::body::erase_download;
use crate::call::{Call, Ending, Expiry};
use crate::service::is_our_body;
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

    /// The call, until the answer, of a future made by [`Leg::send`].
    pub fn call(&self) -> &Call {
        self.leg.call()
    }

    /// Holds the call of `answer` again, so that it is cancelled if this future is dropped.
    pub fn hold(self: Pin<&mut Self>, answer: &Answer) {
        self.project().leg.call.get_or_insert_with(|| call_of(answer).clone());
    }

    /// Carries on with `work`, in place of the answer that [`poll_answer`](Self::poll_answer) gave.
    pub fn defer<W: Future<Output = Answer> + Send + 'static>(
        mut self: Pin<&mut Self>,
        answer: Answer,
        work: impl FnOnce(Call, Answer) -> W,
    ) {
        self.as_mut().hold(&answer);
        let work = SyncWrapper::new(Box::pin(work(self.call().clone(), answer)) as Deferred);
        self.project().step.set(Step::Deferred { work });
    }

    /// Makes `answer` this layer's result.
    #[inline(always)]
    pub fn conclude(self: Pin<&mut Self>, answer: &mut Answer) {
        let leg = self.project().leg;
        leg.call = None;
        match answer {
            Ok(response) if leg.owner => ResponseBody::let_end_call(response),
            Err(error) if leg.outermost => leg.conclude_failure(error),
            _ => {}
        }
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
    pub fn poll_answer(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        let this = self.as_mut().project();
        if is_our_body::<B>()
            && this.leg.call.is_none()
            && let StepProjection::Sent { future } = this.step.project()
        {
            return cast!(future.poll(cx), Poll<Answer>)
                .unwrap_or_else(|_| unreachable!("a call is passed only to a layer of ours"));
        }
        self.poll_held(cx)
    }

    #[inline(never)]
    fn poll_held(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        let this = self.project();
        let (mut step, leg) = (this.step, this.leg);
        let call = leg.call.as_ref().expect("polled after completion");
        if leg.duties.wake && !mem::replace(&mut leg.polled, true) {
            call.obey_scope();
        }
        let error = if call.is_over() {
            step.set(Step::Done);
            leg.abandon(Ending::Cancelled);
            leg.call().ended_error()
        } else {
            match step.as_mut().project() {
                StepProjection::Sent { future } => {
                    let scope = leg.scope();
                    let polled = future.poll(cx);
                    drop(scope);
                    match (leg.cap_hit(polled.is_ready(), cx), polled) {
                        (None, Poll::Pending) => return leg.pending(cx),
                        (None, Poll::Ready(Ok(response))) => {
                            step.set(Step::Done);
                            return Poll::Ready(Ok(leg.accept(response)));
                        }
                        (None, Poll::Ready(Err(cause))) => leg.failed(cause),
                        (Some((expiry, kind)), late) => {
                            drop(late);
                            step.set(Step::Done);
                            leg.abandon(Ending::Failed(kind));
                            leg.call().error(kind).with_timeout(expiry.length())
                        }
                    }
                }
                StepProjection::Deferred { work } => match work.get_mut().as_mut().poll(cx) {
                    Poll::Pending => return leg.pending(cx),
                    Poll::Ready(Ok(response)) => {
                        step.set(Step::Done);
                        return Poll::Ready(Ok(leg.accept(response)));
                    }
                    Poll::Ready(Err(error)) => error,
                },
                StepProjection::Rejected { error } => error.take().expect("set until `Done`"),
                StepProjection::Done => unreachable!("the call went with the answer"),
            }
        };
        step.set(Step::Done);
        leg.sending = Sending::default();
        Poll::Ready(Err(error.with_call(leg.call.take())))
    }
}

impl Leg {
    /// The cap that the send has hit, as of the poll that just ended.
    #[inline]
    fn cap_hit(&mut self, is_ready: bool, cx: &mut Context<'_>) -> Option<(Expiry, ErrorKind)> {
        if !self.is_innermost() {
            return None;
        }
        self.sending.after_poll(held(&self.call), is_ready, cx)
    }

    #[inline]
    fn pending(&self, cx: &mut Context<'_>) -> Poll<Answer> {
        if self.duties.wake {
            self.call().wake_on_expiry(cx.waker());
        }
        Poll::Pending
    }

    /// Sends the call up with `response`, whose body moves into the record unless it is there.
    #[inline(always)]
    fn accept<B: HttpBody>(&mut self, mut response: Response<B>) -> Response<ResponseBody> {
        if cast!(response.body(), &ResponseBody).is_ok_and(|body| body.call().is(self.call())) {
            self.call = None;
            return cast!(response, Response<ResponseBody>).unwrap_or_else(|_| unreachable!());
        }
        self.sending.answered(held(&self.call), &mut response);
        let (status, version) = (response.status(), response.version());
        response.map(|body| {
            let body = erase_download(body);
            self.call.take().expect("held until now").answer(status, version, body)
        })
    }

    #[cold]
    fn failed<E: Into<BoxError> + 'static>(&mut self, cause: E) -> Error {
        let call = held(&self.call);
        if !self.is_innermost() {
            return cast!(cause, Error).unwrap_or_else(|e| transport::layer_error(call, e.into()));
        }
        let mut error = self.sending.failed(call, cause.into());
        call.close_exchange(Ending::Failed(error.kind()));
        call.refresh(&mut error);
        error
    }

    #[cold]
    fn conclude_failure(&self, error: &mut Error) {
        let call = error.0.call.take().expect("sent up with the error");
        if self.owner {
            call.finish(Ending::Failed(error.kind()));
        }
        call.refresh(error);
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
        let mut polled = self.as_mut().poll_answer(cx);
        if let Poll::Ready(answer) = &mut polled {
            self.conclude(answer);
        }
        polled
    }
}

impl<F> fmt::Debug for Forward<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Forward").field("role", &self.leg.role).finish_non_exhaustive()
    }
}
