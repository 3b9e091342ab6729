#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each module uses only those in the groups above its own, and none that uses it.
mod latency;
mod phase;
mod setting;
mod surge;
mod sync;
mod time;

mod alarm;
mod route;
mod router;
mod table;

mod error;
mod outcome;
mod report;

mod record;

mod attempt;
mod call;
mod watch;

mod adapt;
mod body;
mod per_route;
mod service;

mod future;
mod layer;
mod policy;
mod pushback;
mod send;
mod wire;

pub use adapt::{AdaptBody, AdaptBodyLayer};
pub use body::HttpBody;
pub use body::{RequestBody, ResponseBody};
pub use call::CallHandle;
pub use error::{BoxError, Error};
pub use phase::{Delivery, ErrorKind, Phase, StopReason};
pub use report::{AttemptReport, CallReport};
pub use route::{IntoRoute, Route};
pub use service::HttpService;
pub use setting::InvalidSetting;

/// What a layer is written with. Start at [`Policy`](kit::Policy).
pub mod kit {
    pub use crate::alarm::{Alarm, AlarmGuard, Alarms};
    pub use crate::attempt::Attempt;
    pub use crate::call::{Call, Event, Guard, Interest};
    pub use crate::error::Transience;
    pub use crate::future::ResponseFuture;
    pub use crate::layer::{PolicyLayer, PolicyService, send_attempt};
    pub use crate::outcome::{Ending, Figure, Health, Outcome, Received};
    pub use crate::per_route::{PerRoute, Resolved, RouteBy};
    pub use crate::policy::{Action, Answer, Policy};
    pub use crate::pushback::Pushback;
    pub use crate::record::{AttemptOptions, Buffered, Progress};
    pub use crate::setting::{LayerState, nonzero, or_panic};
    pub use crate::table::{RouteState, RouteTable};
    pub use crate::time::{Budget, Expiry, Moment, Timer};
}

/// What a transport, or an adapter for one, tells the layers through.
pub mod transport {
    pub use crate::attempt::Attempt;
    pub use crate::error::Meaning;
    pub use crate::report::ConnectionInfo;
    pub use crate::watch::{Adapter, Watch};
}

/// Utilities that our crates share. Not covered by semver.
#[doc(hidden)]
pub mod internal {
    pub use crate::latency::RecentLatency;
    pub use crate::surge::remove_and_shrink;
    pub use crate::sync::{Mutex, MutexGuard, Padded};
    pub use crate::time::Brief;
}
