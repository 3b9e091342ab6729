//! How the layers learn what a transport does that cannot say so itself.

use std::any::TypeId;
use std::error::Error as StdError;
use std::sync::Arc;

use http::{request, response};

use crate::attempt::Attempt;
use crate::error::{BoxError, Error, Meaning};

/// Infers the phase, connection and delivery of attempts over other people's transports.
///
/// A layer names one in [`Policy::adapter`](crate::kit::Policy::adapter), and the innermost layer
/// runs it. With none, a transport's error is [`Other`](crate::ErrorKind::Other) and proves nothing.
#[derive(Debug)]
pub struct Adapter {
    /// Of the adapters that a call's layers name, the highest is used.
    pub priority: u8,
    /// Begins to watch a send. The `TypeId` is that of the transport's future.
    #[expect(clippy::type_complexity, reason = "an alias would hide the signature")]
    pub watch: fn(TypeId, &Attempt, &mut request::Parts, has_body: bool) -> Option<Arc<dyn Watch>>,
    /// Reads an error that comes from readiness or from a response body.
    pub read_error: fn(&(dyn StdError + 'static)) -> Meaning,
}

/// An [`Adapter`]'s watch over one send.
pub trait Watch: Send + Sync {
    /// Runs `step`, which calls the transport or, if `is_poll`, polls its future.
    fn run(self: Arc<Self>, is_poll: bool, step: &mut dyn FnMut());

    /// The response head has arrived.
    fn answered(&self, head: &mut response::Parts);

    /// The send has failed. Settles its delivery, and makes our error.
    fn failed(&self, cause: BoxError) -> Error;

    /// The transport's future was dropped. Settles the delivery.
    fn dropped(&self);
}
