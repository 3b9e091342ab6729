//! Retry or stop: the decision about an outcome that is worth another attempt. No I/O.

use std::time::Duration;

use tower_outbound_core::kit::Pushback;
use tower_outbound_core::{Delivery, StopReason};

use crate::config::Config;
use crate::eligibility::Eligibility;

/// How often one call joins another's dial anew. The server sees nothing of that.
const MAX_ABANDONED_DIALS: u32 = 32;

/// Timers are this coarse.
const TICK: Duration = Duration::from_millis(1);

/// What the call has used so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) retries: u32,
    /// Since the start, or since gRPC pushback.
    pub(crate) backoffs: u32,
    pub(crate) has_resent: bool,
    pub(crate) abandoned_dials: u32,
}

/// A failure that says nothing about the upstream's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mishap {
    StaleConnection,
    /// gRPC retries the first of these transparently.
    RefusedGrpcStream,
    AbandonedDial,
}

pub(crate) struct Situation {
    pub(crate) eligibility: Eligibility,
    /// Over all attempts so far.
    pub(crate) delivery: Delivery,
    pub(crate) mishap: Option<Mishap>,
    pub(crate) pushback: Pushback,
    pub(crate) time_left: Option<Duration>,
    pub(crate) since_first_failure: Duration,
    pub(crate) last_attempt_took: Duration,
    /// Random, from 0 to 1.
    pub(crate) jitter: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// At once, and at no cost in attempts or budget.
    Resend(Mishap),
    RetryAfter(Duration),
}

pub(crate) fn decide(now: &Situation, tally: Tally, config: &Config) -> Result<Step, StopReason> {
    let proven_harmless = now.delivery.is_unprocessed() && !config.strict;
    match now.eligibility {
        Eligibility::Forbidden => return Err(StopReason::Forbidden),
        Eligibility::NotIdempotent if !proven_harmless => return Err(StopReason::NotIdempotent),
        Eligibility::ConditionalWrite if !proven_harmless => {
            return Err(StopReason::ConditionalWrite);
        }
        _ => {}
    }
    let is_free = |mishap: &Mishap| match mishap {
        Mishap::AbandonedDial => tally.abandoned_dials < MAX_ABANDONED_DIALS,
        Mishap::StaleConnection | Mishap::RefusedGrpcStream => !tally.has_resent,
    };
    let free = now.mishap.filter(is_free).filter(|_| config.attempts > 1);
    if free.is_none() && tally.retries + 1 >= config.attempts {
        return Err(StopReason::AttemptsExhausted);
    }
    let backoff = backoff(now, tally, config);
    // What the server asks for, and what we would like.
    let (least, wanted) = match now.pushback {
        _ if free.is_some() => (Duration::ZERO, Duration::ZERO),
        Pushback::None => (Duration::ZERO, backoff),
        // Calls that were told the same time must not all come back together.
        Pushback::AtLeast(wait) if wait <= config.max_retry_after => {
            (wait, backoff.max(scale(wait, 1.0 + now.jitter / 10.0)))
        }
        Pushback::Exactly(wait) if wait <= config.max_retry_after => (wait, wait),
        _ => return Err(StopReason::ServerPushback),
    };
    let wait = match now.time_left {
        Some(left) if left <= least.saturating_add(TICK) => return Err(StopReason::Deadline),
        Some(left) => {
            let for_attempt = now.last_attempt_took.saturating_mul(2).clamp(left / 4, left / 2);
            wanted.min(left.saturating_sub(for_attempt + TICK)).max(least)
        }
        None => wanted,
    };
    Ok(free.map_or(Step::RetryAfter(wait), Step::Resend))
}

fn backoff(now: &Situation, tally: Tally, config: &Config) -> Duration {
    let (first, max) = config.backoff();
    let bound = first.saturating_mul(2u32.saturating_pow(tally.backoffs)).min(max);
    let is_last_of_several = tally.backoffs > 0 && tally.retries + 2 == config.attempts;
    let blip = if is_last_of_several { config.outlast() } else { Duration::ZERO };
    scale(bound, now.jitter)
        .max(scale(blip, 1.0 + now.jitter / 2.0).saturating_sub(now.since_first_failure))
}

fn scale(duration: Duration, factor: f64) -> Duration {
    Duration::try_from_secs_f64(duration.as_secs_f64() * factor).unwrap_or(duration)
}
