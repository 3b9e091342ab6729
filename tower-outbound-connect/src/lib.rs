#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each module uses only those in the groups above its own.
mod socket;

mod adapter;

mod io;

mod dial;

mod connector;
mod stages;

pub use adapter::{ADAPTER, SOCKET_ADAPTER};
pub use connector::{Connector, ConnectorLayer};
pub use io::SocketIo;
pub use socket::{CloseReason, Protocol};
pub use stages::{DialAddress, TimedResolver, TimedTcp};

pub use crate::adapter::DialError;

/// The types that every layer crate's API mentions.
pub mod shared {
    pub use tower_outbound_core::{
        AdaptBody, AdaptBodyLayer, AttemptReport, BoxError, CallHandle, CallReport, Delivery,
        Error, ErrorKind, HttpBody, HttpService, IntoRoute, InvalidSetting, Phase, RequestBody,
        ResponseBody, Route, StopReason,
    };

    pub use crate::{Connector, ConnectorLayer, DialError, SocketIo, TimedResolver, TimedTcp};
}

/// How our pool and our connector layers attach to dials and sockets. Not covered by semver.
#[doc(hidden)]
pub mod internal {
    pub use crate::adapter::{AwaitedDial, ReportedFuture, Sending, Symptom};
    pub use crate::connector::{Admission, DialHook, ReplicaFigures, ReplicaSource};
    pub use crate::dial::{Dial, DialTimeout, dial_timeout};
    pub use crate::io::is_plain;
    pub use crate::socket::{Group, Lease, Socket, SocketEvent, SocketObserver, SocketStatus};
}
