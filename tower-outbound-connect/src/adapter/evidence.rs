//! The rules of proof for "the server did not process it".

use tower_outbound_core::Delivery;

use super::symptom::Symptom;

/// What lies directly below our innermost layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transport {
    /// hyper-util's client: it sends a request at most once, and shows its checkouts.
    HyperUtil,
    /// Known to send a request at most once.
    SendsOnce,
    /// May follow redirects or retry, so its last error says nothing about its earlier sends.
    Unknown,
}

/// What was seen of one attempt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Evidence {
    pub(super) transport: Transport,
    /// The request carries our capture of the checkout.
    pub(super) is_captured: bool,
    /// The transport was seen to take a connection.
    pub(super) checked_out: bool,
    /// A dial that the attempt was still waiting for failed or was dropped.
    pub(super) dial_unfinished: bool,
    /// It has a body that hyper reads whenever it sends the request.
    pub(super) has_upload: bool,
    pub(super) upload_polled: bool,
}

/// What the socket of a failed send can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SocketEvidence {
    Nothing,
    /// It is known to speak HTTP/1.1.
    Http1,
    /// No byte was written to it since the call took it.
    CarriedNothing,
}

impl Evidence {
    fn is_untouched(self) -> bool {
        !self.checked_out && !self.upload_polled
    }

    /// The delivery of an attempt that failed with `symptom`.
    pub(super) fn after_error(self, symptom: Symptom, socket: SocketEvidence) -> Delivery {
        let last_send = match (symptom, socket) {
            (Symptom::NoTls, _) | (_, SocketEvidence::CarriedNothing) => Delivery::NeverSent,
            // On HTTP/2, hyper also cancels requests that the server has received.
            (Symptom::Canceled, SocketEvidence::Http1) => Delivery::NeverSent,
            _ => symptom.delivery(self.upload_polled),
        };
        // An earlier send would have read the body, or been seen by our connector layer.
        let was_only_send = self.transport != Transport::Unknown
            || (symptom.is_connect()
                && self.is_untouched()
                && (self.has_upload || self.dial_unfinished));
        if was_only_send { last_send } else { Delivery::PossiblyProcessed }
    }

    /// The delivery of an attempt whose future was dropped.
    pub(super) fn after_drop(self) -> Delivery {
        let is_connecting =
            self.dial_unfinished || (self.is_captured && self.transport == Transport::HyperUtil);
        if is_connecting && self.is_untouched() {
            Delivery::NeverSent
        } else {
            Delivery::PossiblyProcessed
        }
    }
}
