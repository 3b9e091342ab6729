//! A future's hold on its call, and what it does with each outcome of a poll.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};

use castaway::cast;
use http::{Request, Response};

use super::Leg;
use super::send::Sending;
use crate::body::erase_download;
use crate::call::{Call, Duties, Ending, Expiry, Role, Scope};
use crate::{
    BoxError, Error, ErrorKind, HttpBody, HttpService, RequestBody, ResponseBody, transport,
};

/// Dropping it before it has an answer cancels what the layer began.
#[derive(Debug)]
pub(super) struct Hold {
    /// Absent while it is lent to a scope, and once it has gone up with the answer.
    call: Option<Call>,
    role: Role,
    duties: Duties,
    polled: bool,
    sending: Sending,
}

#[inline]
fn held(call: &Option<Call>) -> &Call {
    call.as_ref().expect("held until the answer")
}

impl Hold {
    /// Shares the record of `request`, and takes on the duties that were left with it.
    #[inline]
    pub(super) fn take(leg: Leg, request: &mut Request<RequestBody>) -> Self {
        let call = Call::of_mut(request);
        call.list_if_asked();
        call.reach(leg.role, Duties::NONE);
        let mut hold = Self::new(leg, call.clone());
        hold.polled = false;
        hold
    }

    /// A hold on a call that has been polled before.
    #[inline]
    pub(super) fn new(leg: Leg, call: Call) -> Self {
        let Leg { role, duties } = leg;
        Self { call: Some(call), role, duties, polled: true, sending: Sending::default() }
    }

    #[inline]
    pub(super) fn call(&self) -> &Call {
        held(&self.call)
    }

    /// Calls `inner`, which is ready.
    #[inline(always)]
    pub(super) fn send<S: HttpService>(
        &mut self,
        inner: &mut S,
        mut request: Request<RequestBody>,
    ) -> S::Future {
        self.sending.begin::<S>(held(&self.call), &mut request);
        let _scope = Scope::enter(&mut self.call);
        inner.call(request)
    }

    /// Whether the call goes on, so that there is any point in polling.
    #[inline]
    pub(super) fn before_poll(&mut self) -> bool {
        if self.duties.contains(Duties::WAKE) && !mem::replace(&mut self.polled, true) {
            self.call().obey_scope();
        }
        !self.call().is_over()
    }

    /// Polls `future` with the call in scope: for the connector, and for a user's layer that sends a
    /// copy of the request or makes a call of its own.
    #[inline(always)]
    pub(super) fn poll<F: Future + ?Sized>(
        &mut self,
        future: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<F::Output> {
        let _scope = Scope::enter(&mut self.call);
        future.poll(cx)
    }

    /// The cap that the send has hit, as of the poll that just ended.
    #[inline]
    pub(super) fn cap_hit(
        &mut self,
        is_ready: bool,
        cx: &mut Context<'_>,
    ) -> Option<(Expiry, ErrorKind)> {
        if !self.is_innermost() {
            return None;
        }
        self.sending.after_poll(held(&self.call), is_ready, cx)
    }

    #[inline]
    pub(super) fn pending<T>(&self, cx: &mut Context<'_>) -> Poll<T> {
        if self.duties.contains(Duties::WAKE) {
            self.call().wake_on_expiry(cx.waker());
        }
        Poll::Pending
    }

    /// Sends the call up with `response`, whose body moves into the record unless it is there.
    #[inline(always)]
    pub(super) fn accept<B: HttpBody>(
        &mut self,
        mut response: Response<B>,
    ) -> Response<ResponseBody> {
        if cast!(response.body(), &ResponseBody).is_ok_and(|body| body.call().is(self.call())) {
            self.call = None;
            return cast!(response, Response<ResponseBody>).unwrap_or_else(|_| unreachable!());
        }
        self.sending.answered(held(&self.call), &mut response);
        let (status, version) = (response.status(), response.version());
        response.map(|body| {
            let body = erase_download(body);
            self.call.take().expect("held until the answer").answer(status, version, body)
        })
    }

    /// Our error for `cause`, that of the inner service.
    #[cold]
    pub(super) fn failed<E: Into<BoxError> + 'static>(&mut self, cause: E) -> Error {
        let call = held(&self.call);
        if !self.is_innermost() {
            return cast!(cause, Error).unwrap_or_else(|e| transport::layer_error(call, e.into()));
        }
        let mut error = self.sending.failed(call, cause.into());
        call.close_exchange(Ending::Failed(error.kind()));
        call.refresh(&mut error);
        error
    }

    /// Sends the call up with `error`.
    pub(super) fn send_up(&mut self, error: Error) -> Error {
        self.sending = Sending::default();
        error.with_call(self.call.take())
    }

    /// Lets go of a call whose answer someone else has.
    pub(super) fn release(mut self) {
        self.call = None;
    }

    /// Whether the exchange is this layer's to close: no layer below it shares the record.
    #[inline]
    fn is_innermost(&self) -> bool {
        self.sending.is_edge() || self.call().is_innermost(self.role)
    }

    /// Closes the books on a send that will not be answered. Its future must be gone.
    #[cold]
    pub(super) fn abandon(&mut self, ending: Ending) {
        if self.is_innermost() {
            self.sending.abandoned(held(&self.call));
            self.call().close_exchange(ending);
        }
    }

    #[cold]
    fn cancel(&mut self) {
        self.abandon(Ending::Cancelled);
        if self.duties.contains(Duties::CANCEL) {
            self.call().finish(Ending::Cancelled);
        }
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        if self.call.is_some() {
            self.cancel();
        }
    }
}
