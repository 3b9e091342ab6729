use std::time::Duration;

/// The settings of one route.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    /// Calls a second.
    pub(crate) rate: Option<f64>,
    pub(crate) burst: u32,
    pub(crate) adaptive: bool,
    pub(crate) max_queue: usize,
    pub(crate) max_pause: Duration,
}

impl Default for Config {
    fn default() -> Self {
        let max_pause = Duration::from_secs(30);
        Self { rate: None, burst: 1, adaptive: false, max_queue: 1024, max_pause }
    }
}

impl Config {
    pub(crate) fn is_on(&self) -> bool {
        self.rate.is_some() || self.adaptive
    }
}
