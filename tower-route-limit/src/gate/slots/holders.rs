//! The calls that have a slot: meeting those that walked in, asking them to read ahead, and showing them.

use tower_outbound_core::internal::Call;

use super::{List, Slots, Status};
use crate::Usage;

/// How many holders an error message looks through for an unread response.
const HOLDERS_INSPECTED: usize = 8;

pub(crate) struct Inspection {
    pub(crate) usage: Usage,
    pub(crate) full_total: Option<usize>,
    pub(crate) oldest_holders: Vec<Call>,
}

impl Slots {
    /// Gives a ticket to a call that walked in.
    pub(crate) fn meet(&mut self, id: usize, call: &Call) {
        if call.give_ticket(self.tickets.vacant_key() as u32) {
            let key = self.issue(id, call, Status::Holding { reads_ahead: false });
            self.holders.push(&mut self.tickets, key);
        }
    }

    /// Whether calls without a ticket hold slots. Only a gate without a total, and so with one line,
    /// lets them.
    pub(crate) fn has_walk_ins(&self) -> bool {
        let only_line = self.lines.get(0).filter(|_| !self.has_total);
        only_line.is_some_and(|line| line.occupancy.in_use() > self.holders.len())
    }

    /// Whether calls wait for slots whose holders have yet to be asked to read ahead.
    #[inline]
    pub(super) fn has_unasked(&self) -> bool {
        self.waiting > 0 && (self.has_walk_ins() || self.has_unasked_holder())
    }

    #[inline]
    pub(super) fn has_unasked_holder(&self) -> bool {
        let status = |key: usize| &self.tickets[key].value.status;
        matches!(self.holders.last().map(status), Some(Status::Holding { reads_ahead: false }))
    }

    pub(crate) fn ask_holders_to_read_ahead(&mut self) {
        let mut next = self.holders.last().filter(|_| self.waiting > 0);
        while let Some(key) = next {
            next = List::before(&self.tickets, key);
            let ticket = &mut self.tickets[key].value;
            let Status::Holding { reads_ahead: asked @ false, .. } = &mut ticket.status else {
                break;
            };
            *asked = true;
            ticket.call.read_ahead(self.lines[ticket.line].read_ahead);
        }
    }

    pub(crate) fn inspect(&self, id: usize) -> Inspection {
        let line = &self.lines[id];
        let total_is_full = self.holders.len() >= self.total;
        let holders =
            std::iter::successors(self.holders.first(), |key| List::after(&self.tickets, *key));
        Inspection {
            usage: Usage {
                limit: line.occupancy.limit(),
                in_use: line.occupancy.in_use(),
                waiting: line.waiters.len(),
                sockets: 0,
            },
            full_total: total_is_full.then_some(self.total),
            oldest_holders: (holders.take(HOLDERS_INSPECTED).map(|key| &self.tickets[key].value))
                .filter(|ticket| total_is_full || ticket.line == id)
                .map(|ticket| ticket.call.clone())
                .collect(),
        }
    }
}
