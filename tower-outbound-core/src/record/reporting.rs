//! From a record to a report.

use std::time::Duration;

use super::attempt::{AttemptState, Purpose};
use super::tree::{Position, Record};
use crate::outcome::Ending;
use crate::phase::{Delivery, Phase};
use crate::report::{AttemptReport, CallReport};
use crate::time::Moment;

impl AttemptState {
    fn delivery_with_copies(&self) -> Delivery {
        self.delivery.max(if self.copied { Delivery::PossiblyProcessed } else { self.delivery })
    }

    /// One beside another that was turned away never became an attempt.
    fn counts(&self) -> bool {
        let was_turned_away = self.options.background && !self.is_sent && self.ending.is_some();
        self.purpose == Purpose::Exchange && !was_turned_away
    }
}

impl<G> Record<G> {
    /// What has happened at and below `at`.
    pub(crate) fn report(&self, at: Position) -> CallReport {
        let now = self[at].finished.unwrap_or_else(Moment::now);
        let (latest, answering) = (&self[self.latest(at)], &self[self.answering(at)]);
        let mut report = CallReport::unsent(latest.phase);
        for position in self.attempts_under(at) {
            let state = &self[position];
            let (is_timed, mut time) =
                (!state.options.background || std::ptr::eq(state, latest), 0);
            let running = state.since.map(|since| (state.phase, now.nanos_since(since)));
            for (phase, nanos) in state.times.iter().chain(running) {
                time += if phase == Phase::Backoff { 0 } else { nanos };
                if is_timed {
                    report.times.add(phase, nanos);
                }
            }
            let delivery = match state.purpose {
                Purpose::Wrapper if !state.copied => Delivery::NeverSent,
                _ => state.delivery_with_copies(),
            };
            report.delivery = report.delivery.followed_by(delivery);
            if state.counts() {
                report.history.push(AttemptReport {
                    peer: state.connection.peer,
                    connection: state.connection.id,
                    status: state.head.map(|(status, _)| status),
                    grpc_status: state.grpc_status,
                    error: state.ending.and_then(|ending| match ending {
                        Ending::Failed(kind) => Some(kind),
                        Ending::Answered | Ending::Cancelled => None,
                    }),
                    delivery,
                    time: Duration::from_nanos(time),
                });
            }
        }
        if let Some((status, version)) = answering.head {
            report.delivery = Delivery::Answered;
            (report.status, report.version) = (Some(status), Some(version));
        }
        (report.reused, report.dial) = (latest.connection.reused, latest.connection.dial);
        (report.stop, report.server) = (self.stop, self.server_time);
        (report.total, report.uploaded) = (Some(now - self[at].started), latest.upload.sent);
        report
    }
}
