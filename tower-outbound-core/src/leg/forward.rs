//! The future at the heart of every layer.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use castaway::cast;
use http::Response;
use pin_project_lite::pin_project;
use sync_wrapper::SyncWrapper;

use super::{Answer, Hold, Leg};
use crate::call::{Call, Duties, Ending};
use crate::service::is_our_body;
use crate::{BoxError, Error, HttpBody, ResponseBody};

/// What a layer does with a call that it does not send on at once.
#[derive(Debug)]
pub(super) struct Deferred(SyncWrapper<Pin<Box<dyn Future<Output = Answer> + Send>>>);

impl Deferred {
    pub(super) fn new(work: impl Future<Output = Answer> + Send + 'static) -> Self {
        Self(SyncWrapper::new(Box::pin(work)))
    }
}

pin_project! {
    /// Drives the inner service's future, and gives its result our types.
    pub struct Forward<F> {
        // Dropped before `hold`, which then judges what the drop proves.
        #[pin]
        step: Step<F>,
        // Absent if the layer directly below holds the call.
        hold: Option<Hold>,
        leg: Leg,
    }
}

pin_project! {
    #[project = StepProjection]
    enum Step<F> {
        Sent { #[pin] future: F },
        Deferred { work: Deferred },
        Done,
    }
}

impl<F> Forward<F> {
    #[inline(always)]
    pub(super) fn sent(leg: Leg, hold: Option<Hold>, future: F) -> Self {
        Self { step: Step::Sent { future }, hold, leg }
    }

    #[inline(always)]
    pub(super) fn deferred(leg: Leg, hold: Hold, work: Deferred) -> Self {
        Self { step: Step::Deferred { work }, hold: Some(hold), leg }
    }

    /// Runs `work`, which may panic, in such a way that a panic cancels the call of `answer`.
    pub fn guard<T>(&self, answer: &Answer, work: impl FnOnce() -> T) -> T {
        let hold = Hold::new(self.leg, Call::of_answer(answer).clone());
        let result = work();
        hold.release();
        result
    }

    /// Carries on with `work`, in place of the answer that [`poll_answer`](Self::poll_answer) gave.
    pub fn defer<W: Future<Output = Answer> + Send + 'static>(
        self: Pin<&mut Self>,
        answer: Answer,
        work: impl FnOnce(Call, Answer) -> W,
    ) {
        let (mut this, call) = (self.project(), Call::of_answer(&answer).clone());
        *this.hold = Some(Hold::new(*this.leg, call.clone()));
        this.step.set(Step::Deferred { work: Deferred::new(work(call, answer)) });
    }

    /// Makes `answer` this layer's result.
    #[inline(always)]
    pub fn conclude(&self, answer: &mut Answer) {
        let ends_call = self.leg.duties.contains(Duties::END);
        match answer {
            Ok(response) if ends_call => ResponseBody::let_end_call(response),
            Err(error) if self.leg.duties.contains(Duties::REPORT) => {
                conclude_failure(error, ends_call)
            }
            _ => {}
        }
    }
}

#[cold]
fn conclude_failure(error: &mut Error, ends_call: bool) {
    let call = error.0.call.take().expect("sent up with the error");
    if ends_call {
        call.finish(Ending::Failed(error.kind()));
    }
    call.refresh(error);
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
        if let Some(hold) = this.hold {
            return this.step.poll_held(hold, cx);
        }
        if is_our_body::<B>()
            && let StepProjection::Sent { future } = this.step.project()
            && let Ok(polled) = cast!(future.poll(cx), Poll<Answer>)
        {
            return polled;
        }
        unreachable!("only a layer of ours is left to hold a call")
    }
}

impl<F, B, E> Step<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
    E: Into<BoxError> + 'static,
{
    #[inline(never)]
    fn poll_held(mut self: Pin<&mut Self>, hold: &mut Hold, cx: &mut Context<'_>) -> Poll<Answer> {
        let error = match self.as_mut().project() {
            StepProjection::Done => panic!("polled after completion"),
            _ if !hold.before_poll() => {
                self.set(Self::Done);
                hold.abandon(Ending::Cancelled);
                hold.call().ended_error()
            }
            StepProjection::Sent { future } => {
                let polled = hold.poll(future, cx);
                if let Some((expiry, kind)) = hold.cap_hit(polled.is_ready(), cx) {
                    drop(polled);
                    self.set(Self::Done);
                    hold.abandon(Ending::Failed(kind));
                    hold.call().error(kind).with_timeout(expiry.length())
                } else {
                    match polled {
                        Poll::Pending => return hold.pending(cx),
                        Poll::Ready(Ok(response)) => {
                            self.set(Self::Done);
                            return Poll::Ready(Ok(hold.accept(response)));
                        }
                        Poll::Ready(Err(cause)) => hold.failed(cause),
                    }
                }
            }
            StepProjection::Deferred { work } => match hold.poll(work.0.get_mut().as_mut(), cx) {
                Poll::Pending => return hold.pending(cx),
                Poll::Ready(Ok(response)) => {
                    self.set(Self::Done);
                    return Poll::Ready(Ok(hold.accept(response)));
                }
                Poll::Ready(Err(error)) => {
                    self.set(Self::Done);
                    hold.abandon(Ending::Failed(error.kind()));
                    error
                }
            },
        };
        self.set(Self::Done);
        Poll::Ready(Err(hold.send_up(error)))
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
