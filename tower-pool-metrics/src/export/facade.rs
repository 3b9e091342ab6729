//! Export through the `metrics` facade.

use metrics::{Label, Unit};

use super::instruments::{DEFINITIONS, Definition, Instrument, Kind};
use super::{Series, Sink, Value};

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
                let counter = metrics::counter!(name, labels);
                Box::new(move |value| counter.increment(value as u64))
            }
            Kind::Gauge => {
                metrics::describe_gauge!(name, description);
                let gauge = metrics::gauge!(name, labels);
                Box::new(move |value| gauge.increment(value))
            }
            Kind::Histogram(_) => {
                metrics::describe_histogram!(name, Unit::Seconds, description);
                let histogram = metrics::histogram!(name, labels);
                Box::new(move |value| histogram.record(value))
            }
        }
    }
}
