//! Values that several tables have.

use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;
use tower_outbound_core::InvalidSetting;

/// A duration such as `"250ms"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(transparent)]
pub(super) struct Time(#[serde(with = "humantime_serde")] pub(super) Duration);

/// A duration above zero.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
#[serde(try_from = "Time")]
pub(super) struct Positive(pub(super) Duration);

impl TryFrom<Time> for Positive {
    type Error = &'static str;

    fn try_from(Time(duration): Time) -> Result<Self, &'static str> {
        if duration.is_zero() {
            Err("expected a duration greater than zero")
        } else {
            Ok(Self(duration))
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Header(pub(super) HeaderName);

impl TryFrom<String> for Header {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.trim().parse().map(Self).map_err(|_| format!("{name:?} is not a header name"))
    }
}

pub(super) fn require(holds: bool, setting: &str, otherwise: &str) -> Result<(), InvalidSetting> {
    if holds { Ok(()) } else { Err(InvalidSetting::new(setting, otherwise)) }
}

/// Calls a builder method if its setting is present.
pub(super) trait With: Sized {
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }

    fn try_with<T>(
        self,
        value: Option<T>,
        set: impl FnOnce(Self, T) -> Result<Self, InvalidSetting>,
    ) -> Result<Self, InvalidSetting> {
        match value {
            Some(value) => set(self, value),
            None => Ok(self),
        }
    }
}

impl<L> With for L {}
