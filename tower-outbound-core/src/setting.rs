//! Refusing nonsense settings.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A setting that cannot work. The message names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidSetting {
    setting: String,
    problem: String,
}

impl InvalidSetting {
    /// Refuses `setting`. `problem` says why, such as "must be greater than zero".
    pub fn new(setting: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { setting: setting.into(), problem: problem.into() }
    }

    /// Puts the name of a table before that of the setting.
    #[must_use]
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

/// Panics with the message of an invalid setting. For builder methods, whose arguments the
/// programmer writes.
#[track_caller]
pub fn or_panic<T>(checked: Result<T, InvalidSetting>) -> T {
    match checked {
        Ok(value) => value,
        Err(invalid) => panic!("{invalid}"),
    }
}

/// The state that a layer's clones and services share. It is made from the layer's settings when
/// it is first needed, and a later setting starts another.
#[derive(Debug)]
pub struct LayerState<T> {
    state: Arc<OnceLock<Arc<T>>>,
    is_handed_out: AtomicBool,
}

impl<T> LayerState<T> {
    /// The state, for a service.
    pub fn get(&self, make: impl FnOnce() -> T) -> &Arc<T> {
        self.state.get_or_init(|| Arc::new(make()))
    }

    /// The state, for a handle or a connector layer. Those must go on sharing it with this layer.
    pub fn hand_out(&self, make: impl FnOnce() -> T) -> &Arc<T> {
        self.is_handed_out.store(true, Relaxed);
        self.get(make)
    }

    /// Starts another because `setting` changes. Refused if this one has been handed out.
    pub fn reset(&mut self, setting: &str) -> Result<(), InvalidSetting> {
        if *self.is_handed_out.get_mut() {
            let problem =
                "comes after a handle or connector layer was taken, which would not follow it";
            return Err(InvalidSetting::new(setting, problem));
        }
        self.state = Arc::default();
        Ok(())
    }
}

impl<T> Clone for LayerState<T> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), is_handed_out: self.is_handed_out.load(Relaxed).into() }
    }
}

impl<T> Default for LayerState<T> {
    fn default() -> Self {
        Self { state: Arc::default(), is_handed_out: AtomicBool::new(false) }
    }
}
