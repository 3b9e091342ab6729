//! What one replica's calls say about it. A pure state machine.

use std::time::Duration;

use tower_outbound_core::kit::Moment;

/// Differences in latency below this are noise.
const LATENCY_FLOOR: f64 = 0.001;
/// A high latency that nothing confirms halves at this interval, so that the replica is tried again.
const LATENCY_HALF_LIFE: f64 = 5.0;
/// It does so sooner until this many calls in a row have been slow. One may have had a slow endpoint.
const CONFIRMATIONS: u8 = 5;

/// For this long after a failure a replica counts as slow, or one that fails fast would draw calls.
const FAILURE_SHADOW: Duration = Duration::from_secs(1);
const FAILURE_FACTOR: f64 = 10.0;

/// A silent replica gets another call after this long, and then twice as long. It may only be busy
/// with a slow endpoint.
const SILENCE_RETEST: Duration = Duration::from_secs(1);

/// The ejection test asks whether a replica fails this share of the calls that its peers serve.
const BAD_SHARE: f64 = 0.3;
/// The log of the odds at which it is ejected. Among healthy peers, three failures reach it.
const EJECTION_ODDS: f64 = 9.0;
/// What stays against a replica that is on trial. Among healthy peers, one more failure ejects it.
const TRIAL_EVIDENCE: f64 = 5.6;

const FIRST_EJECTION: Duration = Duration::from_secs(1);
const LONGEST_EJECTION: Duration = Duration::from_secs(30);
const TRIALS: u32 = 10;

/// A moving average of latencies in seconds, which one outlier cannot move far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Average(Option<f64>);

impl Average {
    pub(crate) fn add(&mut self, sample: Duration, weight: f64) {
        let sample = sample.as_secs_f64().max(LATENCY_FLOOR);
        self.0 = Some(self.0.map_or(sample, |it| it + weight * (sample.min(4.0 * it) - it)));
    }

    pub(crate) fn get(self) -> Option<Duration> {
        self.0.map(Duration::from_secs_f64)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Standing {
    #[default]
    Healthy,
    /// Left out until then. After that it gets one call at a time, until it has passed enough.
    Ejected { until: Moment, passed: u32 },
}

/// The calls that were sent since the last answer.
#[derive(Clone, Copy, Debug)]
struct Silence {
    first: Moment,
    last: Moment,
    calls: u32,
}

/// How a replica's peers are doing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peers {
    pub(crate) failure_rate: f64,
    /// The latest call of at least one of them succeeded.
    pub(crate) any_works: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    /// Calls that wait for their response head.
    pub(crate) pending: u32,
    pub(crate) calls: u64,
    pub(crate) failures: u64,
    pub(crate) latency: Average,
    /// Over about its last 20 calls, and its last 200.
    failure_rates: [f64; 2],
    pub(crate) standing: Standing,
    sampled_at: Option<Moment>,
    sent_at: Option<Moment>,
    slow_in_a_row: u8,
    /// When the newest call that has given a latency was sent.
    sample_sent_at: Option<Moment>,
    silence: Option<Silence>,
    /// When its latest call failed, unless that call succeeded.
    failed_at: Option<Moment>,
    /// Evidence that it is worse than its peers: a cumulative sum of log likelihood ratios.
    evidence: f64,
    /// When its latest ejection ended, and how long that was.
    last_ejection: Option<(Moment, Duration)>,
}

impl Health {
    pub(crate) fn sent(&mut self, now: Moment) {
        (self.pending, self.sent_at) = (self.pending + 1, Some(now));
        let silence = self.silence.get_or_insert(Silence { first: now, last: now, calls: 0 });
        (silence.last, silence.calls) = (now, silence.calls + 1);
    }

    /// A call has ceased to wait for its head.
    pub(crate) fn settled(&mut self, is_answered: bool) {
        self.pending -= 1;
        self.silence.take_if(|_| is_answered || self.pending == 0);
    }

    pub(crate) fn has_been_silent_since(&self, at: Moment) -> bool {
        self.silence.is_some_and(|silence| silence.first <= at)
    }

    /// A call that a later one has overtaken says more about its endpoint than about the replica.
    pub(crate) fn took(&mut self, time: Duration, typical: Average, now: Moment) {
        if self.sample_sent_at > Some(now - time) {
            return;
        }
        self.sample_sent_at = Some(now - time);
        let is_slow = typical.0.is_some_and(|typical| time.as_secs_f64() > 2.0 * typical);
        self.slow_in_a_row = if is_slow { (self.slow_in_a_row + 1).min(CONFIRMATIONS) } else { 0 };
        // A quick answer refutes a slow past at once.
        self.latency
            .0
            .take_if(|own| !is_slow && typical.0.is_some_and(|typical| *own > 2.0 * typical));
        let age = self.sampled_at.replace(now).map_or(0.0, |at| (now - at).as_secs_f64());
        self.latency.add(time, (age / LATENCY_HALF_LIFE).clamp(0.25, 1.0));
    }

    /// It has answered nothing at all for `time`, which is no outlier.
    pub(crate) fn was_silent(&mut self, time: Duration, now: Moment) {
        (self.latency, self.sample_sent_at) = (Average::default(), None);
        self.took(time, Average::default(), now);
        self.slow_in_a_row = CONFIRMATIONS;
    }

    fn count(&mut self, is_failure: bool) {
        (self.calls, self.failures) = (self.calls + 1, self.failures + u64::from(is_failure));
        for (rate, span) in self.failure_rates.iter_mut().zip([20, 200]) {
            *rate += (f64::from(u8::from(is_failure)) - *rate) / self.calls.min(span) as f64;
        }
    }

    /// The higher of the two, so that neither a sudden nor a steady rate is missed. A few calls
    /// without a failure do not show a low one.
    pub(crate) fn failure_rate(&self) -> f64 {
        self.failure_rates[0].max(self.failure_rates[1]).max(1.0 / (self.calls + 2) as f64)
    }

    pub(crate) fn succeeded(&mut self, now: Moment) {
        self.count(false);
        self.failed_at = None;
        let floor = if self.standing == Standing::Healthy { 0.0 } else { TRIAL_EVIDENCE };
        self.evidence = (self.evidence + (1.0 - BAD_SHARE).ln()).max(floor);
        if let Standing::Ejected { until, passed } = &mut self.standing {
            *passed += u32::from(now >= *until);
            if *passed == TRIALS {
                (self.standing, self.failure_rates) = (Standing::Healthy, [0.0; 2]);
            }
        }
    }

    /// A failure counts for less the more its peers fail too, and for nothing if they always do.
    pub(crate) fn failed(&mut self, peers: Peers, now: Moment) {
        self.count(true);
        self.failed_at = Some(now);
        if matches!(self.standing, Standing::Ejected { until, .. } if now < until) {
            return;
        }
        let usual = peers.failure_rate.max(0.01);
        self.evidence += ((usual + (1.0 - usual) * BAD_SHARE) / usual).ln();
        if self.evidence >= EJECTION_ODDS && peers.any_works {
            self.eject(now);
        }
    }

    fn eject(&mut self, now: Moment) {
        let recent = self.last_ejection.filter(|(ended, _)| now < *ended + 2 * LONGEST_EJECTION);
        let length = recent.map_or(FIRST_EJECTION, |(_, last)| (3 * last).min(LONGEST_EJECTION));
        self.standing = Standing::Ejected { until: now + length, passed: 0 };
        (self.last_ejection, self.evidence) = (Some((now + length, length)), TRIAL_EVIDENCE);
    }

    pub(crate) fn works(&self) -> bool {
        self.standing == Standing::Healthy && self.calls > 0 && self.failed_at.is_none()
    }

    /// Whether a call should be its next trial. One that cannot be repeated is risked only when no
    /// other has come for a second.
    pub(crate) fn wants_trial(&self, is_repeatable: bool, now: Moment) -> bool {
        let Standing::Ejected { until, .. } = self.standing else { return false };
        let risked_from = self.sent_at.map_or(until, |at| at.max(until)) + FIRST_EJECTION;
        self.pending == 0 && now >= if is_repeatable { until } else { risked_from }
    }

    /// How long a call would probably take, in seconds. `typical` is the route's latency.
    pub(crate) fn expected_latency(&self, typical: Average, now: Moment) -> f64 {
        let typical = typical.0.unwrap_or(LATENCY_FLOOR);
        let mut expected = match self.latency.0.zip(self.sampled_at) {
            Some((own, at)) if own > typical => {
                let half_life =
                    LATENCY_HALF_LIFE / f64::from(1 << (CONFIRMATIONS - self.slow_in_a_row));
                typical.max(own * (-(now - at).as_secs_f64() / half_life).exp2())
            }
            own => own.map_or(typical, |(own, _)| own),
        };
        if let Some(Silence { first, last, calls }) = self.silence
            && now < last + SILENCE_RETEST * (1 << (calls - 1).min(5))
        {
            expected = expected.max((now - first).as_secs_f64());
        }
        let has_just_failed = self.failed_at.is_some_and(|at| now < at + FAILURE_SHADOW);
        if has_just_failed { expected.max(typical) * FAILURE_FACTOR } else { expected }
    }
}
