//! The rules of proof for "the server did not process it".

use super::{Symptom, Transport};
use crate::Delivery;

/// What the record saw of one attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Evidence {
    /// The transport was seen to take a connection.
    pub(crate) checked_out: bool,
    /// That connection came from the pool.
    pub(crate) reused: bool,
    /// A dial that the attempt was still waiting for failed or was dropped.
    pub(crate) dial_unfinished: bool,
    pub(crate) has_upload: bool,
    pub(crate) upload_polled: bool,
}

/// What the socket of a failed send can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Witness {
    Nothing,
    /// It is known to speak HTTP/1.1.
    Http1,
    /// No byte was written to it since the call took it.
    CarriedNothing,
}

impl Evidence {
    fn untouched(self) -> bool {
        !self.checked_out && !self.upload_polled
    }

    /// The delivery of an attempt that failed with `symptom`.
    pub(crate) fn after_error(
        self,
        transport: Transport,
        symptom: Symptom,
        socket: Witness,
    ) -> Delivery {
        let last_send = match symptom {
            _ if symptom.is_connect() && !self.upload_polled => Delivery::NeverSent,
            Symptom::Invalid => Delivery::NeverSent,
            Symptom::Canceled | Symptom::Lost if socket == Witness::CarriedNothing => {
                Delivery::NeverSent
            }
            // On HTTP/2, hyper also cancels requests that the server has received.
            Symptom::Canceled if socket == Witness::Http1 => Delivery::NeverSent,
            Symptom::StreamRefused => Delivery::Refused,
            // Between sending the head and first reading the body, hyper fails a request with any
            // GOAWAY, even one that covers its stream.
            Symptom::GoneAway if self.upload_polled => Delivery::Refused,
            _ => Delivery::PossiblyProcessed,
        };
        // An earlier send would have read the body, or been seen by our connector layer.
        let was_only_send = transport != Transport::Unknown
            || (symptom.is_connect()
                && self.untouched()
                && (self.has_upload || self.dial_unfinished));
        if was_only_send { last_send } else { Delivery::PossiblyProcessed }
    }

    /// The delivery of an attempt whose future was dropped.
    ///
    /// `watched` says that the request carried our capture of the checkout.
    pub(crate) fn after_drop(self, transport: Transport, watched: bool) -> Delivery {
        let still_connecting =
            self.dial_unfinished || (watched && transport == Transport::HyperUtil);
        if still_connecting && self.untouched() {
            Delivery::NeverSent
        } else {
            Delivery::PossiblyProcessed
        }
    }
}
