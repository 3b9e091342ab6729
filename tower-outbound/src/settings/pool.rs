use serde::Deserialize;
use tower_outbound_pool::PoolBuilder;

use super::value::{Plain, Positive, Time, With};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PoolSettings {
    balance: Option<Plain<bool>>,
    lookup_interval: Option<Positive>,
    stale_addresses: Option<Time>,
    leave_after: Option<Time>,
    race_after: Option<Positive>,
    spare_dial_after: Option<Positive>,
    restart_wait: Option<Time>,
    unreachable_after: Option<Positive>,
    probe_interval: Option<Positive>,
}

impl PoolSettings {
    pub(super) fn apply(&self, pool: PoolBuilder) -> PoolBuilder {
        pool.with(self.balance, |it, balance| it.balance(balance.0))
            .with(self.lookup_interval, |it, time| it.lookup_interval(time.0))
            .with(self.stale_addresses, |it, time| it.stale_addresses(time.0))
            .with(self.leave_after, |it, time| it.leave_after(time.0))
            .with(self.race_after, |it, time| it.race_after(time.0))
            .with(self.spare_dial_after, |it, time| it.spare_dial_after(time.0))
            .with(self.restart_wait, |it, time| it.restart_wait(time.0))
            .with(self.unreachable_after, |it, time| it.unreachable_after(time.0))
            .with(self.probe_interval, |it, time| it.probe_interval(time.0))
    }
}
