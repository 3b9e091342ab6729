//! What happened to a call: where its time went and how far its request got.

use std::fmt;
use std::time::Duration;

use http::{StatusCode, Version};

use crate::call::SlotLimit;
use crate::time::{Brief, nanos};

/// What a call is doing, or was doing when it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Phase {
    /// Waiting for a slot or a socket under the route's limit.
    Queue,
    /// Waiting for the inner service to be ready.
    Ready,
    /// Waiting for a connection, in any step of a dial that is not timed apart.
    Connect,
    /// Resolving the host. Needs a [`TimedResolver`](crate::TimedResolver).
    Dns,
    /// The TCP handshake. Needs a [`TimedTcp`](crate::TimedTcp).
    Tcp,
    /// The TLS handshake. Needs a [`TimedTcp`](crate::TimedTcp) below the TLS connector.
    Tls,
    /// Connecting or waiting for the head, in a transport that does not show which.
    Send,
    /// Uploading and waiting for the response head, on a connection.
    Head,
    /// Receiving the response body.
    Body,
    /// Waiting before another attempt.
    Backoff,
}

const PHASES: usize = Phase::ALL.len();

impl Phase {
    /// Every phase, in the order in which a call meets them.
    pub const ALL: &[Self] = &[
        Self::Queue,
        Self::Ready,
        Self::Connect,
        Self::Dns,
        Self::Tcp,
        Self::Tls,
        Self::Send,
        Self::Head,
        Self::Body,
        Self::Backoff,
    ];

    /// A short name, as used in labels.
    pub fn as_str(self) -> &'static str {
        self.words().0
    }

    /// Completes "deadline exceeded …", and takes a route after it.
    pub(crate) fn activity(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Queue => ("queue", "waiting for a slot on"),
            Self::Ready => ("ready", "waiting for the inner service to accept a call to"),
            Self::Connect => ("connect", "waiting for a connection to"),
            Self::Dns => ("dns", "during the DNS lookup for"),
            Self::Tcp => ("tcp", "during the TCP handshake with"),
            Self::Tls => ("tls", "during the TLS handshake with"),
            Self::Send => ("send", "waiting for a connection or a response from"),
            Self::Head => ("head", "waiting for the response head from"),
            Self::Body => ("body", "reading the response body from"),
            Self::Backoff => ("backoff", "backing off before another attempt on"),
        }
    }

    pub(crate) fn is_connecting(self) -> bool {
        matches!(self, Self::Connect | Self::Dns | Self::Tcp | Self::Tls)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// How far a request got, over all attempts of its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Delivery {
    /// It is proven that no byte of it left this process.
    NeverSent,
    /// The server said that it did not process it (`REFUSED_STREAM`, or `GOAWAY` below its stream).
    Refused,
    /// The server may have acted on it. This is the answer whenever there is no proof.
    PossiblyProcessed,
    /// The server sent a response head.
    Answered,
}

impl Delivery {
    /// Whether it is proven that the server did not act on the request.
    pub fn is_unprocessed(self) -> bool {
        self <= Self::Refused
    }

    /// An unknown last outcome matters more to the caller than an earlier answer.
    pub(crate) fn followed_by(self, latest: Self) -> Self {
        if latest.is_unprocessed() { self.max(latest) } else { latest }
    }
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NeverSent => "the request was never sent",
            Self::Refused => "the server refused the request unprocessed",
            Self::PossiblyProcessed => "the request was possibly processed",
            Self::Answered => "the request was answered",
        })
    }
}

/// Why the retry layer made no further attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum StopReason {
    /// The outcome was a success, or a failure that another attempt would not mend.
    Final,
    /// The request is neither idempotent nor keyed, and may have been processed.
    NotIdempotent,
    /// The request is a conditional write that may have been applied.
    ConditionalWrite,
    /// The caller forbade retries.
    Forbidden,
    /// The request body was larger than the replay buffer, or failed.
    NotReplayable,
    /// Every attempt was used.
    AttemptsExhausted,
    /// The route's retry budget was empty.
    BudgetExhausted,
    /// The deadline left no time for another attempt.
    Deadline,
    /// The server asked for a longer wait than is obeyed, or for no retry.
    ServerPushback,
}

impl StopReason {
    /// A short name, as used in labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Final => "final",
            Self::NotIdempotent => "not_idempotent",
            Self::ConditionalWrite => "conditional_write",
            Self::Forbidden => "forbidden",
            Self::NotReplayable => "not_replayable",
            Self::AttemptsExhausted => "attempts_exhausted",
            Self::BudgetExhausted => "budget_exhausted",
            Self::Deadline => "deadline",
            Self::ServerPushback => "server_pushback",
        }
    }
}

/// What happened to one call so far. Prints as a small waterfall.
///
/// Every figure that the layers in use cannot know is `None`. Times need the deadline or the
/// metrics layer, and add up over all attempts.
#[derive(Clone)]
pub struct CallReport {
    spent: [u64; PHASES],
    visited: u16,
    pub(crate) phase: Phase,
    pub(crate) delivery: Delivery,
    pub(crate) attempts: u32,
    pub(crate) stop: Option<StopReason>,
    pub(crate) reused: Option<bool>,
    pub(crate) version: Option<Version>,
    pub(crate) status: Option<StatusCode>,
    pub(crate) limit: Option<SlotLimit>,
    pub(crate) total: Option<Duration>,
    pub(crate) dial: Option<Duration>,
    pub(crate) server: Option<Duration>,
}

impl CallReport {
    pub(crate) const fn new() -> Self {
        Self {
            spent: [0; PHASES],
            visited: 0,
            phase: Phase::Send,
            delivery: Delivery::PossiblyProcessed,
            attempts: 1,
            stop: None,
            reused: None,
            version: None,
            status: None,
            limit: None,
            total: None,
            dial: None,
            server: None,
        }
    }

    /// The time spent in `phase`, if the call was ever in it.
    #[inline]
    pub fn spent(&self, phase: Phase) -> Option<Duration> {
        (self.visited & (1 << phase as u16) != 0)
            .then(|| Duration::from_nanos(self.spent[phase as usize]))
    }

    /// Every phase that the call was in, with its time.
    #[inline]
    pub fn phases(&self) -> impl Iterator<Item = (Phase, Duration)> + '_ {
        let mut left = self.visited;
        std::iter::from_fn(move || {
            let phase = *Phase::ALL.get(left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some((phase, Duration::from_nanos(self.spent[phase as usize])))
        })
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
        self.attempts
    }

    /// Why there was no further attempt. `None` without the retry layer.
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

    #[doc(hidden)]
    pub fn slot_limit(&self) -> Option<SlotLimit> {
        self.limit
    }

    #[inline]
    pub(crate) fn charge(&mut self, phase: Phase, nanos: u64) {
        self.visited |= 1 << phase as u16;
        self.spent[phase as usize] = self.spent[phase as usize].saturating_add(nanos);
    }

    /// Counts the steps of a dial that this call did not use as plain waiting.
    pub(crate) fn disown_dial(&mut self) {
        for step in [Phase::Dns, Phase::Tcp, Phase::Tls] {
            if let Some(time) = self.spent(step) {
                self.charge(Phase::Connect, nanos(time));
                self.spent[step as usize] = 0;
                self.visited &= !(1 << step as u16);
            }
        }
    }

    /// Continues this report with that of the call that was made on its behalf.
    pub(crate) fn absorb(&mut self, inner: &Self) {
        inner.phases().for_each(|(phase, time)| self.charge(phase, nanos(time)));
        *self = Self {
            spent: self.spent,
            visited: self.visited,
            attempts: self.attempts + inner.attempts - 1,
            stop: self.stop.or(inner.stop),
            limit: self.limit.or(inner.limit),
            total: self.total,
            server: self.server.or(inner.server),
            ..*inner
        };
    }
}

impl fmt::Debug for CallReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("CallReport");
        out.field("phase", &self.phase).field("delivery", &self.delivery);
        out.field("attempts", &self.attempts).field("stop_reason", &self.stop);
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
        let plural = if self.attempts == 1 { "" } else { "s" };
        let mut facts = vec![format!("{} attempt{plural}", self.attempts)];
        facts.extend(self.version.map(|version| format!("{version:?}")));
        let connection = |reused| if reused { "reused connection" } else { "new connection" };
        facts.extend(self.reused.map(|reused| connection(reused).into()));
        if let (Some(server), Some(outside)) = (self.server, self.outside_server()) {
            facts.push(format!("{} in the server, {} outside it", Brief(server), Brief(outside)));
        }
        if let Some(total) = self.total {
            write!(f, "{:<8}{:>9}  ", "total", Brief(total))?;
        }
        f.write_str(&facts.join(", "))
    }
}
