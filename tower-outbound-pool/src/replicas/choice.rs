//! Which replica a call or a dial goes to. It changes nothing, and reads no clock.

use smallvec::SmallVec;
use tower_outbound_core::kit::Moment;
use tower_outbound_core::transport::ConnectionInfo;

use super::replica::Replica;
use super::set::Replicas;
use crate::health::Standing;

/// Replicas whose latencies are within this factor count as equally fast.
const SAME_SPEED: f64 = 2.0;

/// What an attempt asks of its connection.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wish {
    /// The connections of the call's other attempts.
    pub(crate) tried: Vec<ConnectionInfo>,
    pub(crate) needs_new: bool,
    pub(crate) is_repeatable: bool,
    /// It has waited for a better replica for long enough.
    pub(crate) takes_any: bool,
}

/// Indexes into the replicas.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pick {
    /// Has a free connection for the call. Without one, the call waits for a dial.
    pub(crate) send: Option<usize>,
    /// Would have got the call, if it had had a free connection.
    pub(crate) wanted: Option<usize>,
}

/// Reasons to pass a replica over, the weightiest first. Only those that have least are compared.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_ejected: bool,
    is_fallback: bool,
    is_tried: bool,
}

impl Replicas {
    fn rank(&self, replica: &Replica, wish: &Wish) -> Rank {
        Rank {
            is_ejected: replica.health.standing != Standing::Healthy,
            is_fallback: self.is_other_family(replica)
                || self.only.is_some_and(|only| only != replica.id),
            is_tried: replica.address.is_some()
                && wish.tried.iter().any(|it| it.peer == replica.address),
        }
    }

    /// How many times as slow as `other` it is, or 1 if that is much the same.
    fn slowness(&self, index: usize, other: usize, now: Moment) -> f64 {
        let [own, other] =
            [index, other].map(|it| self.all[it].health.expected_latency(self.typical, now));
        if own > SAME_SPEED * other || other > SAME_SPEED * own { own / other } else { 1.0 }
    }

    /// The better of two at random, among those whose `key` is least.
    #[inline]
    fn best<K: Ord + Copy>(
        &self,
        key: impl Fn(&Replica) -> Option<K>,
        now: Moment,
    ) -> Option<usize> {
        let (mut least, mut found) = (None, SmallVec::<[usize; 8]>::new());
        for (index, key) in self.all.iter().enumerate().filter_map(|(at, it)| Some((at, key(it)?)))
        {
            if least.is_none_or(|least| key < least) {
                least = Some(key);
                found.clear();
            }
            if least == Some(key) {
                found.push(index);
            }
        }
        if found.len() < 2 {
            return found.pop();
        }
        let first = found.swap_remove(fastrand::usize(..found.len()));
        let second = found[fastrand::usize(..found.len())];
        let load = |it: usize| f64::from(self.all[it].health.pending + self.all[it].dials + 1);
        Some(if self.slowness(first, second, now) * load(first) <= load(second) {
            first
        } else {
            second
        })
    }

    #[inline]
    pub(crate) fn pick(&self, wish: &Wish, now: Moment) -> Pick {
        let is_free = |it: &Replica| {
            it.leaves_at.is_none_or(|at| now < at) && it.free(wish.needs_new).next().is_some()
        };
        let is_usable = |it: &Replica| is_free(it) || it.is_worth_dialling(now);
        let on_trial =
            |it: &Replica| it.health.wants_trial(wish.is_repeatable, now) && is_usable(it);
        let trial = self.all.iter().position(on_trial).filter(|_| wish.tried.is_empty());
        let Some(best) =
            trial.or_else(|| self.best(|it| is_usable(it).then(|| self.rank(it, wish)), now))
        else {
            return Pick::default();
        };
        if is_free(&self.all[best]) {
            return Pick { send: Some(best), wanted: None };
        }
        // A connection that is at hand beats a dial, unless its replica is clearly worse.
        let will_do = |other: &usize| {
            let rank = |it: usize| self.rank(&self.all[it], wish);
            wish.takes_any
                || trial.is_some()
                || self.all[best].dial_failure.is_some()
                || (rank(*other) <= rank(best) && self.slowness(*other, best, now) <= 1.0)
        };
        let send = self.best(|it| is_free(it).then(|| self.rank(it, wish)), now).filter(will_do);
        Pick { send, wanted: send.and(Some(best)) }
    }

    /// The replica to dial for a call that waits: one that has not failed or hung, or else the one
    /// whose failure is oldest.
    pub(crate) fn to_dial(&self, wish: &Wish, now: Moment) -> Option<usize> {
        // When one family hangs, the other is the likelier to work.
        let hangs = |it: &Replica| it.overdue_dials > 0 && it.open == 0;
        let is_family_in_doubt = self.listed().all(|it| it.open == 0) && self.listed().any(hangs);
        let key = |it: &Replica| {
            let rank = self.rank(it, wish);
            let rank = Rank { is_fallback: rank.is_fallback != is_family_in_doubt, ..rank };
            let failure = it.dial_failure.map(|failure| failure.order);
            // Without balancing, the order of the answer decides.
            let place = if self.keeps_order { it.id } else { 0 };
            it.leaves_at.is_none().then_some((it.overdue_dials, failure, rank, place))
        };
        self.best(key, now)
    }
}
