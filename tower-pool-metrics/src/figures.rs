//! What layers have noted of their own state, such as a limit.

use std::collections::BTreeMap;

use tower_outbound_core::kit::{Figure, Moment};

/// Each part of each figure as the latest call met it, and when that call began.
#[derive(Clone, Default)]
pub(crate) struct Figures(Vec<(Figure, Moment)>);

impl Figures {
    /// Returns by how much the figure has changed.
    #[inline]
    pub(crate) fn note(&mut self, figure: Figure, began: Moment) -> f64 {
        let is_it = |(it, _): &&mut (Figure, _)| (it.part, it.name) == (figure.part, figure.name);
        match self.0.iter_mut().find(is_it) {
            Some(known) if known.1 > began => 0.0,
            Some(known) => figure.value - std::mem::replace(known, (figure, began)).0.value,
            None => {
                self.0.push((figure, began));
                figure.value
            }
        }
    }

    /// Takes in what another thread has seen of the same route.
    pub(crate) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(figure, began)| _ = self.note(*figure, *began));
    }

    /// Adds the figures of another route.
    pub(crate) fn add(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }

    pub(crate) fn parts(&self, name: &str) -> impl Iterator<Item = f64> {
        self.0.iter().filter(move |(it, _)| it.name == name).map(|(it, _)| it.value)
    }

    pub(crate) fn get(&self, name: &str) -> Option<f64> {
        self.parts(name).reduce(|sum, part| sum + part)
    }

    pub(crate) fn sums(&self) -> BTreeMap<&'static str, f64> {
        self.0.iter().filter_map(|(it, _)| Some((it.name, self.get(it.name)?))).collect()
    }
}
