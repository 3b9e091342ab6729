//! The slots of a gate. A state machine with no I/O.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Waker;

use slab::Slab;
use tower_outbound_core::ErrorKind;
use tower_outbound_core::internal::remove_and_shrink;
use tower_outbound_core::kit::{Call, Expiry, Moment, Outcome};

use super::line::Line;
use super::list::{List, Node};
use crate::config::{Fairness, QueueConfig, Usage};

/// How many responses an error message looks through for an unread one.
const RESPONSES_INSPECTED: usize = 8;

pub(super) struct Slots {
    tickets: Slab<Node<Holder>>,
    issued: u64,
    lines: Slab<Line>,
    /// Calls that have a slot and a response, oldest first. Those not yet read ahead are last.
    answered: List,
    total: usize,
    in_use: usize,
    waiting: usize,
    /// Lines that have a waiter and room for it, in the order in which they get the total's slots.
    turns: VecDeque<usize>,
    /// Unfair lines with a free slot that only a woken waiter knows of.
    unclaimed: Vec<usize>,
}

/// A slot, or a place in the queue. Once given back, it stands for nothing.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    key: usize,
    serial: u64,
}

struct Holder {
    serial: u64,
    line: usize,
    has_waited: bool,
    status: Status,
}

enum Status {
    Waiting { waker: Option<Waker>, woken_in: Option<u32> },
    Holding,
    Answered { call: Call, is_read_ahead: bool },
}

pub(crate) enum Entry {
    Holding(Ticket),
    Waiting(Ticket),
    Refused(ErrorKind),
}

pub(crate) enum Turn {
    /// It has its slot, or its call has ended.
    Over,
    Waiting {
        shed_at: Option<Moment>,
        /// Responses in the way, with how much of each to read ahead.
        unread: Vec<(Call, u32)>,
    },
}

pub(crate) struct Inspection {
    pub(crate) usage: Usage,
    pub(crate) full_total: Option<usize>,
    pub(crate) oldest_responses: Vec<Call>,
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
            issued: 0,
            lines: Slab::with_capacity(1),
            answered: List::EMPTY,
            total: total.unwrap_or(usize::MAX),
            in_use: 0,
            waiting: 0,
            turns: VecDeque::new(),
            unclaimed: Vec::new(),
        }
    }

    pub(super) fn add_line(&mut self, config: &QueueConfig) -> (usize, Arc<AtomicUsize>) {
        let line = Line::new(config);
        let limit = line.limit.clone();
        (self.lines.insert(line), limit)
    }

    pub(super) fn remove_line(&mut self, id: usize) {
        if self.lines.remove(id).has_turn {
            self.turns.retain(|other| *other != id);
        }
        self.unclaimed.retain(|other| *other != id);
    }

    /// `due` is asked only of a call that has to wait.
    #[inline]
    pub(super) fn enter(&mut self, id: usize, due: impl FnOnce() -> Option<Expiry>) -> Entry {
        if !self.lines[id].has_room_for(None) || self.in_use >= self.total {
            return self.enqueue(id, due());
        }
        self.take_slot(id);
        Entry::Holding(self.issue(id, Status::Holding))
    }

    #[inline]
    fn issue(&mut self, line: usize, status: Status) -> Ticket {
        self.issued += 1;
        let (serial, has_waited) = (self.issued, !matches!(status, Status::Holding));
        Ticket {
            key: self.tickets.insert(Node::new(Holder { serial, line, has_waited, status })),
            serial,
        }
    }

    #[inline]
    fn holder(tickets: &mut Slab<Node<Holder>>, ticket: Ticket) -> Option<&mut Holder> {
        Some(&mut tickets.get_mut(ticket.key)?.value).filter(|it| it.serial == ticket.serial)
    }

    #[inline]
    fn take_slot(&mut self, id: usize) {
        self.lines[id].in_use += 1;
        self.in_use += 1;
    }

    fn enqueue(&mut self, id: usize, due: Option<Expiry>) -> Entry {
        let line = &mut self.lines[id];
        if line.waiters.len() >= line.max_queue {
            return Entry::Refused(ErrorKind::QueueFull);
        }
        if let (Some(shedder), Some(due)) = (&mut line.shedder, due) {
            let now = Moment::now();
            shedder.saturated(now, due.length());
            if shedder.give_up_at(due).is_some_and(|at| at <= now) {
                return Entry::Refused(ErrorKind::Shed);
            }
        }
        let ticket = self.issue(id, Status::Waiting { waker: None, woken_in: None });
        self.lines[id].waiters.push(&mut self.tickets, ticket.key);
        self.waiting += 1;
        self.offer_turn(id);
        Entry::Waiting(ticket)
    }

    pub(super) fn poll_turn(&mut self, ticket: Ticket, due: Option<Expiry>, waker: &Waker) -> Turn {
        let Some(Holder { line: id, status: Status::Waiting { waker: known, woken_in }, .. }) =
            Self::holder(&mut self.tickets, ticket)
        else {
            return Turn::Over;
        };
        let (id, line) = (*id, &mut self.lines[*id]);
        if line.has_room_for(Some(ticket.key)) && self.in_use < self.total {
            self.grant(id, ticket.key);
            return Turn::Over;
        }
        line.woken -= usize::from(woken_in.take() == Some(line.round));
        if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
            *known = Some(waker.clone());
        }
        let shed_at = line.shed_at(due);
        self.offer_turn(id);
        Turn::Waiting { shed_at, unread: self.responses(false) }
    }

    /// The responses that have yet to be read ahead, or `all` of them.
    pub(super) fn responses(&mut self, all: bool) -> Vec<(Call, u32)> {
        let (mut next, mut responses) = (self.answered.last(), Vec::new());
        while let Some(key) = next {
            next = List::before(&self.tickets, key);
            let holder = &mut self.tickets[key].value;
            let Status::Answered { call, is_read_ahead } = &mut holder.status else { continue };
            if mem::replace(is_read_ahead, true) && !all {
                break;
            }
            responses.push((call.clone(), self.lines[holder.line].read_ahead));
        }
        responses
    }

    /// Notes that a call has its response. Says whether calls wait, and how many slots are in use.
    #[inline]
    pub(super) fn answered(&mut self, ticket: Ticket, call: &Call) -> (bool, usize) {
        if let Some(holder @ Holder { status: Status::Holding, .. }) =
            Self::holder(&mut self.tickets, ticket)
        {
            holder.status = Status::Answered { call: call.clone(), is_read_ahead: false };
            self.answered.push(&mut self.tickets, ticket.key);
        }
        (self.waiting > 0, self.in_use)
    }

    /// Takes `key` out of its queue. Returns its waker.
    fn dequeue(&mut self, id: usize, key: usize) -> Option<Waker> {
        let line = &mut self.lines[id];
        line.waiters.remove(&mut self.tickets, key);
        self.waiting -= 1;
        let status = mem::replace(&mut self.tickets[key].value.status, Status::Holding);
        let Status::Waiting { waker, woken_in } = status else { return None };
        line.woken -= usize::from(woken_in == Some(line.round));
        waker
    }

    fn grant(&mut self, id: usize, key: usize) -> Option<Waker> {
        self.take_slot(id);
        self.dequeue(id, key)
    }

    /// Gives back a slot or a place in the queue. What it returns is for dropping outside the lock.
    #[inline]
    pub(super) fn leave(
        &mut self,
        ticket: Ticket,
        end: &Outcome,
        wakeups: &mut Wakeups,
    ) -> Option<impl Sized + use<>> {
        let holder = Self::holder(&mut self.tickets, ticket)?;
        let (id, had_slot) = (holder.line, !matches!(holder.status, Status::Waiting { .. }));
        self.lines[id].learn(end, holder.has_waited, had_slot);
        if let Status::Answered { .. } = holder.status {
            self.answered.remove(&mut self.tickets, ticket.key);
        }
        if had_slot {
            self.lines[id].in_use -= 1;
            self.in_use -= 1;
        } else {
            self.dequeue(id, ticket.key);
        }
        self.offer_turn(id);
        self.dispatch(wakeups);
        Some(remove_and_shrink(&mut self.tickets, ticket.key))
    }

    pub(super) fn is_waiting(&mut self, ticket: Ticket) -> bool {
        Self::holder(&mut self.tickets, ticket)
            .is_some_and(|it| matches!(it.status, Status::Waiting { .. }))
    }

    pub(super) fn inspect(&self, id: usize) -> Inspection {
        let (line, total_is_full) = (&self.lines[id], self.in_use >= self.total);
        let keys =
            std::iter::successors(self.answered.first(), |key| List::after(&self.tickets, *key));
        let holders = keys.take(RESPONSES_INSPECTED).map(|key| &self.tickets[key].value);
        let in_the_way = holders.filter_map(|holder| match &holder.status {
            Status::Answered { call, .. } if total_is_full || holder.line == id => {
                Some(call.clone())
            }
            _ => None,
        });
        let (limit, waiting) = (line.limit.load(Relaxed), line.waiters.len());
        Inspection {
            usage: Usage { limit, in_use: line.in_use, waiting, sockets: 0 },
            full_total: total_is_full.then_some(self.total),
            oldest_responses: in_the_way.collect(),
        }
    }

    #[inline]
    fn offer_turn(&mut self, id: usize) {
        let line = &mut self.lines[id];
        if line.waiters.len() > 0 && line.free() > 0 && !mem::replace(&mut line.has_turn, true) {
            self.turns.push_back(id);
        }
    }

    /// Passes free slots on, one to each line in turn.
    fn dispatch(&mut self, wakeups: &mut Wakeups) {
        while self.in_use < self.total
            && let Some(id) = self.turns.pop_front()
        {
            let line = &mut self.lines[id];
            line.has_turn = false;
            let Some(first) = line.waiters.first().filter(|_| line.free() > 0) else { continue };
            // The total's last slot is never up for grabs, or one busy route could keep it.
            if line.fairness == Fairness::Fair || self.in_use + 1 == self.total {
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
