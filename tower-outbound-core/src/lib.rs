//! What the tower-outbound layers share: the route key, the call record, the error and the
//! socket wrapper.
//!
//! Applications do not depend on this crate. Each layer crate re-exports the types at its root.
//! It holds mechanisms only; every limit, timeout and retry decision is made in a layer crate.
//!
//! ```
//! use tower_outbound_core::Route;
//!
//! let route: Route = "HTTPS://user:secret@API.test".parse()?;
//! assert_eq!(route.as_str(), "https://api.test:443");
//! # Ok::<(), tower_outbound_core::InvalidSetting>(())
//! ```

#![cfg_attr(docsrs, feature(doc_cfg))]

mod alarm;
mod body;
mod call;
mod error;
mod latency;
mod leg;
mod report;
mod route;
mod service;
mod setting;
mod site;
mod socket;
mod surge;
mod sync;
mod table;
mod time;
mod transport;

pub use body::{AdaptBody, AdaptBodyLayer, RequestBody, ResponseBody};
pub use call::CallHandle;
pub use error::{Error, ErrorKind};
pub use report::{CallReport, Delivery, Phase, StopReason};
pub use route::{IntoRoute, Route};
pub use service::{BoxError, HttpBody, HttpService};
pub use setting::InvalidSetting;
pub use socket::{
    CloseReason, Connector, ConnectorLayer, DialError, Protocol, SocketIo, TimedResolver, TimedTcp,
};

/// The interface between the layer crates, which are released together. Not covered by semver.
#[doc(hidden)]
pub mod internal {
    pub use crate::alarm::{Alarm, AlarmGuard, set_alarm};
    pub use crate::body::Fill;
    pub use crate::call::{
        Announce, Budget, Call, CallEvent, CallObserver, Ending, ExchangeEnd, Expiry, Role, Rules,
        SlotLimit, SlotOwner, deadline_in_scope, with_deadline,
    };
    pub use crate::latency::RecentLatency;
    pub use crate::leg::{Answer, Forward, Leg, Next, Waiting};
    pub use crate::route::{PerRoute, RouteBy};
    pub use crate::service::Spare;
    pub use crate::setting::{nonzero, or_panic};
    pub use crate::site::{Found, Site, Sites};
    pub use crate::socket::{
        Admission, Dial, DialHook, Socket, SocketEvent, SocketKeeper, SocketObserver, SocketStatus,
    };
    pub use crate::surge::remove_and_shrink;
    pub use crate::sync::{AtomicUsize, Mutex, MutexGuard, Padded};
    pub use crate::table::{RouteState, RouteTable};
    pub use crate::time::{Brief, Moment, Timer};
}

/// Re-exports the types that every layer crate's API mentions.
#[doc(hidden)]
#[macro_export]
macro_rules! reexport_shared_types {
    () => {
        pub use $crate::{
            AdaptBody, AdaptBodyLayer, BoxError, CallHandle, CallReport, Connector, ConnectorLayer,
            Delivery, DialError, Error, ErrorKind, HttpBody, HttpService, IntoRoute,
            InvalidSetting, Phase, RequestBody, ResponseBody, Route, SocketIo, StopReason,
            TimedResolver, TimedTcp,
        };
    };
}
