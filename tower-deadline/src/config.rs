//! From a layer's settings and a request's own, the budget of one call.

use std::sync::Arc;
use std::time::Duration;

use tower_outbound_core::internal::{Budget, Expiry, Moment, Rules};

use crate::Timeout;
use crate::header::Propagation;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) length: Duration,
    pub(crate) caps: Rules,
    pub(crate) propagation: Propagation,
}

/// A [`Config`] made ready for calls.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    length: Duration,
    rules: Arc<Rules>,
    /// Whether a plain HTTP call needs the rules. Most do not, and are spared their upkeep.
    always_needs_rules: bool,
}

impl Config {
    pub(crate) fn new(length: Duration) -> Self {
        Self {
            length,
            caps: Rules::default(),
            propagation: Propagation { grpc: true, header: None },
        }
    }

    pub(crate) fn plan(&self) -> Plan {
        let Rules { queue, dial, attempt, head, idle, .. } = self.caps;
        let announce = Some(Arc::new(self.propagation.clone()) as _);
        Plan {
            length: self.length,
            rules: Arc::new(Rules { announce, ..self.caps.clone() }),
            always_needs_rules: queue.or(dial).or(attempt).or(head).or(idle).is_some()
                || self.propagation.header.is_some(),
        }
    }
}

impl Plan {
    /// `ceiling` is the inherited deadline, and `outer` the budget of a deadline layer further out.
    #[inline]
    pub(crate) fn budget(
        &self,
        now: Moment,
        own: Option<&Timeout>,
        ceiling: Option<Expiry>,
        outer: Option<Budget>,
    ) -> Budget {
        let head_only = own.map_or(self.rules.head_only, |own| own.head_only);
        let due = Expiry::new(now, own.and_then(|own| own.length).unwrap_or(self.length));
        let ceiling = Expiry::earliest(ceiling, outer.and_then(|outer| outer.end_by));
        let head_ceiling = Expiry::earliest(ceiling, outer.map(|outer| outer.head_by));
        Budget {
            head_by: head_ceiling.map_or(due, |ceiling| ceiling.min(due)),
            end_by: Expiry::earliest(ceiling, (!head_only).then_some(due)),
        }
    }

    /// `None` leaves a call with the rules that it inherits.
    #[inline]
    pub(crate) fn rules(&self, own: Option<&Timeout>, grpc: bool) -> Option<Arc<Rules>> {
        match own {
            Some(own) if own.idle.is_some() || own.head_only != self.rules.head_only => {
                let (idle, head_only) = (own.idle.or(self.rules.idle), own.head_only);
                Some(Arc::new(Rules { idle, head_only, ..Rules::clone(&self.rules) }))
            }
            _ => (self.always_needs_rules || grpc).then(|| self.rules.clone()),
        }
    }
}
