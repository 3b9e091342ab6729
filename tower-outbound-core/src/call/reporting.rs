//! What a record tells users: reports and errors.

use std::sync::atomic::Ordering::Relaxed;

use super::{Call, State};
use crate::time::Moment;
use crate::{CallReport, Error, ErrorKind, StopReason};

/// Gives the report of a call after its response body has been consumed.
///
/// It holds no slot or connection. Responses to gRPC calls and to calls through the reqwest adapter,
/// whose bodies are hidden, have one in their extensions.
#[derive(Clone, Debug)]
pub struct CallHandle(Call);

impl CallHandle {
    /// What has happened to the call so far.
    pub fn report(&self) -> CallReport {
        self.0.report()
    }
}

impl Call {
    /// What has happened so far.
    pub fn report(&self) -> CallReport {
        let state = self.0.state.lock();
        let mut report = state.report.clone();
        if state.ending.is_none() && state.since.or(self.0.started).is_some() {
            let now = Moment::now();
            report.total = self.0.started.map(|started| now - started);
            if let Some(since) = state.since {
                report.charge(report.phase, now.nanos_since(since));
            }
        }
        self.complete_report(&state, &mut report);
        report
    }

    /// Adds what is known beside the record's own copy of the report.
    #[inline]
    pub(super) fn complete_report(&self, state: &State, report: &mut CallReport) {
        if self.0.retrying.load(Relaxed) {
            report.stop.get_or_insert(StopReason::Final);
        }
        if let Some(child) = &state.child {
            report.absorb(&child.report());
        }
        report.delivery = state.earlier.followed_by(report.delivery);
    }

    /// A handle for users.
    pub fn handle(&self) -> CallHandle {
        CallHandle(self.clone())
    }

    /// An error of this call, as things stand.
    pub fn error(&self, kind: ErrorKind) -> Error {
        Error::new(kind, self.route().clone(), self.report())
    }

    /// Brings an error from further in up to date with what this record knows.
    pub(crate) fn refresh(&self, error: &mut Error) {
        error.0.report = self.report();
        #[cfg(feature = "tonic")]
        if self.0.grpc {
            error.0.status = crate::transport::grpc_status(error);
        }
    }
}
