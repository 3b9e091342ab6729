//! Refusing nonsense settings.

use std::fmt;

/// A setting that cannot work. The message names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidSetting {
    setting: String,
    problem: String,
}

impl InvalidSetting {
    #[doc(hidden)]
    pub fn new(setting: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { setting: setting.into(), problem: problem.into() }
    }

    #[doc(hidden)]
    pub fn within(self, table: &str) -> Self {
        Self { setting: format!("{table}.{}", self.setting), ..self }
    }

    /// The name of the setting.
    pub fn setting(&self) -> &str {
        &self.setting
    }
}

impl fmt::Display for InvalidSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid setting `{}`: {}", self.setting, self.problem)
    }
}

impl std::error::Error for InvalidSetting {}

/// Refuses a count or duration of zero.
pub fn nonzero<T: Default + PartialEq>(setting: &str, value: T) -> Result<T, InvalidSetting> {
    if value == T::default() {
        return Err(InvalidSetting::new(setting, "must be greater than zero"));
    }
    Ok(value)
}

/// For builder methods, whose arguments are written by the programmer.
#[track_caller]
pub fn or_panic<T>(checked: Result<T, InvalidSetting>) -> T {
    match checked {
        Ok(value) => value,
        Err(invalid) => panic!("{invalid}"),
    }
}
