//! Passing a request to the inner service, and taking in what comes back.

use std::any::TypeId;
use std::cell::Cell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use castaway::cast;
use http::{Request, Response};
use http_body::{Body, SizeHint};

use crate::attempt::Attempt;
use crate::body::{HttpBody, RequestBody, ResponseBody, erase, grpc_status};
use crate::call::{Call, Interest};
use crate::error::{BoxError, Error, Meaning};
use crate::outcome::Received;
use crate::phase::{Delivery, ErrorKind, Phase};
use crate::policy::Wait;
use crate::record::{BoxBody, Purpose};
use crate::service::HttpService;
use crate::time::Moment;
use crate::watch::{Adapter, Watch};
use crate::wire;

thread_local! {
    static CURRENT: Cell<Option<Call>> = const { Cell::new(None) };
}

/// While it lives, work is done on behalf of a call, so that a call which a user's layer makes is
/// tied to that one. The handle is swapped in and out, which touches no reference count.
pub(crate) struct OnBehalfOf<'a>(&'a mut Option<Call>);

impl<'a> OnBehalfOf<'a> {
    #[inline(always)]
    pub(crate) fn new(call: &'a mut Option<Call>) -> Self {
        swap_current(call);
        Self(call)
    }
}

impl Drop for OnBehalfOf<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        swap_current(self.0);
    }
}

#[inline(always)]
fn swap_current(call: &mut Option<Call>) {
    // The model checker's threads share one real thread.
    if !cfg!(outbound_shuttle) {
        _ = CURRENT.try_with(|current| *call = current.replace(call.take()));
    }
}

/// Ties `new` to the call on whose behalf it is made, if there is one.
#[inline]
pub(crate) fn inherit(new: &Call) {
    let mut current = None;
    let Some(outer) = OnBehalfOf::new(&mut current).0.clone() else { return };
    let mut state = outer.lock();
    let own = &mut state[outer.at];
    // After the original request, it may be a copy from a layer that resends.
    own.copied |= own.is_sent || own.ending.is_some() || own.delivery.is_unprocessed();
    let (budget, guards) =
        (state.budget(outer.at), outer.guards_above(&state, outer.at, Interest::INHERIT));
    drop(state);
    budget.into_iter().for_each(|budget| new.set_budget(budget));
    guards.into_iter().for_each(|(_, guard)| new.hold(guard));
    new.fall_due(new.lock());
}

/// The service has not seen the request yet. So a call that it makes to get ready, for a token say,
/// is neither a copy of that request nor bound by its deadline.
#[inline]
pub(crate) fn poll_ready<S: HttpService>(
    inner: &mut S,
    cx: &mut Context<'_>,
) -> Poll<Result<(), BoxError>> {
    let mut nobody = None;
    let _scope = OnBehalfOf::new(&mut nobody);
    inner.poll_ready(cx).map_err(Into::into)
}

/// The inner service's future, and the watch over it.
pub(crate) type Sent<F> = (F, Option<Arc<dyn Watch>>);

/// Calls `inner`, which is ready, for the layer at `call`.
#[inline(always)]
pub(crate) fn send<S: HttpService>(
    call: &mut Option<Call>,
    inner: &mut S,
    mut request: Request<RequestBody>,
) -> Result<Sent<S::Future>, Error> {
    // What answers with our body has more of our layers in it. Anything else is the transport.
    if TypeId::of::<S::Body>() == TypeId::of::<ResponseBody>() {
        let _scope = OnBehalfOf::new(call);
        return Ok((inner.call(request), None));
    }
    let attempt = leave_for_transport(&mut request)?;
    let (mut head, body) = request.into_parts();
    let has_body = body.size_hint().upper() != Some(0);
    let transport = TypeId::of::<S::Future>();
    let watch = body.adapter.and_then(|it| (it.watch)(transport, &attempt, &mut head, has_body));
    let request = Request::from_parts(head, body);
    let _scope = OnBehalfOf::new(call);
    Ok((watched(&watch, false, || inner.call(request)), watch))
}

#[inline(always)]
pub(crate) fn watched<T>(
    watch: &Option<Arc<dyn Watch>>,
    is_poll: bool,
    step: impl FnOnce() -> T,
) -> T {
    let Some(watch) = watch else { return step() };
    let (mut step, mut result) = (Some(step), None);
    watch.clone().run(is_poll, &mut || result = step.take().map(|step| step()));
    result.expect("a watch runs its step once")
}

fn leave_for_transport(request: &mut Request<RequestBody>) -> Result<Attempt, Error> {
    let attempt = request.body().attempt().expect("set by the layer").clone();
    if let Err(problem) = wire::prepare(request) {
        attempt.set_delivery(Delivery::NeverSent);
        return Err(attempt.error(ErrorKind::InvalidRequest).with_note(problem));
    }
    let (body, mut state) = (request.body_mut(), attempt.lock());
    let own = &mut state[attempt.at];
    if own.ending.is_some() {
        drop(state);
        return Err(attempt.ended_error());
    }
    (body.is_sent, body.is_awaited) = (true, !body.is_end_stream());
    (own.upload.exists, own.upload.open) = (body.is_awaited, body.is_awaited);
    (own.is_sent, own.innermost) = (true, attempt.at.depth - 1);
    own.download.read_error = body.adapter.map(|adapter| adapter.read_error);
    if state.interest.includes(Interest::SENDS) {
        let guards = attempt.guards_above(&state, attempt.at, Interest::SENDS);
        attempt.progressed(state);
        guards.iter().for_each(|(_, guard)| guard.sending(&attempt, request.headers_mut()));
    } else {
        attempt.progressed(state);
    }
    Ok(attempt)
}

/// Notes that the layer at `call` keeps the request, so that it is certainly unsent.
pub(crate) fn hold_back(call: &Call, phase: Phase) {
    Attempt(call.clone()).update(|own| {
        if own.awaits_head() {
            (own.delivery, own.innermost) = (Delivery::NeverSent, call.at.depth);
            own.enter(phase, Moment::now);
        }
    });
}

/// Sends a request that was held back: after `wait`, and once `inner` is ready.
pub(crate) async fn send_later<S: HttpService>(
    call: Call,
    wait: Option<Wait>,
    mut inner: S,
    request: Request<RequestBody>,
) -> Result<Sent<S::Future>, Error> {
    if let Some(mut wait) = wait {
        let waiting = poll_fn(|cx| {
            let mut nobody = None;
            let _scope = OnBehalfOf::new(&mut nobody);
            wait.as_mut().poll(cx)
        });
        waiting.await?;
    }
    let ready = poll_fn(|cx| {
        let ready = poll_ready(&mut inner, cx);
        if ready.is_pending() {
            hold_back(&call, Phase::Ready);
        }
        ready
    });
    ready.await.map_err(|cause| inner_error(&call, request.body().adapter, cause))?;
    resume(&call)?;
    send(&mut Some(call), &mut inner, request)
}

/// Lets a request that was held back go on, unless its time is up.
fn resume(call: &Call) -> Result<(), Error> {
    call.check_due();
    let goes_on = Attempt(call.clone()).update(|own| {
        if own.awaits_head() {
            own.enter(Phase::Send, Moment::now);
            own.delivery = Delivery::PossiblyProcessed;
        }
        own.awaits_head()
    });
    if goes_on { Ok(()) } else { Err(call.ended_error()) }
}

/// Gives `response` our body. Any other body moves into the record.
#[inline(always)]
pub(crate) fn accept<B: HttpBody>(
    call: &Call,
    watch: Option<Arc<dyn Watch>>,
    response: Response<B>,
) -> Response<ResponseBody> {
    if cast!(response.body(), &ResponseBody).is_ok_and(|body| body.attempt.is_same_call(call)) {
        return cast!(response, Response<ResponseBody>).unwrap_or_else(|_| unreachable!());
    }
    let (mut head, body) = response.into_parts();
    if let Some(watch) = watch {
        watch.answered(&mut head);
    }
    let body = store(call, &head, body.size_hint(), erase(body));
    Response::from_parts(head, body)
}

fn store(
    call: &Call,
    head: &http::response::Parts,
    hint: SizeHint,
    source: Option<BoxBody>,
) -> ResponseBody {
    let (mut state, now, mut at) = (call.lock(), Moment::now(), call.at);
    if !state[at].awaits_head() && !state.is_ended(at) {
        at = state.open(at, now);
        state[at].purpose = Purpose::Substitute;
    }
    let (attempt, own) = (Attempt(Call { at, ..call.clone() }), &mut state[at]);
    own.delivery = Delivery::Answered;
    if own.ending.is_some() {
        drop(state);
        return ResponseBody { attempt, ended: false };
    }
    let ended = source.is_none();
    (own.head, own.head_at) = (Some((head.status, head.version)), Some(now));
    own.grpc_status = call.is_grpc().then(|| grpc_status(&head.headers)).flatten();
    own.received = if ended { Received::All } else { Received::Part };
    (own.download.source, own.download.hint) = (source, hint);
    if own.purpose != Purpose::Wrapper {
        own.enter(Phase::Body, || now);
    }
    // A server that was told our timeout gives up at the same moment, and must not win the race.
    if state.may_be_due(|| now) {
        call.fall_due(state);
        state = call.lock();
    }
    attempt.progressed(state);
    ResponseBody { attempt, ended }
}

/// Our error for that of an inner service that no adapter watches.
#[cold]
pub(crate) fn inner_error(call: &Call, adapter: Option<&Adapter>, cause: BoxError) -> Error {
    let cause = match cause.downcast::<Error>() {
        Ok(ours) => return *ours,
        Err(cause) => cause,
    };
    // A layer in between may have wrapped our error, with or without keeping it as its source.
    let wrapped = Error::chain(&*cause).find_map(|error| error.downcast_ref::<Error>()).cloned();
    let known = wrapped.or_else(|| {
        let state = call.lock();
        Some(&state[state.latest(call.at)]).filter(|own| !own.copied)?.error.clone()
    });
    let meaning = || adapter.map_or(Meaning::from(ErrorKind::Other), |it| (it.read_error)(&*cause));
    known.unwrap_or_else(|| call.error(meaning())).with_cause(cause)
}
