//! One layer's part in a call: joining the record, calling the inner service, and passing the
//! result back. Every layer's future is a [`Forward`] plus its own decisions.
//!
//! Of layers that lie directly on each other, only the innermost takes a [`Hold`] on the call. The
//! others leave it their [`Duties`], and get the call back with the answer. Until that hold the
//! request has the only handle, so the record is written without a lock.

mod forward;
mod hold;
mod next;
mod send;

use std::future::{poll_fn, ready};
use std::task::{Context, Poll, Waker};

use http::{Request, Response};

use forward::Deferred;
pub use forward::Forward;
use hold::Hold;
pub use next::Next;

use crate::call::{Call, Duties, Role, Scope};
use crate::service::is_our_body;
use crate::site::Sites;
use crate::time::Moment;
use crate::{BoxError, Error, HttpService, Phase, RequestBody, ResponseBody, transport};

/// What every layer's future resolves to.
pub type Answer = Result<Response<ResponseBody>, Error>;

/// One layer's part in the call that its request carries.
#[derive(Clone, Copy, Debug)]
#[must_use = "the request has yet to be sent on"]
pub struct Leg {
    role: Role,
    /// Its own, and those of the layers directly above.
    duties: Duties,
}

/// A call that waits in this layer, to be turned into its [`Forward`].
#[derive(Debug)]
#[must_use]
pub struct Waiting(Hold, Deferred);

/// The service has not seen the request yet. So a call that it makes to get ready, for a token say,
/// is neither a copy of that request nor bound by its deadline.
#[inline]
fn poll_ready<S: HttpService>(inner: &mut S, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
    let mut no_call = None;
    let _scope = Scope::enter(&mut no_call);
    inner.poll_ready(cx).map_err(Into::into)
}

impl Leg {
    /// Joins the record that `request` carries, or gives it one.
    #[inline(always)]
    pub fn join(request: &mut Request<RequestBody>, role: Role, sites: &Sites) -> Self {
        let left = request.body().call().map_or(Duties::NONE, Call::duties);
        let by_place = if left.contains(Duties::HOLD) {
            left
        } else if Call::join(request, role, sites) {
            Self::owners_duties()
        } else {
            Duties::REPORT
        };
        let by_role = match role {
            Role::Metrics => Duties::ENLIST,
            Role::Deadline => Duties::ENLIST | Duties::WAKE,
            Role::Retry | Role::Limit => Duties::NONE,
        };
        Self::begin(Call::of(request), role, by_place | by_role)
    }

    /// Begins an attempt of `call` in a record of its own.
    pub fn attempt(call: &Call, request: &mut Request<RequestBody>) -> Self {
        call.open_attempt(request);
        Self::begin(Call::of(request), Role::Retry, Self::owners_duties())
    }

    /// Begins an attempt of `call` beside the one in progress.
    pub fn hedge(call: &Call, request: &mut Request<RequestBody>) -> Self {
        call.open_hedge(request);
        Self::begin(Call::of(request), Role::Retry, Self::owners_duties())
    }

    /// Those of the layer that made the record.
    #[inline]
    fn owners_duties() -> Duties {
        Duties::CANCEL | Duties::END | Duties::REPORT
    }

    #[inline]
    fn begin(call: &Call, role: Role, duties: Duties) -> Self {
        call.reach(role, duties.without(Duties::END | Duties::REPORT) | Duties::HOLD);
        Self { role, duties }
    }

    /// Sends `request` on: now if the next service is ready, else once it is.
    #[inline(always)]
    pub fn forward<S: HttpService>(
        self,
        next: &mut Next<S>,
        request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        if is_our_body::<S::Body>() && next.is_adjacent {
            return Forward::sent(self, None, next.service.call(request));
        }
        match self.send(&mut next.service, request) {
            Ok((hold, future)) => Forward::sent(self, Some(hold), future),
            Err(waiting) => self.into_forward(waiting),
        }
    }

    #[inline(never)]
    fn send<S: HttpService>(
        self,
        inner: &mut S,
        mut request: Request<RequestBody>,
    ) -> Result<(Hold, S::Future), Waiting> {
        let mut hold = Hold::take(self, &mut request);
        match poll_ready(inner, &mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => {
                let future = hold.send(inner, request);
                Ok((hold, future))
            }
            readiness => Err(self.send_later(hold, inner, request, readiness)),
        }
    }

    /// The instance that is not ready moves into the future and leaves a clone behind, so the one
    /// that is called is the one that was made ready.
    #[cold]
    fn send_later<S: HttpService>(
        self,
        hold: Hold,
        inner: &mut S,
        mut request: Request<RequestBody>,
        readiness: Poll<Result<(), BoxError>>,
    ) -> Waiting {
        let mut service = std::mem::replace(inner, inner.clone());
        hold.call().wait(Phase::Ready);
        if let Poll::Ready(Err(cause)) = readiness {
            let error = transport::unready_error(hold.call(), cause);
            return Waiting(hold, Deferred::new(ready(Err(error))));
        }
        let leg = self.again();
        let work = async move {
            let ready = poll_fn(|cx| poll_ready(&mut service, cx)).await;
            ready.map_err(|cause| transport::unready_error(Call::of(&request), cause))?;
            Call::of(&request).resume()?;
            let mut hold = Hold::take(leg, &mut request);
            let future = hold.send(&mut service, request);
            Forward::sent(leg, Some(hold), future).await
        };
        Waiting(hold, Deferred::new(work))
    }

    /// A second leg of this layer, for a request that it has kept back.
    fn again(self) -> Self {
        Self { role: self.role, duties: Duties::REPORT }
    }

    /// Holds the call while `work` runs, which is given a leg with which to send the request.
    pub fn defer<W: Future<Output = Answer> + Send + 'static>(
        self,
        mut request: Request<RequestBody>,
        work: impl FnOnce(Self, Request<RequestBody>) -> W,
    ) -> Waiting {
        Waiting(Hold::take(self, &mut request), Deferred::new(work(self.again(), request)))
    }

    /// Fails without calling the inner service.
    pub fn reject(self, request: Request<RequestBody>, error: Error) -> Waiting {
        self.defer(request, |_, _| ready(Err(error)))
    }

    /// Fails a call whose time was up before it began.
    #[cold]
    pub fn reject_expired(self, request: Request<RequestBody>, now: Moment) -> Waiting {
        let call = Call::of(&request);
        call.wait(Phase::Ready);
        call.expire_if_due(now);
        let error = call.ended_error();
        self.reject(request, error)
    }

    /// The future of a call that waits. Apart from [`defer`](Self::defer), so that the usual path
    /// builds its future in place.
    #[inline(always)]
    pub fn into_forward<F>(self, Waiting(hold, work): Waiting) -> Forward<F> {
        Forward::deferred(self, hold, work)
    }
}
