//! One layer's part in a call: joining the record, calling the inner service, and passing the
//! result back. Every layer's future is a [`Forward`] plus its own decisions.

mod forward;
mod send;

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use http::{Request, Response};

pub use forward::Forward;
use send::Sending;

use crate::call::{Call, Ending, Role};
use crate::time::Moment;
use crate::{Error, HttpService, Phase, RequestBody, ResponseBody, transport};

/// What every layer's future resolves to.
pub type Answer = Result<Response<ResponseBody>, Error>;

/// One layer's hold on a call. Dropping it before it has an answer cancels what the layer began.
#[derive(Debug)]
pub struct Leg {
    call: Call,
    role: Role,
    /// This layer made the record, so its result ends the call.
    owner: bool,
    concluded: bool,
    sending: Option<Sending>,
}

impl Leg {
    /// Joins the record that `request` carries, or gives it one.
    #[inline]
    pub fn join(request: &mut Request<RequestBody>, role: Role) -> Self {
        let (call, owner) = Call::join(request, role);
        Self::new(call, role, owner)
    }

    /// Begins an attempt of `call` in a record of its own.
    pub fn attempt(call: &Call, request: &mut Request<RequestBody>) -> Self {
        Self::new(call.open_attempt(request), Role::Retry, true)
    }

    /// Begins an attempt of `call` beside the one in progress.
    pub fn hedge(call: &Call, request: &mut Request<RequestBody>) -> Self {
        Self::new(call.open_hedge(request), Role::Retry, true)
    }

    #[inline]
    fn new(call: Call, role: Role, owner: bool) -> Self {
        Self { call, role, owner, concluded: false, sending: None }
    }

    /// The call.
    #[inline]
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// A second hold, for the part of this layer's work that is [deferred](Self::defer).
    pub fn share(&self) -> Self {
        Self::new(self.call.clone(), self.role, false)
    }

    /// Sends `request` to `inner`: now if it is ready, else once it is.
    ///
    /// An instance that is not ready moves into the future and leaves a clone behind, so the one
    /// that is called is the one that was made ready.
    #[inline(always)]
    pub fn forward<S: HttpService>(
        self,
        inner: &mut S,
        request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        match inner.poll_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => self.send(inner, request),
            readiness => self.forward_later(inner, request, readiness),
        }
    }

    #[cold]
    fn forward_later<S: HttpService>(
        self,
        inner: &mut S,
        request: Request<RequestBody>,
        readiness: Poll<Result<(), S::Error>>,
    ) -> Forward<S::Future> {
        let mut service = std::mem::replace(inner, inner.clone());
        self.call.wait(Phase::Ready);
        if let Poll::Ready(Err(cause)) = readiness {
            let error = transport::unready_error(&self.call, cause.into());
            return self.reject(error);
        }
        let leg = self.share();
        self.defer(async move {
            let ready = poll_fn(|cx| service.poll_ready(cx).map_err(Into::into)).await;
            ready.map_err(|cause| transport::unready_error(&leg.call, cause))?;
            leg.call.resume()?;
            leg.send(&mut service, request).await
        })
    }

    #[inline(always)]
    fn send<S: HttpService>(
        mut self,
        inner: &mut S,
        mut request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        let sending = Sending::prepare::<S>(&self.call, &mut request);
        // Only the transport and the layer that made the record need a scope of their own.
        let future = if sending.is_edge() || self.owner {
            self.call.scope(|| inner.call(request))
        } else {
            inner.call(request)
        };
        self.sending = Some(sending);
        Forward::sent(self, future)
    }

    /// Answers with whatever `work` comes to: the path of a call that has to wait.
    pub fn defer<F>(self, work: impl Future<Output = Answer> + Send + 'static) -> Forward<F> {
        Forward::deferred(self, Box::pin(work))
    }

    /// Fails without calling the inner service.
    pub fn reject<F>(self, error: Error) -> Forward<F> {
        Forward::rejected(self, error)
    }

    /// Fails a call whose time was up before it began.
    pub fn reject_expired<F>(self, now: Moment) -> Forward<F> {
        self.call.wait(Phase::Ready);
        self.call.expire_if_due(now);
        let error = self.call.ended_error();
        self.reject(error)
    }

    /// Whether the exchange is this layer's to close: no layer below it shares the record.
    #[inline]
    fn is_innermost(&self) -> bool {
        self.sending.as_ref().is_some_and(Sending::is_edge) || self.call.is_innermost(self.role)
    }

    /// Closes the books on a send that will not be answered. Its future must be gone.
    #[cold]
    fn abandon(&mut self, ending: Ending) {
        if self.is_innermost() {
            if let Some(sending) = &mut self.sending {
                sending.abandoned(&self.call);
            }
            self.call.close_exchange(ending);
        }
        self.sending = None;
    }
}

impl Drop for Leg {
    #[inline]
    fn drop(&mut self) {
        if !self.concluded {
            self.abandon(Ending::Cancelled);
            if self.owner {
                self.call.finish(Ending::Cancelled);
            }
        }
    }
}
