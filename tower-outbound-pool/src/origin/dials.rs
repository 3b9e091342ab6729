//! When to dial, and what to make of a dial that connects, fails or hangs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tower_outbound_connect::CloseReason;
use tower_outbound_connect::internal::{Dial, Lease};
use tower_outbound_core::kit::{Attempt, Moment};
use tower_outbound_core::{Error, Phase};

use super::state::{Checkout, Effect, PendingDial, State};
use crate::connection::Connection;
use crate::replicas::Wish;

/// While a route restarts, one dial at this interval serves all the calls that wait.
const REDIAL_INTERVAL: Duration = Duration::from_millis(100);

/// At the socket cap, a replica that has no connection may take the place of an idle one this often.
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);

impl State {
    /// Dials that are counted on to bring a connection.
    pub(super) fn expected_dials(&self) -> usize {
        self.dials.len() - self.overdue_dials
    }

    /// How many waiters `dials` and the returning connections will serve.
    fn supply(&self, dials: usize) -> usize {
        dials.saturating_mul(self.streams_per_dial).saturating_add(self.returning)
    }

    pub(super) fn may_dial(&self, now: Moment) -> bool {
        let is_due = self.expected_dials() == 0 && self.redial_at.is_none_or(|at| now >= at);
        !self.awaits_lookup(now) && (!self.outage.is_restarting() || is_due)
    }

    pub(super) fn dial_for_waiters(&mut self, now: Moment) {
        while self.waiters.len() > self.supply(self.expected_dials()) && self.may_dial(now) {
            let Some(&id) = self.without_dial.first() else { break };
            if !self.dial_for(id, now) {
                break;
            }
        }
    }

    pub(super) fn dial_for(&mut self, id: u64, now: Moment) -> bool {
        let waiter = &self.waiters[&id];
        let Some(replica) = self.replicas.to_dial(&waiter.wish, now) else { return false };
        // While another address hangs, no round of failures ends that would space the dials.
        let is_resting = self.replicas.all[replica].dial_failure.is_some()
            && !self.replicas.all[replica].is_worth_dialling(now);
        if is_resting && self.overdue_dials > 0 && !self.outage.is_failing() {
            return false;
        }
        let dial = self.start_dial(replica, waiter.attempt.clone(), Some(id));
        self.waiters.entry(id).and_modify(|waiter| waiter.dial = Some(dial));
        self.without_dial.remove(&id);
        true
    }

    /// Opens a connection to a replica that should be getting calls. No call waits for it.
    pub(super) fn dial_ahead(&mut self, replica: usize, now: Moment) {
        let is_allowed = self.no_dial_ahead_until.is_none_or(|at| now >= at) && !self.is_draining;
        if is_allowed && self.replicas.all[replica].dials == 0 {
            self.start_dial(replica, None, None);
        }
    }

    /// Tests a route that counts as unreachable. `attempt` only lends its settings.
    pub(super) fn probe(&mut self, attempt: Option<&Attempt>, now: Moment) {
        if let Some(replica) =
            self.replicas.to_dial(&Wish::default(), now).filter(|_| self.queued_dials.is_empty())
        {
            let id = self.start_dial(replica, attempt.cloned(), None);
            self.outage.dialling(Duration::ZERO, &self.config.outage, now);
            self.mark_overdue(id);
        }
    }

    fn start_dial(&mut self, replica: usize, attempt: Option<Attempt>, waiter: Option<u64>) -> u64 {
        let (id, is_ahead) = (self.next_in_order(), attempt.is_none() && waiter.is_none());
        let replica = &mut self.replicas.all[replica];
        replica.dials += 1;
        let dial = Dial::pooled(
            replica.group.clone(),
            (&self.uri, replica.address),
            self.protocol,
            attempt,
        );
        let replica = replica.id;
        self.effects.push(Effect::Dial { id, replica, dial: dial.clone() });
        self.tasks.insert(id, None);
        self.dials.insert(
            id,
            PendingDial { dial, replica, waiter, is_ahead, is_queued: false, is_overdue: false },
        );
        id
    }

    /// Forgets a dial. Its waiter is left without one.
    pub(super) fn remove_dial(&mut self, id: u64) -> Option<PendingDial> {
        let pending = self.dials.remove(&id)?;
        pending.dial.stop_reporting();
        self.queued_dials.remove(&id);
        self.overdue_dials -= usize::from(pending.is_overdue);
        if let Some(replica) = self.replicas.get(pending.replica) {
            replica.dials -= 1;
            replica.overdue_dials -= u32::from(pending.is_overdue);
        }
        self.part_from(pending.waiter, id);
        Some(pending)
    }

    fn part_from(&mut self, waiter: Option<u64>, dial: u64) {
        let Some((id, waiter)) = waiter.and_then(|id| Some((id, self.waiters.get_mut(&id)?)))
        else {
            return;
        };
        if waiter.dial.take_if(|own| *own == dial).is_some() {
            self.without_dial.insert(id);
        }
    }

    pub(super) fn cancel_dial(&mut self, id: u64) {
        self.remove_dial(id);
        self.effects.extend(self.tasks.remove(&id).flatten().map(Effect::Abort));
    }

    /// A waiter has left. A dial that still waits for a socket would take one that nobody needs.
    pub(super) fn cancel_needless_dial(&mut self, own: Option<u64>) {
        let queued = own.filter(|id| self.queued_dials.contains(id));
        let is_unowned = |id: &u64| self.dials[id].waiter.is_none() && !self.dials[id].is_ahead;
        let Some(id) = queued.or_else(|| self.queued_dials.first().copied().filter(is_unowned))
        else {
            return;
        };
        let others = self.expected_dials() - usize::from(!self.dials[&id].is_overdue);
        if self.waiters.len() <= self.supply(others) {
            self.cancel_dial(id);
        }
    }

    /// A dial has begun to wait for a socket under a cap, or has really begun.
    pub(super) fn dial_moved(&mut self, id: u64, is_queued: bool, now: Moment) {
        let Some(pending) = self.dials.get_mut(&id) else { return };
        pending.is_queued = is_queued;
        let (replica, waiter, is_ahead) = (pending.replica, pending.waiter, pending.is_ahead);
        if !is_queued {
            self.outage.dialling(pending.dial.expiry().length(), &self.config.outage, now);
            self.queued_dials.remove(&id);
        } else if is_ahead {
            let is_needed = self.replicas.get(replica).is_some_and(|it| it.open == 0);
            self.no_dial_ahead_until = Some(now + EVICTION_INTERVAL / 4);
            self.queued_dials.insert(id);
            if is_needed && self.no_eviction_until.is_none_or(|at| now >= at) {
                self.no_eviction_until = Some(now + EVICTION_INTERVAL);
            } else {
                self.cancel_dial(id);
            }
        } else if let Some(warm) =
            waiter.filter(|id| self.waiters.get(id).is_some_and(|it| it.attempt.is_none()))
        {
            self.cancel_dial(id);
            self.finish(warm, Ok(None));
        } else {
            self.queued_dials.insert(id);
            self.make_room(now);
            self.cancel_needless_dial(Some(id).filter(|_| {
                waiter.is_none() && !self.outage.is_unreachable(&self.config.outage, now)
            }));
        }
        // Those that share this dial are now in another phase.
        if self.streams_per_dial > 1 && (is_queued || self.waiters.len() > 1) {
            let sharing = self.without_dial.iter().map(|id| self.waiters[id].waker.clone());
            self.effects.extend(sharing.map(Effect::Wake));
        }
    }

    fn spare_after(&self) -> Duration {
        self.config.spare_dial_after.max(2 * self.dial_time.get().unwrap_or_default())
    }

    /// A hung dial whose call is gone gives up its socket to one that waits for it.
    fn make_room(&mut self, now: Moment) {
        let is_hung = |it: &PendingDial| {
            let is_abandoned = it.waiter.is_none_or(|id| !self.waiters.contains_key(&id));
            !it.is_queued && is_abandoned && now >= it.dial.phase().1 + self.spare_after()
        };
        let hung = self
            .dials
            .iter()
            .take(self.dials.len() - self.queued_dials.len())
            .find(|(_, it)| is_hung(it));
        if let Some((&id, _)) = hung.filter(|_| !self.queued_dials.is_empty()) {
            self.cancel_dial(id);
        }
    }

    fn mark_overdue(&mut self, id: u64) {
        let Some(pending) = self.dials.get_mut(&id) else { return };
        pending.is_overdue = true;
        pending.dial.stop_reporting();
        self.overdue_dials += 1;
        let (replica, waiter) = (pending.replica, pending.waiter);
        self.replicas.get(replica).into_iter().for_each(|it| it.overdue_dials += 1);
        self.part_from(waiter, id);
    }

    /// Stops counting on dials that take too long, so that others start beside them.
    pub(super) fn find_overdue_dials(&mut self, now: Moment) {
        let running = self.dials.iter().filter(|(_, it)| !it.is_queued && !it.is_overdue);
        let running: Vec<_> = running.map(|(id, it)| (*id, it.replica, it.dial.phase())).collect();
        let spare_after = self.spare_after();
        for (id, replica, (phase, began)) in running {
            let mut others = self.replicas.listed().filter(|it| it.id != replica);
            let races = phase == Phase::Tcp
                && now >= began + self.config.race_after
                && others.any(|it| it.is_worth_dialling(now));
            drop(others);
            // All of them may just be slow, so one spare at a time finds out, and only for new calls.
            let newest_waiter = self.waiters.keys().next_back().copied().unwrap_or(0);
            let may_spare = self
                .last_spare
                .is_none_or(|(at, order)| now >= at + spare_after && newest_waiter > order);
            if races || (now >= began + spare_after && (self.last_connected > id || may_spare)) {
                if !races {
                    self.last_spare = Some((now, self.order));
                }
                self.mark_overdue(id);
            }
        }
        self.make_room(now);
    }

    pub(super) fn dial_connected(
        &mut self,
        id: u64,
        connection: &Arc<Connection>,
        reservation: Option<Lease>,
    ) {
        let (now, pending) = (Moment::now(), self.remove_dial(id));
        let Some(pending) = pending.filter(|it| self.replicas.get(it.replica).is_some()) else {
            connection.is_closed.store(true, Relaxed);
            connection.socket.retire(CloseReason::Pool);
            return self.effects.extend(reservation.map(Effect::Release));
        };
        let time = now - pending.dial.phase().1;
        self.dial_time.add(time, 0.25);
        self.outage.worked();
        self.replicas.connected(pending.replica);
        self.last_connected = self.last_connected.max(id);
        self.streams_per_dial = connection.max_streams.load(Relaxed).max(1);

        let owner = pending.waiter.filter(|id| self.waiters.contains_key(id));
        let takes_it =
            |(_, it): &(&u64, &super::state::Waiter)| it.wish.tried.is_empty() || it.wish.takes_any;
        let first =
            owner.or_else(|| self.waiters.iter().next().filter(takes_it).map(|(id, _)| *id));
        let replica = self.replicas.get(pending.replica).expect("checked above");
        // Until TLS has named the protocol, each call of a burst dials. One HTTP/2 connection will do.
        let is_surplus =
            first.is_none() && connection.is_http2() && replica.free(false).next().is_some();
        replica.add(connection.clone());
        if let Some(waiter) = first {
            let usage = replica.check_out(connection, now);
            let (connection, dialled) = (connection.clone(), Some((reservation, time)));
            self.finish(waiter, Ok(Some(Checkout { connection, usage, at: now, dialled })));
        } else {
            if is_surplus {
                connection.socket.retire(CloseReason::Pool);
            }
            self.effects.extend(reservation.map(Effect::Release));
        }
        self.serve();
    }

    pub(super) fn dial_failed(&mut self, id: u64, error: &Error) {
        let (now, order) = (Moment::now(), self.next_in_order());
        let Some(pending) = self.remove_dial(id) else { return };
        self.replicas.get(pending.replica).into_iter().for_each(|it| it.dial_failed(order, now));
        // A call fails only once every address has failed since it came.
        let oldest = self.replicas.listed().map(|it| it.dial_failure.map(|it| it.order)).min();
        if let Some(Some(oldest)) = oldest {
            self.outage.failed(error.is_timeout(), &self.config.outage, now);
            if self.last_failure.as_ref().is_none_or(|(last, _)| oldest > *last) {
                self.last_failure = Some((oldest, error.clone()));
                self.redial_at = Some(now + REDIAL_INTERVAL);
            }
            self.look_up_soon(now);
            let may_wait = self.outage.is_restarting() && error.is_transient();
            let owner = pending.waiter.filter(|id| self.without_dial.contains(id));
            let others = self.without_dial.range(..oldest).copied().filter(|id| Some(*id) != owner);
            for id in owner.filter(|id| *id < oldest).into_iter().chain(others).collect::<Vec<_>>()
            {
                let Some(waiter) = self.waiters.get(&id) else { continue };
                let is_covered =
                    Some(id) != owner && self.waiters.len() <= self.supply(self.expected_dials());
                if !(is_covered || may_wait && now < waiter.patient_until) {
                    self.finish(id, Err(error.clone()));
                }
            }
        }
        self.serve();
    }
}
