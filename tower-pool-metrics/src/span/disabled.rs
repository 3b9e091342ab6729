use std::time::Duration;

use http::{HeaderMap, Uri};
use tower_outbound_core::kit::{Call, Outcome};
use tower_outbound_core::{CallReport, Route};

#[derive(Clone, Debug, Default)]
pub(crate) struct Tracing {}

#[derive(Clone, Debug)]
#[allow(unreachable_pub, reason = "it is the state of a public policy")]
pub struct CallSpan;

impl CallSpan {
    pub(crate) fn new(_: &Tracing, _: &Route, _: &'static str, _: &Uri) -> Self {
        Self
    }

    pub(crate) fn is_recorded(&self) -> bool {
        false
    }

    pub(crate) fn enter(&self) -> impl Sized {}

    pub(crate) fn attempt(&self, _: &Call, _: &mut HeaderMap) {}

    pub(crate) fn retry(&self, _: &'static str, _: Duration) {}

    pub(crate) fn finish(&self, _: &Outcome, _: &CallReport) {}
}
