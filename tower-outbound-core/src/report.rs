//! What happened to a call: where its time went and how far its request got.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use http::{StatusCode, Version};
use smallvec::SmallVec;

use crate::phase::{Delivery, ErrorKind, Phase, StopReason};
use crate::time::Brief;

/// The time in each phase, in nanoseconds.
#[derive(Clone, Default)]
pub(crate) struct PhaseTimes {
    fixed: [u64; Phase::ALL.len()],
    visited: u16,
    waits: Vec<(Phase, u64)>,
}

impl PhaseTimes {
    #[inline]
    pub(crate) fn add(&mut self, phase: Phase, nanos: u64) {
        if let Some(index) = phase.index() {
            self.visited |= 1 << index;
            self.fixed[index] = self.fixed[index].saturating_add(nanos);
        } else if let Some((_, sum)) = self.waits.iter_mut().find(|(wait, _)| *wait == phase) {
            *sum = sum.saturating_add(nanos);
        } else {
            self.waits.push((phase, nanos));
        }
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Phase, u64)> + '_ {
        let mut left = self.visited;
        self.waits.iter().copied().chain(std::iter::from_fn(move || {
            let index = left.trailing_zeros() as usize;
            left &= left.checked_sub(1)?;
            Some((Phase::ALL[index], self.fixed[index]))
        }))
    }

    pub(crate) fn sum(&self, counts: impl Fn(Phase) -> bool) -> Duration {
        Duration::from_nanos(self.iter().filter(|it| counts(it.0)).map(|it| it.1).sum())
    }

    /// Counts the steps of a dial that the call did not use as plain waiting.
    pub(crate) fn disown_dial(&mut self) {
        for index in [Phase::Dns, Phase::Tcp, Phase::Tls].into_iter().filter_map(Phase::index) {
            if self.visited & (1 << index) != 0 {
                self.visited &= !(1 << index);
                let nanos = std::mem::take(&mut self.fixed[index]);
                self.add(Phase::Connect, nanos);
            }
        }
    }
}

/// The connection that carries an attempt, as far as the transport knows it.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectionInfo {
    /// The address at its other end.
    pub peer: Option<SocketAddr>,
    /// Tells it from the transport's other connections.
    pub id: Option<u64>,
    /// Whether it came from the pool.
    pub reused: Option<bool>,
    /// How long its dial took, if it was dialled for this attempt.
    pub dial: Option<Duration>,
}

/// One attempt of a call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttemptReport {
    /// The address that it went to. Needs our pool or a connector layer.
    pub peer: Option<SocketAddr>,
    /// A number that is the same for attempts on one connection.
    pub connection: Option<u64>,
    /// The status of its response.
    pub status: Option<StatusCode>,
    /// Its `grpc-status`.
    pub grpc_status: Option<u8>,
    /// How it failed.
    pub error: Option<ErrorKind>,
    /// How far it got.
    pub delivery: Delivery,
    /// How long it took, without the backoff.
    pub time: Duration,
}

/// What happened to one call so far. Prints as a small waterfall.
///
/// Every figure that the layers in use cannot know is `None`. Times add up over all attempts.
#[derive(Clone)]
pub struct CallReport {
    pub(crate) times: PhaseTimes,
    pub(crate) phase: Phase,
    pub(crate) delivery: Delivery,
    pub(crate) history: SmallVec<[AttemptReport; 1]>,
    pub(crate) stop: Option<StopReason>,
    pub(crate) reused: Option<bool>,
    pub(crate) version: Option<Version>,
    pub(crate) status: Option<StatusCode>,
    pub(crate) total: Option<Duration>,
    pub(crate) dial: Option<Duration>,
    pub(crate) server: Option<Duration>,
    pub(crate) uploaded: u64,
}

impl CallReport {
    /// The report of a request that has got no further than `phase`.
    pub(crate) fn unsent(phase: Phase) -> Self {
        Self {
            times: PhaseTimes::default(),
            phase,
            delivery: Delivery::NeverSent,
            history: SmallVec::new(),
            stop: None,
            reused: None,
            version: None,
            status: None,
            total: None,
            dial: None,
            server: None,
            uploaded: 0,
        }
    }

    /// The time spent in `phase`, if the call was ever in it.
    #[inline]
    pub fn spent(&self, phase: Phase) -> Option<Duration> {
        self.phases().find(|(other, _)| *other == phase).map(|(_, time)| time)
    }

    /// Every phase that the call was in, with its time.
    #[inline]
    pub fn phases(&self) -> impl Iterator<Item = (Phase, Duration)> + '_ {
        self.times.iter().map(|(phase, nanos)| (phase, Duration::from_nanos(nanos)))
    }

    /// Each attempt, oldest first. It shows whether an earlier one may have been applied.
    pub fn history(&self) -> &[AttemptReport] {
        &self.history
    }

    /// The address that the latest attempt went to.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.history.last()?.peer
    }

    /// How many bytes of the request body the latest attempt has passed to its connection.
    pub fn uploaded(&self) -> u64 {
        self.uploaded
    }

    /// The time from the start of the call to its end, or to now.
    pub fn total(&self) -> Option<Duration> {
        self.total
    }

    /// How long the dial took, DNS and TLS included, if this call opened its own connection.
    pub fn dial(&self) -> Option<Duration> {
        self.dial
    }

    /// The phase that the call is in, or ended in.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// How far the request got.
    pub fn delivery(&self) -> Delivery {
        self.delivery
    }

    /// How many attempts were started, hedges and resends included.
    pub fn attempts(&self) -> u32 {
        self.history.len().max(1) as u32
    }

    /// Why there was no further attempt. `None` without a layer that retries.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.stop
    }

    /// Whether the connection came from the pool (`true`) or was dialled for this call.
    pub fn reused(&self) -> Option<bool> {
        self.reused
    }

    /// The protocol of the response.
    pub fn version(&self) -> Option<Version> {
        self.version
    }

    /// The status of the response.
    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    /// The time that the server claims in its `Server-Timing` header. Needs the metrics layer.
    pub fn server_time(&self) -> Option<Duration> {
        self.server
    }

    /// The client's time minus [`server_time`](Self::server_time).
    pub fn outside_server(&self) -> Option<Duration> {
        Some(self.total?.saturating_sub(self.server?))
    }
}

impl fmt::Debug for CallReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("CallReport");
        out.field("phase", &self.phase).field("delivery", &self.delivery);
        out.field("attempts", &self.attempts()).field("stop_reason", &self.stop);
        for (phase, time) in self.phases() {
            out.field(phase.as_str(), &time);
        }
        out.field("reused", &self.reused).finish_non_exhaustive()
    }
}

impl fmt::Display for CallReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const WIDTH: f64 = 32.0;
        let whole: Duration = self.phases().map(|(_, time)| time).sum();
        let column = |time: Duration| (time.div_duration_f64(whole) * WIDTH).round() as usize;
        let mut before = Duration::ZERO;
        for (phase, time) in self.phases() {
            let (start, end) = (column(before), column(before + time));
            let bar = if end > start { "#".repeat(end - start) } else { "|".into() };
            writeln!(f, "{phase:<8}{:>9}  {:start$}{bar}", Brief(time), "")?;
            before += time;
        }
        let plural = if self.attempts() == 1 { "" } else { "s" };
        let mut facts = vec![format!("{} attempt{plural}", self.attempts())];
        facts.extend(self.version.map(|version| format!("{version:?}")));
        let connection = |reused| if reused { "reused connection" } else { "new connection" };
        facts.extend(self.reused.map(|reused| connection(reused).into()));
        facts.extend(self.peer().map(|peer| format!("to {peer}")));
        if let (Some(server), Some(outside)) = (self.server, self.outside_server()) {
            facts.push(format!("{} in the server, {} outside it", Brief(server), Brief(outside)));
        }
        if let Some(total) = self.total {
            write!(f, "{:<8}{:>9}  ", "total", Brief(total))?;
        }
        f.write_str(&facts.join(", "))
    }
}
