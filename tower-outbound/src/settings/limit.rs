use std::num::NonZeroUsize;

use serde::Deserialize;
use tower_outbound_core::{InvalidSetting, Route};
use tower_route_limit::{Adaptive, Fairness, RouteLimitLayer};

use super::lanes::LaneSettings;
use super::value::{Plain, Positive, Size, With, require};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LimitSettings {
    calls: Option<Plain<NonZeroUsize>>,
    fairness: Option<String>,
    max_queue: Option<Plain<usize>>,
    queue_timeout: Option<Positive>,
    shed: Option<Plain<bool>>,
    release_at_head: Option<Plain<bool>>,
    read_ahead: Option<Size>,
    idle_timeout: Option<Positive>,
    max_age: Option<Positive>,
    total_calls: Option<Plain<NonZeroUsize>>,
    total_sockets: Option<Plain<NonZeroUsize>>,
    total_idle_sockets: Option<Plain<NonZeroUsize>>,
    adaptive: Option<AdaptiveSettings>,
    pub(super) lanes: Vec<LaneSettings>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct AdaptiveSettings {
    min: Plain<usize>,
    max: Plain<usize>,
}

/// What a running limit can take.
pub(super) enum LimitChange {
    Calls(Option<Route>, usize),
    Lane(String, usize),
    Total(usize),
}

fn fairness(text: &str) -> Result<Fairness, InvalidSetting> {
    match &*text.trim().to_ascii_lowercase() {
        "fair" => Ok(Fairness::Fair),
        "unfair" => Ok(Fairness::Unfair),
        _ => Err(InvalidSetting::new(
            "fairness",
            format!("{text:?} is neither \"fair\" nor \"unfair\""),
        )),
    }
}

impl LimitSettings {
    pub(super) fn require_no_totals(&self) -> Result<(), InvalidSetting> {
        let problem = "applies to all routes, so set it in the top `limit` table";
        require(self.total_calls.is_none(), "total_calls", problem)?;
        require(self.total_idle_sockets.is_none(), "total_idle_sockets", problem)?;
        require(self.total_sockets.is_none(), "total_sockets", problem)
    }

    pub(super) fn apply(&self, layer: RouteLimitLayer) -> Result<RouteLimitLayer, InvalidSetting> {
        let can_wait = self.max_queue != Some(Plain(0));
        require(
            can_wait || self.queue_timeout.is_none(),
            "queue_timeout",
            "means nothing with `max_queue = 0`",
        )?;
        let within_total = self.total_calls.is_none() || self.calls <= self.total_calls;
        require(within_total, "calls", "is greater than `total_calls`")?;

        let layer = layer
            .with(self.calls, |it, calls| it.limit(calls.0.get()))
            .try_with(self.fairness.as_deref(), |it, text| Ok(it.fairness(fairness(text)?)))?
            .with(self.max_queue, |it, value| it.max_queue(value.0))
            .with(self.queue_timeout, |it, timeout| it.queue_timeout(timeout.0))
            .with(self.shed, |it, value| it.shed(value.0))
            .with(self.release_at_head, |it, value| it.release_at_head(value.0))
            .with(self.read_ahead, |it, value| {
                it.read_ahead(value.get().try_into().unwrap_or(u32::MAX))
            })
            .with(self.idle_timeout, |it, timeout| it.idle_timeout(timeout.0))
            .with(self.max_age, |it, age| it.max_age(age.0))
            .with(self.total_calls, |it, calls| it.total_calls(calls.0.get()))
            .with(self.total_sockets, |it, sockets| it.total_sockets(sockets.0.get()))
            .with(self.total_idle_sockets, |it, sockets| it.total_idle_sockets(sockets.0.get()))
            .try_with(
                self.adaptive,
                |it, AdaptiveSettings { min: Plain(min), max: Plain(max) }| {
                    let adaptive = Adaptive::try_new(min, max)?;
                    let starts_within =
                        self.calls.is_none_or(|calls| (min..=max).contains(&calls.0.get()));
                    require(starts_within, "calls", "is outside the bounds of `adaptive`")?;
                    Ok(it.adaptive(adaptive))
                },
            )?;
        self.lanes.iter().try_fold(layer, |layer, lane| layer.try_lane(lane.lane()))
    }

    /// With the `calls` of `top`, if it is a route's table and has none. The limit layer keeps such a
    /// route's size apart.
    pub(super) fn with_calls_of(self, top: &Self) -> Self {
        Self { calls: self.calls.or(top.calls), ..self }
    }

    /// What turns these settings of `route`, or else of the top table, into `new`.
    pub(super) fn changes_to(
        &self,
        new: &Self,
        route: Option<&Route>,
    ) -> Result<Vec<LimitChange>, InvalidSetting> {
        const FIXED: &str = "cannot change while the client runs";
        macro_rules! fixed {
            ($($key:ident)*) => {
                // Destructured, so that a new key cannot be forgotten.
                let Self { $($key,)* calls: _, total_calls: _, lanes: _ } = new;
                $(require(self.$key == *$key, stringify!($key), FIXED)?;)*
            };
        }
        fixed!(fairness max_queue queue_timeout shed release_at_head read_ahead idle_timeout max_age total_sockets total_idle_sockets adaptive);
        require(
            self.calls.is_none() || new.calls.is_some(),
            "calls",
            "can change but not go while the client runs",
        )?;
        require(
            self.total_calls.is_some() == new.total_calls.is_some(),
            "total_calls",
            "can change but not come or go while the client runs",
        )?;
        require(
            self.lanes
                .iter()
                .map(LaneSettings::shape)
                .eq(new.lanes.iter().map(LaneSettings::shape)),
            "lanes",
            FIXED,
        )?;

        let changed = |old: Option<Plain<NonZeroUsize>>, new: Option<_>| {
            new.filter(|_| new != old).map(|it: Plain<NonZeroUsize>| it.0.get())
        };
        let calls =
            changed(self.calls, new.calls).map(|calls| LimitChange::Calls(route.cloned(), calls));
        let mut changes: Vec<_> = calls
            .into_iter()
            .chain(changed(self.total_calls, new.total_calls).map(LimitChange::Total))
            .collect();
        for (old, new) in
            self.lanes.iter().zip(&new.lanes).filter(|(old, new)| old.calls != new.calls)
        {
            // A lane's size changes on every route that has a lane of that name.
            require(
                route.is_none(),
                "lanes",
                "can change their `calls` only in the top table while the client runs",
            )?;
            changes.push(LimitChange::Lane(old.name.clone(), new.calls.0.get()));
        }
        Ok(changes)
    }
}
