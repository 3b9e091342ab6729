//! Export through the `metrics` facade.

use std::time::{Duration, Instant};

use metrics::{Label, Unit};
use tower_outbound_core::internal::Mutex;

use super::instruments::{DEFINITIONS, Definition, Instrument, Kind};
use super::{Series, Sink, Value};

/// A recorder may drop a series that has been idle, and its handle then writes to nothing. So one
/// that has been idle for this long, by the recorder's clock and not tokio's, is registered anew.
const RENEW_AFTER: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Facade;

impl Sink for Facade {
    fn series(&self, instrument: Instrument, labels: &[(&'static str, Value)]) -> Series {
        let Definition { name, kind, description, .. } = DEFINITIONS[instrument as usize];
        let label = |(name, value): &(&'static str, Value)| match value {
            Value::Text(text) => Label::new(*name, text.clone()),
            Value::Number(number) => Label::new(*name, number.to_string()),
        };
        let labels: Vec<_> = labels.iter().map(label).collect();
        match kind {
            Kind::Counter => {
                metrics::describe_counter!(name, description);
                renewed(
                    move |_| metrics::counter!(name, labels.clone()),
                    |it, value| it.increment(value as u64),
                )
            }
            Kind::Gauge => {
                metrics::describe_gauge!(name, description);
                // Our share moves to the new handle, which changes nothing if it is the same series.
                let register = move |earlier: Option<(&metrics::Gauge, f64)>| {
                    let gauge = metrics::gauge!(name, labels.clone());
                    if let Some((earlier, share)) = earlier {
                        gauge.increment(share);
                        earlier.decrement(share);
                    }
                    gauge
                };
                renewed(register, |it, value| it.increment(value))
            }
            Kind::Histogram(_) => {
                metrics::describe_histogram!(name, Unit::Seconds, description);
                renewed(
                    move |_| metrics::histogram!(name, labels.clone()),
                    |it, value| it.record(value),
                )
            }
        }
    }
}

/// `register` is given the earlier handle, and the sum of what has been measured.
fn renewed<H: Send + 'static>(
    register: impl Fn(Option<(&H, f64)>) -> H + Send + Sync + 'static,
    measure: fn(&H, f64),
) -> Series {
    let state = Mutex::new((register(None), 0.0, Instant::now()));
    Box::new(move |value| {
        let ((handle, sum, used_at), now) = (&mut *state.lock(), Instant::now());
        if now - std::mem::replace(used_at, now) >= RENEW_AFTER {
            *handle = register(Some((handle, *sum)));
        }
        *sum += value;
        measure(handle, value);
    })
}
