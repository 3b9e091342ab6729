//! Retry or stop: the decision about an outcome that is worth another attempt. No I/O.

use std::time::Duration;

use tower_outbound_core::{Delivery, StopReason};

use crate::config::Config;
use crate::eligibility::Eligibility;
use crate::pushback::Pushback;

/// How often one call is sent again for the pool's sake. Each time uses up a dead connection, or
/// the dial of another call.
const MAX_FREE_RESENDS: u32 = 32;

/// Attempts made so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) retries: u32,
    pub(crate) free_resends: u32,
}

pub(crate) struct Situation {
    pub(crate) eligibility: Eligibility,
    /// Over all attempts so far.
    pub(crate) delivery: Delivery,
    pub(crate) pool_mishap: bool,
    pub(crate) pushback: Pushback,
    pub(crate) time_left: Option<Duration>,
    /// Random, from 0 to 1.
    pub(crate) jitter: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// At once, and at no cost in attempts or budget.
    Resend,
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
    let next = if now.pool_mishap && config.attempts > 1 && tally.free_resends < MAX_FREE_RESENDS {
        Step::Resend
    } else if tally.retries + 1 >= config.attempts {
        return Err(StopReason::AttemptsExhausted);
    } else {
        let bound = config.first_backoff.saturating_mul(2u32.saturating_pow(tally.retries));
        let backoff = scale(bound.min(config.max_backoff), now.jitter);
        Step::RetryAfter(match now.pushback {
            Pushback::None => backoff,
            Pushback::AtLeast(wait) if wait <= config.max_retry_after => wait.max(backoff),
            Pushback::Exactly(wait) if wait <= config.max_retry_after => wait,
            _ => return Err(StopReason::ServerPushback),
        })
    };
    let wait = if let Step::RetryAfter(wait) = next { wait } else { Duration::ZERO };
    // Timers are a millisecond coarse.
    if now.time_left.is_some_and(|left| left <= wait.saturating_add(Duration::from_millis(1))) {
        return Err(StopReason::Deadline);
    }
    Ok(next)
}

fn scale(duration: Duration, factor: f64) -> Duration {
    Duration::try_from_secs_f64(duration.as_secs_f64() * factor).unwrap_or(duration)
}
