//! Values that several tables have.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use http::HeaderName;
use serde::{Deserialize, Deserializer};
use serde_with::{DeserializeAs, DisplayFromStr, PickFirst, Same};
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

/// A number or a truth value, or the same as text, as environment variables give it.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(super) struct Plain<T>(pub(super) T);

#[derive(Deserialize)]
#[serde(transparent)]
struct Untidy<T>(T);

impl<T: FromStr> FromStr for Untidy<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.trim().to_ascii_lowercase().parse().map(Self)
    }
}

impl<'de, T: Deserialize<'de> + FromStr<Err: Display>> Deserialize<'de> for Plain<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        PickFirst::<(Same, DisplayFromStr)>::deserialize_as(input).map(|Untidy(value)| Self(value))
    }
}

/// A number of bytes, such as `262144` or `"256KiB"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(transparent)]
pub(super) struct Size(ByteSize);

impl Size {
    pub(super) fn get(self) -> usize {
        self.0.as_u64().try_into().unwrap_or(usize::MAX)
    }
}

/// A table, unless it is empty.
pub(super) fn given<T: Default + PartialEq>(table: &T) -> Option<&T> {
    Some(table).filter(|table| **table != T::default())
}

pub(super) fn within(table: &str) -> impl Fn(InvalidSetting) -> InvalidSetting {
    move |invalid| invalid.within(table)
}
