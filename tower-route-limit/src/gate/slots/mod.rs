//! Who holds a slot, who waits, and who is next. A state machine with no I/O.

mod holders;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;
use tower_outbound_core::ErrorKind;
use tower_outbound_core::internal::{Call, ExchangeEnd, Expiry, Moment, remove_and_shrink};

pub(crate) use holders::Inspection;

use super::line::Line;
use super::list::{List, Node};
use super::occupancy::Occupancy;
use crate::Fairness;
use crate::config::QueueConfig;

pub(super) struct Slots {
    tickets: Slab<Node<Ticket>>,
    lines: Slab<Line>,
    /// Calls with a slot and a ticket, oldest first. Those not yet asked to read ahead are last.
    holders: List,
    total: usize,
    has_total: bool,
    waiting: usize,
    /// Lines that have a waiter and room for it, in the order in which they get the total's slots.
    turns: VecDeque<usize>,
    /// Unfair lines with a free slot that only a woken waiter knows of.
    unclaimed: Vec<usize>,
}

struct Ticket {
    call: Call,
    line: usize,
    status: Status,
}

enum Status {
    Waiting { waker: Option<Waker>, woken_in: Option<u32> },
    Holding { reads_ahead: bool },
}

pub(crate) enum Entry {
    Holding(u32),
    Waiting(u32),
    Refused(ErrorKind),
}

pub(crate) enum Turn {
    Granted,
    Waiting {
        shed_at: Option<Moment>,
        /// Some holders walked in, and have yet to be asked to read ahead.
        has_unasked: bool,
    },
    /// The call ended, and its record gave the ticket back.
    Withdrawn,
}

/// Wakers to call once the lock is free. There is rarely more than one.
#[derive(Default)]
pub(super) struct Wakeups(Option<Waker>, Vec<Waker>);

impl Wakeups {
    fn push(&mut self, waker: Option<Waker>) {
        if self.0.is_none() {
            self.0 = waker;
        } else {
            self.1.extend(waker);
        }
    }

    #[inline]
    pub(super) fn wake(self) {
        if let Some(first) = self.0 {
            first.wake();
            self.1.into_iter().for_each(Waker::wake);
        }
    }
}

impl Slots {
    pub(super) fn new(total: Option<usize>) -> Self {
        Self {
            tickets: Slab::new(),
            lines: Slab::with_capacity(1),
            holders: List::EMPTY,
            total: total.unwrap_or(usize::MAX),
            has_total: total.is_some(),
            waiting: 0,
            turns: VecDeque::new(),
            unclaimed: Vec::new(),
        }
    }

    pub(super) fn add_line(&mut self, config: &QueueConfig) -> (usize, Arc<Occupancy>) {
        let line = Line::new(config, self.has_total);
        let occupancy = line.occupancy.clone();
        (self.lines.insert(line), occupancy)
    }

    pub(super) fn remove_line(&mut self, id: usize) {
        if self.lines.remove(id).has_turn {
            self.turns.retain(|other| *other != id);
        }
        self.unclaimed.retain(|other| *other != id);
    }

    pub(super) fn enter(&mut self, id: usize, call: &Call, due: Option<Expiry>) -> Entry {
        self.lines[id].occupancy.guard();
        let has_room = self.lines[id].has_room_for(None) && self.holders.len() < self.total;
        let entry = if has_room { self.let_in(id, call) } else { self.enqueue(id, call, due) };
        self.lines[id].unguard_if_calm();
        entry
    }

    fn issue(&mut self, line: usize, call: &Call, status: Status) -> usize {
        self.tickets.insert(Node::new(Ticket { call: call.clone(), line, status }))
    }

    fn let_in(&mut self, id: usize, call: &Call) -> Entry {
        let key = self.issue(id, call, Status::Holding { reads_ahead: false });
        self.hold(id, key);
        Entry::Holding(key as u32)
    }

    #[inline]
    fn hold(&mut self, id: usize, key: usize) {
        self.lines[id].occupancy.take();
        self.holders.push(&mut self.tickets, key);
        self.ask_holders_to_read_ahead();
    }

    fn enqueue(&mut self, id: usize, call: &Call, due: Option<Expiry>) -> Entry {
        let line = &mut self.lines[id];
        if line.waiters.len() >= line.max_queue || call.is_hedge() {
            return Entry::Refused(ErrorKind::QueueFull);
        }
        if let (Some(shedder), Some(due)) = (&mut line.shedder, due) {
            let now = Moment::now();
            shedder.saturated(now, due.length());
            if line.shed_at(Some(due)).is_some_and(|at| at <= now) {
                return Entry::Refused(ErrorKind::Shed);
            }
        }
        let key = self.issue(id, call, Status::Waiting { waker: None, woken_in: None });
        self.lines[id].waiters.push(&mut self.tickets, key);
        self.waiting += 1;
        self.offer_turn(id);
        self.ask_holders_to_read_ahead();
        Entry::Waiting(key as u32)
    }

    pub(super) fn poll_turn(
        &mut self,
        key: usize,
        call: &Call,
        due: Option<Expiry>,
        waker: &Waker,
    ) -> Turn {
        let Some(Node { value: ticket, .. }) =
            self.tickets.get_mut(key).filter(|node| node.value.call.is(call))
        else {
            return Turn::Withdrawn;
        };
        let (id, line) = (ticket.line, &mut self.lines[ticket.line]);
        match &mut ticket.status {
            Status::Holding { .. } => {}
            Status::Waiting { .. }
                if line.has_room_for(Some(key)) && self.holders.len() < self.total =>
            {
                self.grant(id, key);
            }
            Status::Waiting { waker: known, woken_in } => {
                line.woken -= usize::from(woken_in.take() == Some(line.round));
                if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
                    *known = Some(waker.clone());
                }
                let shed_at = line.shed_at(due);
                self.offer_turn(id);
                return Turn::Waiting { shed_at, has_unasked: self.has_unasked() };
            }
        }
        Turn::Granted
    }

    /// Takes `key` out of its queue, leaving it in `status`. Returns its waker.
    fn dequeue(&mut self, id: usize, key: usize, status: Status) -> Option<Waker> {
        let line = &mut self.lines[id];
        line.waiters.remove(&mut self.tickets, key);
        self.waiting -= 1;
        match mem::replace(&mut self.tickets[key].value.status, status) {
            Status::Waiting { waker, woken_in } => {
                line.woken -= usize::from(woken_in == Some(line.round));
                waker
            }
            Status::Holding { .. } => None,
        }
    }

    fn grant(&mut self, id: usize, key: usize) -> Option<Waker> {
        // If others go on waiting, it is asked in the same step. That keeps the unasked ones last.
        let reads_ahead = self.waiting > 1 && !self.has_unasked_holder();
        let waker = self.dequeue(id, key, Status::Holding { reads_ahead });
        let read_ahead = if reads_ahead { self.lines[id].read_ahead } else { 0 };
        self.tickets[key].value.call.grant(read_ahead);
        self.hold(id, key);
        self.lines[id].unguard_if_calm();
        waker
    }

    /// Gives back a slot or a place in the queue. Returns the call, to be dropped outside the lock.
    pub(super) fn leave(&mut self, key: usize, end: &ExchangeEnd, wakeups: &mut Wakeups) -> Call {
        let ticket = &self.tickets[key].value;
        let (id, line) = (ticket.line, &mut self.lines[ticket.line]);
        if let Status::Holding { .. } = ticket.status {
            line.learn(end);
            line.occupancy.give_back();
            self.holders.remove(&mut self.tickets, key);
        } else {
            // Its future may be in a task that nothing else would wake.
            wakeups.push(self.dequeue(id, key, Status::Holding { reads_ahead: false }));
            self.lines[id].unguard_if_calm();
        }
        self.offer_turn(id);
        self.dispatch(wakeups);
        remove_and_shrink(&mut self.tickets, key).value.call
    }

    /// Passes on a slot that was taken and given back without the lock.
    pub(super) fn freed(&mut self, id: usize, end: &ExchangeEnd, wakeups: &mut Wakeups) {
        self.lines[id].learn(end);
        self.offer_turn(id);
        self.dispatch(wakeups);
    }

    fn offer_turn(&mut self, id: usize) {
        let line = &mut self.lines[id];
        if line.waiters.len() > 0 && line.free() > 0 && !mem::replace(&mut line.has_turn, true) {
            self.turns.push_back(id);
        }
    }

    /// Passes free slots on, one to each line in turn.
    fn dispatch(&mut self, wakeups: &mut Wakeups) {
        while self.holders.len() < self.total
            && let Some(id) = self.turns.pop_front()
        {
            let line = &mut self.lines[id];
            line.has_turn = false;
            let Some(first) = line.waiters.first().filter(|_| line.free() > 0) else { continue };
            // The total's last slot is never up for grabs, or one busy route could keep it.
            if line.fairness == Fairness::Fair || self.holders.len() + 1 == self.total {
                wakeups.push(self.grant(id, first));
                self.offer_turn(id);
            } else {
                self.invite(id, wakeups);
            }
        }
    }

    /// Wakes a waiter for each free slot of an unfair line, and keeps the slots free for all.
    fn invite(&mut self, id: usize, wakeups: &mut Wakeups) {
        let line = &mut self.lines[id];
        let mut next = line.waiters.first().filter(|_| line.woken < line.free());
        let mut all_woken = false;
        while let Some(key) = next.filter(|_| line.woken < line.free()) {
            next = List::after(&self.tickets, key);
            all_woken = next.is_none();
            if let Status::Waiting { waker, woken_in: woken_in @ None } =
                &mut self.tickets[key].value.status
            {
                *woken_in = Some(line.round);
                line.woken += 1;
                wakeups.push(waker.take());
            }
        }
        if !all_woken && !self.unclaimed.contains(&id) {
            self.unclaimed.push(id);
        }
    }

    #[inline]
    pub(super) fn has_unclaimed(&self) -> bool {
        !self.unclaimed.is_empty()
    }

    /// Stops counting on the waiters woken so far: their futures may never be polled again.
    pub(super) fn nudge(&mut self, wakeups: &mut Wakeups) {
        for id in mem::take(&mut self.unclaimed) {
            let line = &mut self.lines[id];
            (line.round, line.woken) = (line.round.wrapping_add(1), 0);
            self.offer_turn(id);
        }
        self.dispatch(wakeups);
    }

    pub(super) fn set_limit(&mut self, id: usize, limit: usize, wakeups: &mut Wakeups) {
        self.lines[id].configure_limit(limit);
        self.offer_turn(id);
        self.dispatch(wakeups);
    }

    pub(super) fn set_total(&mut self, total: usize, wakeups: &mut Wakeups) {
        self.total = total;
        self.dispatch(wakeups);
    }

    pub(super) fn adapted_lately(&self, id: usize) -> bool {
        self.lines[id].adaptive.as_ref().is_some_and(|controller| controller.adapted_lately())
    }
}
