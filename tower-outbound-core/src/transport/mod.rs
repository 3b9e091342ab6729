//! What transports' errors mean, and what they prove.

mod evidence;
#[cfg(feature = "tonic")]
mod grpc;
mod legacy;
mod symptom;

use std::any::TypeId;

pub(crate) use evidence::{Evidence, Witness};
#[cfg(feature = "tonic")]
pub(crate) use grpc::grpc_status;
pub(crate) use legacy::{Checkout, take_socket, with_probe};
use symptom::Symptom;

use crate::call::{Call, CallEvent, Ending};
use crate::error::Nature;
use crate::socket::Socket;
use crate::{BoxError, Error, ErrorKind, Phase};

/// What lies directly below our innermost layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    /// hyper-util's client: it sends a request at most once, and shows its checkouts.
    HyperUtil,
    /// Known to send a request at most once.
    #[cfg_attr(not(feature = "tonic"), expect(dead_code, reason = "only tonic's Channel is one"))]
    SendsOnce,
    /// May follow redirects or retry, so its last error says nothing about its earlier sends.
    Unknown,
}

impl Transport {
    /// Recognised by its future, which a layer that sends twice cannot pass on as its own.
    #[inline]
    pub(crate) fn of<F: 'static>() -> Self {
        match TypeId::of::<F>() {
            future if future == TypeId::of::<legacy::ResponseFuture>() => Self::HyperUtil,
            #[cfg(feature = "tonic")]
            future if future == TypeId::of::<grpc::ResponseFuture>() => Self::SendsOnce,
            _ => Self::Unknown,
        }
    }
}

/// The error of a send, whose delivery it also settles.
pub(crate) fn send_error(
    call: &Call,
    transport: Transport,
    socket: Option<&Socket>,
    cause: BoxError,
) -> Error {
    let symptom = Symptom::of(&*cause);
    let (witness, mut stale) = (socket.map_or(Witness::Nothing, Socket::witness), false);
    let judged = call.settle_delivery(|evidence| {
        stale = evidence.reused && symptom.suggests_stale_connection();
        evidence.after_error(transport, symptom, witness)
    });
    if let Some(error) = call.upload_error() {
        return error;
    }
    if symptom.is_connect() && judged {
        call.awaits_connection();
    }
    if let Some(error) = symptom::dial_verdict(&*cause) {
        return error.clone();
    }
    let mut error = layer_error(call, cause);
    if stale {
        error.0.nature = Nature::StaleConnection;
        call.emit(CallEvent::StaleConnection);
        socket.into_iter().for_each(Socket::proved_stale);
    }
    // Resolvers have error types of their own, but a lookup is always worth another try.
    if symptom.is_connect() && error.phase() == Phase::Dns {
        error.0.nature = Nature::Transient;
    }
    error
}

/// The error of the inner service, which may be one of ours that a layer in between has boxed.
pub(crate) fn layer_error(call: &Call, cause: BoxError) -> Error {
    match cause.downcast::<Error>() {
        Ok(error) => *error,
        Err(cause) => {
            let (kind, nature) = Symptom::of(&*cause).meaning();
            let mut error = call.error(kind).with_cause(cause.into());
            error.0.nature = nature;
            error
        }
    }
}

/// The error of an inner service that failed to become ready.
pub(crate) fn unready_error(call: &Call, cause: BoxError) -> Error {
    let error = layer_error(call, cause);
    call.close_exchange(Ending::Failed(error.kind()));
    error
}

/// The error of a response body.
#[cold]
pub(crate) fn body_error(call: &Call, cause: BoxError) -> Error {
    if let Some(error) = call.upload_error() {
        return error;
    }
    let ours = cause.is::<Error>();
    let mut error = layer_error(call, cause);
    if !ours {
        error.0.kind = ErrorKind::ResponseBody;
    }
    error
}
