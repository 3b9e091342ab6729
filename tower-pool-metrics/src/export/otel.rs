//! Export through OpenTelemetry.

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter, UpDownCounter};

use super::instruments::{DEFINITIONS, Definition, Instrument, Kind};
use super::{Series, Sink, Value};

#[derive(Debug)]
pub(crate) struct Otel(Vec<Handle>);

#[derive(Clone, Debug)]
enum Handle {
    Counter(Counter<u64>),
    Gauge(UpDownCounter<i64>),
    Histogram(Histogram<f64>),
}

impl Otel {
    pub(crate) fn new(meter: &Meter) -> Self {
        let build = |&Definition { name, kind, unit, description }: &Definition| match kind {
            Kind::Counter => Handle::Counter(
                meter.u64_counter(name).with_unit(unit).with_description(description).build(),
            ),
            Kind::Gauge => Handle::Gauge(
                meter
                    .i64_up_down_counter(name)
                    .with_unit(unit)
                    .with_description(description)
                    .build(),
            ),
            Kind::Histogram(buckets) => {
                let histogram =
                    meter.f64_histogram(name).with_unit(unit).with_description(description);
                Handle::Histogram(histogram.with_boundaries(buckets.to_vec()).build())
            }
        };
        Self(DEFINITIONS.iter().map(build).collect())
    }
}

impl Sink for Otel {
    fn series(&self, instrument: Instrument, labels: &[(&'static str, Value)]) -> Series {
        let attribute = |(name, value): &(&'static str, Value)| match value {
            Value::Text(text) => KeyValue::new(*name, text.clone()),
            Value::Number(number) => KeyValue::new(*name, i64::from(*number)),
        };
        let attributes: Vec<_> = labels.iter().map(attribute).collect();
        match self.0[instrument as usize].clone() {
            Handle::Counter(counter) => {
                Box::new(move |value| counter.add(value as u64, &attributes))
            }
            Handle::Gauge(gauge) => Box::new(move |value| gauge.add(value as i64, &attributes)),
            Handle::Histogram(histogram) => {
                Box::new(move |value| histogram.record(value, &attributes))
            }
        }
    }
}
