//! What a layer decides.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use http::{Request, Response};

use crate::body::{RequestBody, ResponseBody};
use crate::call::Call;
use crate::error::Error;
use crate::phase::Phase;
use crate::watch::Adapter;

/// What every layer's future resolves to.
pub type Answer = Result<Response<ResponseBody>, Error>;

/// What a layer does with each call. [`PolicyLayer`](crate::kit::PolicyLayer) makes it a tower layer.
///
/// The value is shared by all services made from that layer. It keeps per-route state in a
/// [`RouteTable`](crate::kit::RouteTable), and learns each outcome through a
/// [`Guard`](crate::kit::Guard) that it [holds](Call::hold).
#[allow(unused_variables, reason = "the names are for implementors")]
pub trait Policy: Send + Sync + 'static {
    /// What it keeps of one call until the response head. Often `()`.
    type State: Send + 'static;

    /// Decides whether `request` goes on now, later or not at all.
    fn before(
        self: &Arc<Self>,
        call: &Call,
        request: &mut Request<RequestBody>,
    ) -> Action<Self::State>;

    /// Sees the response head or the error on its way up, unless the call was rejected at once.
    fn after(state: Self::State, call: &Call, answer: &mut Answer) {}

    /// Runs before what lies below is called, and before each poll. What it returns, such as an
    /// entered span, is dropped afterwards.
    fn enter<'a>(state: &'a mut Self::State, call: &Call) -> impl Sized + use<'a, Self> {}

    /// What reads the transport, if this layer brings something to.
    fn adapter(&self) -> Option<&'static Adapter> {
        None
    }
}

/// Lets every call go on.
impl Policy for () {
    type State = ();

    fn before(self: &Arc<Self>, _: &Call, _: &mut Request<RequestBody>) -> Action<()> {
        Action::go(())
    }
}

pub(crate) type Wait = Pin<Box<dyn Future<Output = Result<(), Error>> + Send>>;

/// What becomes of a request. One that waits or is rejected counts as never sent.
#[must_use]
pub struct Action<T>(pub(crate) Choice<T>);

pub(crate) enum Choice<T> {
    Go(T),
    Wait(T, Phase, Wait),
    Reject(Phase, Error),
}

impl<T> Action<T> {
    /// It goes on now.
    #[inline]
    pub fn go(state: T) -> Self {
        Self(Choice::Go(state))
    }

    /// It goes on once `wait` succeeds, and is in `phase` until then. If the call ends first, `wait`
    /// is dropped when the call is next polled. What must be freed at once belongs in a guard.
    pub fn wait(
        state: T,
        phase: Phase,
        wait: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) -> Self {
        Self(Choice::Wait(state, phase, Box::pin(wait)))
    }

    /// It fails in `phase` with `error`, which [`Call::error`] makes.
    pub fn reject(phase: Phase, error: Error) -> Self {
        Self(Choice::Reject(phase, error))
    }
}

impl<T> fmt::Debug for Action<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Choice::Go(_) => "Go",
            Choice::Wait(..) => "Wait",
            Choice::Reject(..) => "Reject",
        })
    }
}
