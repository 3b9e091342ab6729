use std::num::NonZeroU32;

use http::StatusCode;
use serde::Deserialize;
use tower_idempotent_retry::{Hedge, IdempotentRetryLayer, RetryBudget};
use tower_outbound_core::InvalidSetting;

use super::value::{Header, Plain, Size, Time, With, require};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RetrySettings {
    attempts: Option<Plain<NonZeroU32>>,
    backoff: Option<BackoffSettings>,
    outlast: Option<Time>,
    max_retry_after: Option<Time>,
    statuses: Option<Vec<Plain<u16>>>,
    key_headers: Option<Vec<Header>>,
    generate_keys: Option<Plain<bool>>,
    quote_keys: Option<Plain<bool>>,
    grpc_methods: Option<Vec<String>>,
    strict: Option<Plain<bool>>,
    replay_buffer: Option<Size>,
    buffer_responses: Option<Size>,
    drain: Option<DrainSettings>,
    budget: Option<BudgetSettings>,
    hedge: Option<HedgeSettings>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct BackoffSettings {
    first: Time,
    max: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct DrainSettings {
    bytes: Size,
    time: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct BudgetSettings {
    ratio: Plain<f64>,
    per_second: Plain<u32>,
    window: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HedgeSettings {
    after: Option<Time>,
    percentile: Option<Plain<f64>>,
    keyed: Plain<bool>,
}

impl HedgeSettings {
    fn build(self) -> Result<Hedge, InvalidSetting> {
        let hedge = match (self.after, self.percentile) {
            (Some(delay), None) => Hedge::after(delay.0),
            (None, Some(percentile)) => Hedge::try_at_percentile(percentile.0)?,
            _ => return Err(InvalidSetting::new("hedge", "needs either `after` or `percentile`")),
        };
        Ok(hedge.keyed(self.keyed.0))
    }
}

fn error_status(Plain(code): &Plain<u16>) -> Result<StatusCode, InvalidSetting> {
    let status =
        StatusCode::from_u16(*code).ok().filter(|it| it.is_client_error() || it.is_server_error());
    status.ok_or_else(|| InvalidSetting::new("statuses", format!("{code} is not an error status")))
}

impl RetrySettings {
    pub(super) fn generates_keys(&self) -> bool {
        self.generate_keys == Some(Plain(true))
    }

    pub(super) fn apply(
        &self,
        layer: IdempotentRetryLayer,
    ) -> Result<IdempotentRetryLayer, InvalidSetting> {
        let has_second_attempt = self.attempts != Some(Plain(NonZeroU32::MIN));
        require(
            has_second_attempt || self.hedge.is_none(),
            "hedge",
            "needs at least 2 `attempts`",
        )?;
        let has_key_header = self.key_headers.as_ref().is_none_or(|names| !names.is_empty());
        require(
            has_key_header || !self.generates_keys(),
            "generate_keys",
            "needs one of `key_headers`",
        )?;

        layer
            .with(self.attempts, |it, attempts| it.attempts(attempts.0.get()))
            .try_with(self.backoff, |it, backoff| it.try_backoff(backoff.first.0, backoff.max.0))?
            .with(self.outlast, |it, blip| it.outlast(blip.0))
            .with(self.max_retry_after, |it, wait| it.max_retry_after(wait.0))
            .try_with(self.statuses.as_ref(), |it, codes| {
                Ok(it.statuses(codes.iter().map(error_status).collect::<Result<Vec<_>, _>>()?))
            })?
            .with(self.key_headers.clone(), |it, names| {
                it.key_headers(names.into_iter().map(|name| name.0))
            })
            .with(self.generate_keys, |it, value| it.generate_keys(value.0))
            .with(self.quote_keys, |it, value| it.quote_keys(value.0))
            .try_with(self.grpc_methods.as_ref(), |it, methods| it.try_grpc_methods(methods))?
            .with(self.strict, |it, value| it.strict(value.0))
            .with(self.replay_buffer, |it, value| it.replay_buffer(value.get()))
            .with(self.buffer_responses, |it, value| it.buffer_responses(value.get()))
            .with(self.drain, |it, drain| it.drain(drain.bytes.get(), drain.time.0))
            .try_with(self.budget, |it, budget| {
                Ok(it.budget(RetryBudget::try_new(
                    budget.ratio.0,
                    budget.per_second.0,
                    budget.window.0,
                )?))
            })?
            .try_with(self.hedge, |it, hedge| Ok(it.hedge(hedge.build()?)))
    }
}
