//! The replicas of a route, as lookups and outcomes change them.

use std::collections::HashSet;
use std::net::SocketAddr;

use tower_outbound_connect::CloseReason;
use tower_outbound_connect::internal::{Group, ReplicaFigures};
use tower_outbound_core::kit::Moment;

use super::replica::Replica;
use crate::health::{Average, Peers, Standing};

/// Of more addresses than this, a random subset is used.
const MAX_REPLICAS: usize = 64;

#[derive(Default)]
pub(crate) struct Replicas {
    pub(crate) all: Vec<Replica>,
    /// The latency of the route as a whole.
    pub(crate) typical: Average,
    /// Whether the address family in use is IPv6. The other is a fallback.
    prefers_ipv6: bool,
    /// The only replica to use while it can be reached, if calls are not balanced.
    pub(super) only: Option<u64>,
    pub(super) keeps_order: bool,
    group: Group,
    next_id: u64,
}

impl Replicas {
    pub(crate) fn new(balance: bool) -> Self {
        Self { keeps_order: !balance, ..Self::default() }
    }

    pub(crate) fn add(&mut self, address: Option<SocketAddr>) {
        self.next_id += 1;
        self.all.push(Replica::new(self.next_id, address, self.group.sibling()));
    }

    #[inline]
    pub(crate) fn get(&mut self, id: u64) -> Option<&mut Replica> {
        self.all.iter_mut().find(|replica| replica.id == id)
    }

    /// Those that may be dialled.
    pub(crate) fn listed(&self) -> impl Iterator<Item = &Replica> + Clone {
        self.all.iter().filter(|replica| replica.leaves_at.is_none())
    }

    pub(super) fn is_other_family(&self, replica: &Replica) -> bool {
        replica.address.is_some_and(|it| it.is_ipv6() != self.prefers_ipv6)
    }

    pub(crate) fn figures(&self, now: Moment) -> Vec<ReplicaFigures> {
        self.all.iter().filter_map(|it| it.figures(self.is_other_family(it), now)).collect()
    }

    /// Takes in the answer of a lookup. Replicas that it lacks serve until `leave_at`.
    pub(crate) fn update(&mut self, mut answer: Vec<SocketAddr>, leave_at: Moment, now: Moment) {
        if self.all.iter().all(|replica| replica.open == 0) {
            self.prefers_ipv6 = answer.first().is_some_and(SocketAddr::is_ipv6);
        }
        let mut new: HashSet<_> = answer.iter().copied().collect();
        let has_spares = new.len() > MAX_REPLICAS;
        for replica in &mut self.all {
            let is_listed = replica.address.is_some_and(|address| new.remove(&address));
            let gives_way = has_spares && replica.dial_failure.is_some();
            replica.leaves_at =
                (!is_listed || gives_way).then(|| replica.leaves_at.unwrap_or(leave_at));
            if replica.leaves_at.is_some_and(|at| at <= now) {
                replica.retire_all(CloseReason::Pool);
            }
        }
        self.all.retain(|it| it.leaves_at.is_none() || it.open > 0 || it.dials > 0);
        answer.retain(|address| new.remove(address));
        if has_spares {
            fastrand::shuffle(&mut answer);
        }
        answer.truncate(MAX_REPLICAS.saturating_sub(self.listed().count()));
        answer.into_iter().for_each(|address| self.add(Some(address)));
    }

    /// A dial to `id` has succeeded.
    pub(crate) fn connected(&mut self, id: u64) {
        let is_first = self.listed().all(|replica| replica.open == 0);
        let Some(replica) = self.get(id) else { return };
        (replica.open, replica.dial_failure) = (replica.open + 1, None);
        if is_first {
            self.prefers_ipv6 = replica.address.is_some_and(|address| address.is_ipv6());
            self.only = self.keeps_order.then_some(id);
        }
    }

    pub(crate) fn failed(&mut self, id: u64, now: Moment) {
        let peers = || self.all.iter().filter(|it| it.id != id).map(|it| &it.health);
        let rates = || peers().filter(|it| it.standing == Standing::Healthy && it.calls > 0);
        let failure_rate =
            rates().map(|it| it.failure_rate()).sum::<f64>() / rates().count().max(1) as f64;
        let peers = Peers { failure_rate, any_works: peers().any(|it| it.works()) };
        self.get(id).into_iter().for_each(|replica| replica.health.failed(peers, now));
    }
}
