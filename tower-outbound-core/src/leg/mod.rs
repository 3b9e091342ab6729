//! One layer's part in a call: joining the record, calling the inner service, and passing the
//! result back. Every layer's future is a [`Forward`] plus its own decisions.
//!
//! Of layers that lie directly on each other, only the innermost holds the call while it waits. The
//! others pass their handle and their [`Duties`] down with the request, and get the call back with
//! the answer. Until then the record has one owner, and is written without a lock.

mod forward;
mod next;
mod send;

use std::future::poll_fn;
use std::mem;
use std::task::{Context, Poll, Waker};

use http::{Request, Response};

pub use forward::Forward;
pub use next::Next;
use send::Sending;

use crate::call::{Call, Ending, Role, Scope};
use crate::service::is_our_body;
use crate::site::Sites;
use crate::time::Moment;
use crate::{Error, HttpService, Phase, RequestBody, ResponseBody, transport};

/// What every layer's future resolves to.
pub type Answer = Result<Response<ResponseBody>, Error>;

/// The call that an answer from [`Forward::poll_answer`] belongs to.
#[inline]
pub fn call_of(answer: &Answer) -> &Call {
    match answer {
        Ok(response) => response.body().call(),
        Err(error) => error.0.call.as_ref().expect("kept until the answer is concluded"),
    }
}

/// What the leg that holds a call does for itself and for the legs that passed the call on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Duties {
    /// Cancel the call if the future is dropped.
    cancel: bool,
    /// Wake the task if the call expires.
    wake: bool,
    /// List the call, so that it can be found while nobody polls it.
    enlist: bool,
}

/// One layer's part in a call. Dropping it before it has an answer cancels what the layer began.
#[derive(Debug)]
pub struct Leg {
    /// Absent once it has gone down with the request, or up with the answer.
    call: Option<Call>,
    role: Role,
    duties: Duties,
    /// This layer made the record, so its result ends the call.
    owner: bool,
    /// No layer above waits to get the call back.
    outermost: bool,
    polled: bool,
    sending: Sending,
}

impl Leg {
    /// Takes the record out of `request`, or makes one.
    #[inline(always)]
    pub fn join(request: &mut Request<RequestBody>, role: Role, sites: &Sites) -> Self {
        let mut leg = match request.body_mut().take_passed() {
            Some((call, duties)) => {
                call.admit(role);
                let mut leg = Self::new(call, role, false);
                (leg.duties, leg.outermost) = (duties, false);
                leg
            }
            None => {
                let (call, owner) = Call::join(request, role, sites);
                Self::new(call, role, owner)
            }
        };
        leg.duties.wake |= role == Role::Deadline;
        leg.duties.enlist |= role <= Role::Deadline;
        leg
    }

    /// Begins an attempt of `call` in a record of its own.
    pub fn attempt(call: &Call, request: &Request<RequestBody>) -> Self {
        Self::new(call.open_attempt(request), Role::Retry, true)
    }

    /// Begins an attempt of `call` beside the one in progress.
    pub fn hedge(call: &Call, request: &Request<RequestBody>) -> Self {
        Self::new(call.open_hedge(request), Role::Retry, true)
    }

    #[inline]
    fn new(call: Call, role: Role, owner: bool) -> Self {
        Self {
            call: Some(call),
            role,
            duties: Duties { cancel: owner, ..Duties::default() },
            owner,
            outermost: true,
            polled: false,
            sending: Sending::default(),
        }
    }

    /// The call.
    #[inline]
    pub fn call(&self) -> &Call {
        held(&self.call)
    }

    /// The call, for what a layer sets before it sends the request on.
    #[inline]
    pub fn call_mut(&mut self) -> &mut Call {
        self.call.as_mut().expect("this leg holds the call")
    }

    /// The call, from a second leg that will not send the request itself.
    pub fn into_call(mut self) -> Call {
        self.call.take().expect("this leg holds the call")
    }

    /// Has the call listed, so that [`Call::introduce_all`] finds it.
    #[inline]
    pub fn enlist(&mut self) {
        self.duties.enlist = true;
    }

    /// Makes this the leg that holds the call, which shares the record from here on.
    #[inline]
    pub fn hold(&mut self, request: &mut Request<RequestBody>) {
        if mem::take(&mut self.duties.enlist) {
            self.call_mut().enlist();
        }
        request.body_mut().link(self.call());
    }

    /// Sends `request` on, and with it the call if the next service is one of our layers.
    #[inline(always)]
    pub fn forward<S: HttpService>(
        mut self,
        next: &mut Next<S>,
        mut request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        if !is_our_body::<S::Body>() {
            return self.send(&mut next.service, request);
        }
        if !next.is_adjacent {
            return self.send_through_other_layer(&mut next.service, request);
        }
        request.body_mut().pass(self.call.take(), self.duties);
        self.duties.enlist = false;
        Forward::sent(self, next.service.call(request))
    }

    #[inline(never)]
    fn send_through_other_layer<S: HttpService>(
        self,
        inner: &mut S,
        request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        self.send(inner, request)
    }

    /// Holds the call, and sends `request` to `inner`: now if it is ready, else once it is.
    ///
    /// An instance that is not ready moves into the future and leaves a clone behind, so the one
    /// that is called is the one that was made ready.
    #[inline(always)]
    pub fn send<S: HttpService>(
        mut self,
        inner: &mut S,
        mut request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        self.hold(&mut request);
        match inner.poll_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => self.send_now(inner, request),
            readiness => self.send_later(inner, request, readiness),
        }
    }

    #[cold]
    fn send_later<S: HttpService>(
        self,
        inner: &mut S,
        request: Request<RequestBody>,
        readiness: Poll<Result<(), S::Error>>,
    ) -> Forward<S::Future> {
        let mut service = mem::replace(inner, inner.clone());
        self.call().wait(Phase::Ready);
        if let Poll::Ready(Err(cause)) = readiness {
            let error = transport::unready_error(self.call(), cause.into());
            return self.reject(request, error);
        }
        self.defer(request, |leg, request| async move {
            let ready = poll_fn(|cx| service.poll_ready(cx).map_err(Into::into)).await;
            ready.map_err(|cause| transport::unready_error(leg.call(), cause))?;
            leg.call().resume()?;
            leg.send_now(&mut service, request).await
        })
    }

    #[inline(always)]
    fn send_now<S: HttpService>(
        mut self,
        inner: &mut S,
        mut request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        self.sending.begin::<S>(held(&self.call), &mut request);
        let scope = self.scope();
        let future = inner.call(request);
        drop(scope);
        Forward::sent(self, future)
    }

    /// Only the transport, and a user's layer that may make a call of its own, need to see this one.
    #[inline]
    fn scope(&mut self) -> Option<Scope<'_>> {
        (self.sending.is_edge() || self.duties.cancel).then(|| Scope::enter(&mut self.call))
    }

    /// Answers with whatever `work` comes to: the path of a call that has to wait. It is given a
    /// second leg of this layer, with which to send the request.
    pub fn defer<F, W: Future<Output = Answer> + Send + 'static>(
        mut self,
        mut request: Request<RequestBody>,
        work: impl FnOnce(Self, Request<RequestBody>) -> W,
    ) -> Forward<F> {
        self.hold(&mut request);
        let work = Box::pin(work(Self::new(self.call().clone(), self.role, false), request));
        Forward::deferred(self, work)
    }

    /// Fails without calling the inner service.
    pub fn reject<F>(mut self, mut request: Request<RequestBody>, error: Error) -> Forward<F> {
        self.hold(&mut request);
        Forward::rejected(self, error)
    }

    /// Fails a call whose time was up before it began.
    #[cold]
    pub fn reject_expired<F>(self, request: Request<RequestBody>, now: Moment) -> Forward<F> {
        self.call().wait(Phase::Ready);
        self.call().expire_if_due(now);
        let error = self.call().ended_error();
        self.reject(request, error)
    }

    /// Whether the exchange is this layer's to close: no layer below it shares the record.
    #[inline]
    fn is_innermost(&self) -> bool {
        self.sending.is_edge() || self.call().is_innermost(self.role)
    }

    /// Closes the books on a send that will not be answered. Its future must be gone.
    #[cold]
    fn abandon(&mut self, ending: Ending) {
        if self.is_innermost() {
            self.sending.abandoned(held(&self.call));
            self.call().close_exchange(ending);
        }
    }

    #[cold]
    fn cancel(&mut self) {
        self.abandon(Ending::Cancelled);
        if self.duties.cancel {
            self.call().finish(Ending::Cancelled);
        }
    }
}

#[inline]
fn held(call: &Option<Call>) -> &Call {
    call.as_ref().expect("this leg holds the call")
}

impl Drop for Leg {
    #[inline]
    fn drop(&mut self) {
        if self.call.is_some() {
            self.cancel();
        }
    }
}
