//! The record of a call, and how its positions relate.

use std::ops::{Index, IndexMut};
use std::task::Waker;
use std::time::Duration;

use smallvec::SmallVec;

use super::attempt::{AttemptState, Purpose};
use crate::outcome::Figure;
use crate::phase::StopReason;
use crate::time::{Budget, Moment};

/// One layer, in one attempt. The first attempt also stands for the layers above all attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub(crate) attempt: u32,
    pub(crate) depth: u16,
}

impl Position {
    pub(crate) const TOP: Self = Self { attempt: 0, depth: 0 };
}

pub(crate) struct Held<G> {
    pub(crate) at: Position,
    pub(crate) guard: G,
}

pub(super) struct Node {
    /// The position that opened the attempt.
    pub(super) parent: Option<Position>,
    /// The outermost layer that has returned its response.
    pub(super) returned_to: Option<Position>,
    pub(super) state: AttemptState,
}

/// `G` is a guard, of which the record knows nothing.
pub(crate) struct Record<G> {
    first: Node,
    later: Vec<Node>,
    pub(crate) guards: SmallVec<[Held<G>; 4]>,
    budgets: SmallVec<[(Position, Budget); 1]>,
    /// Of the tasks that poll its futures.
    pub(crate) wakers: SmallVec<[(Position, Waker); 1]>,
    pub(crate) figures: SmallVec<[Figure; 1]>,
    pub(crate) stop: Option<StopReason>,
    pub(crate) server_time: Option<Duration>,
}

impl<G> Record<G> {
    #[inline]
    pub(crate) fn new(now: Moment) -> Self {
        Self {
            first: Node { parent: None, returned_to: None, state: AttemptState::new(0, now) },
            later: Vec::new(),
            guards: SmallVec::new(),
            budgets: SmallVec::new(),
            wakers: SmallVec::new(),
            figures: SmallVec::new(),
            stop: None,
            server_time: None,
        }
    }

    #[inline]
    pub(super) fn node(&self, attempt: u32) -> &Node {
        attempt.checked_sub(1).map_or(&self.first, |index| &self.later[index as usize])
    }

    #[inline]
    pub(super) fn node_mut(&mut self, attempt: u32) -> &mut Node {
        attempt.checked_sub(1).map_or(&mut self.first, |index| &mut self.later[index as usize])
    }

    #[inline]
    pub(super) fn last_attempt(&self) -> u32 {
        self.later.len() as u32
    }

    /// Opens an attempt below `parent`, and returns its first position.
    pub(crate) fn open(&mut self, parent: Position, now: Moment) -> Position {
        let mut state = AttemptState::new(parent.depth + 1, now);
        if self.is_ended(parent) {
            (state.ended_from, state.since) = (0, None);
            (state.ending, state.error) = (self[parent].ending, self[parent].error.clone());
        }
        self.later.push(Node { parent: Some(parent), returned_to: None, state });
        Position { attempt: self.last_attempt(), depth: parent.depth + 1 }
    }

    #[inline]
    pub(crate) fn is_ended(&self, at: Position) -> bool {
        self[at].ended_from <= at.depth
    }

    /// Whether `inner` is `outer` or lies below it.
    #[inline]
    pub(crate) fn is_within(&self, mut inner: Position, outer: Position) -> bool {
        while inner.attempt != outer.attempt {
            let Some(parent) = self.node(inner.attempt).parent else { return false };
            inner = parent;
        }
        inner.depth >= outer.depth
    }

    #[inline]
    pub(super) fn is_attempt_under(&self, attempt: u32, at: Position) -> bool {
        attempt == at.attempt || self.node(attempt).parent.is_some_and(|it| self.is_within(it, at))
    }

    /// The attempts that go through `at`, oldest first, each by its deepest layer.
    #[inline]
    pub(crate) fn attempts_under(&self, at: Position) -> impl DoubleEndedIterator<Item = Position> {
        (at.attempt..self.last_attempt() + 1)
            .filter(move |attempt| self.is_attempt_under(*attempt, at))
            .map(|attempt| Position { attempt, depth: self.node(attempt).state.innermost })
    }

    /// The attempt that tells what the call at `at` is doing.
    #[inline]
    pub(crate) fn latest(&self, at: Position) -> Position {
        let in_foreground =
            |it: &Position| it.attempt == at.attempt || !self[*it].options.background;
        self.attempts_under(at).rfind(in_foreground).unwrap_or(at)
    }

    /// The attempt whose response `at` gets: the latest, or the outermost wrapper around it.
    #[inline]
    pub(crate) fn answering(&self, at: Position) -> Position {
        let mut answering = self.latest(at);
        let mut inner = answering;
        while inner.attempt != at.attempt
            && let Some(parent) = self.node(inner.attempt).parent
        {
            let state = &self[parent];
            if state.purpose == Purpose::Wrapper && state.head.is_some() {
                answering = if parent.depth > state.innermost { parent } else { answering };
            }
            inner = parent;
        }
        answering
    }

    /// The time that the call has at `at`.
    #[inline]
    pub(crate) fn budget(&self, at: Position) -> Option<Budget> {
        self.budgets.iter().rfind(|(owner, _)| self.is_within(at, *owner)).map(|it| it.1)
    }

    #[inline]
    pub(crate) fn set_budget(&mut self, at: Position, budget: Budget) {
        match self.budgets.iter_mut().find(|(owner, _)| *owner == at) {
            Some((_, known)) => *known = budget,
            None => self.budgets.push((at, budget)),
        }
    }
}

impl<G> Index<Position> for Record<G> {
    type Output = AttemptState;

    #[inline]
    fn index(&self, at: Position) -> &AttemptState {
        &self.node(at.attempt).state
    }
}

impl<G> IndexMut<Position> for Record<G> {
    #[inline]
    fn index_mut(&mut self, at: Position) -> &mut AttemptState {
        &mut self.node_mut(at.attempt).state
    }
}
