//! When layers are done with a call, and what that sets free.

use std::task::Waker;

use smallvec::SmallVec;

use super::download::BoxBody;
use super::tree::{Held, Position, Record};
use crate::error::Error;
use crate::outcome::{Ending, Outcome, Received};
use crate::time::Moment;

/// What is to be released, dropped and woken once the record is unlocked.
pub(crate) struct Ended<G> {
    /// Innermost first, each with the index of its outcome.
    pub(crate) guards: SmallVec<[(Held<G>, usize); 4]>,
    pub(crate) outcomes: SmallVec<[Outcome; 1]>,
    pub(crate) bodies: Vec<BoxBody>,
    pub(crate) wakers: Vec<Waker>,
    /// An attempt was waiting for its turn.
    pub(crate) left_wait: bool,
}

impl<G> Default for Ended<G> {
    #[inline]
    fn default() -> Self {
        let (guards, outcomes) = (SmallVec::new(), SmallVec::new());
        Self { guards, outcomes, bodies: Vec::new(), wakers: Vec::new(), left_wait: false }
    }
}

impl<G> Record<G> {
    /// Ends `at` and everything below it. `error` is what their futures and bodies then give.
    pub(crate) fn end(
        &mut self,
        at: Position,
        ending: Ending,
        error: Option<&Error>,
        now: Moment,
        ended: &mut Ended<G>,
    ) {
        if self.is_ended(at) {
            return;
        }
        self.release_guards(at, |_| true, (ending, now), ended);
        for attempt in at.attempt..=self.last_attempt() {
            if !self.is_attempt_under(attempt, at) {
                continue;
            }
            let node = self.node_mut(attempt);
            let (first_depth, state) = (node.parent.map_or(0, |it| it.depth + 1), &mut node.state);
            state.ended_from = if attempt == at.attempt { at.depth } else { 0 };
            if state.ended_from <= first_depth {
                state.finished.get_or_insert(now);
            }
            ended.left_wait |= state.is_waiting();
            state.stop_clock(now);
            state.ending.get_or_insert(match ending {
                Ending::Answered if state.head.is_none() => Ending::Cancelled,
                ending => ending,
            });
            if let Some(error) = error {
                state.error = Some(error.clone());
            }
            let download = &mut state.download;
            if state.received != Received::All || state.upload.open {
                ended.bodies.extend(download.source.take());
                ended.wakers.extend(download.reader.take().map(|(waker, _)| waker));
                ended.wakers.extend(download.contender.take());
                ended.wakers.extend(state.upload.waker.take());
            }
        }
        if ending != Ending::Answered {
            ended.wakers.extend(self.wakers.drain(..).map(|(_, waker)| waker));
        }
    }

    /// Takes out the guards of `from` and everything below it.
    pub(crate) fn release_guards(
        &mut self,
        from: Position,
        is_chosen: impl Fn(&G) -> bool,
        (ending, now): (Ending, Moment),
        ended: &mut Ended<G>,
    ) {
        let mut described = None;
        for index in (0..self.guards.len()).rev() {
            let at = self.guards[index].at;
            if self.is_within(at, from) && is_chosen(&self.guards[index].guard) {
                let latest = self.latest(at);
                if described.replace(latest) != Some(latest) {
                    ended.outcomes.push(self.outcome(at, latest, ending, now));
                }
                ended.guards.push((self.guards.remove(index), ended.outcomes.len() - 1));
            }
        }
    }

    #[inline]
    pub(crate) fn outcome(
        &self,
        at: Position,
        latest: Position,
        ending: Ending,
        now: Moment,
    ) -> Outcome {
        let (state, answering) = (&self[latest], &self[self.answering(at)]);
        let is_unanswered = ending == Ending::Answered && answering.head.is_none();
        Outcome {
            ending: if is_unanswered { Ending::Cancelled } else { ending },
            now,
            phase: state.phase,
            sent_at: state.sent_at(),
            local_wait: state.resumed - state.started,
            head_at: answering.head_at,
            budget: self.budget(latest),
            status: answering.head.map(|(status, _)| status),
            grpc_status: answering.grpc_status,
            version: answering.head.map(|(_, version)| version),
            received: state.received,
            unread: state.is_unread(),
            had_upload: state.upload.exists,
            upload_cut: state.upload.is_on_its_way(),
            upload_stuck: state.upload.frames_held > 0,
        }
    }

    /// The outermost layer that the end of this attempt's response is the end for.
    #[inline]
    pub(crate) fn returned_to(&self, at: Position) -> Position {
        self.node(at.attempt).returned_to.unwrap_or(at)
    }

    /// Whether the layer at `at` has returned a response.
    pub(crate) fn has_returned(&self, at: Position) -> bool {
        self.node(self.answering(at).attempt).returned_to.is_some_and(|it| self.is_within(at, it))
    }

    /// Notes that the layer at `layer` passes up the response of the attempt at `at`.
    #[inline]
    pub(crate) fn return_to(&mut self, at: Position, layer: Position) {
        self.node_mut(at.attempt).returned_to = Some(layer);
    }

    /// The layer to end, and how, now that nothing of this attempt is on its way any more.
    #[inline]
    pub(crate) fn completion(&self, at: Position) -> Option<(Position, Ending)> {
        let (layer, state) = (self.node(at.attempt).returned_to?, &self[at]);
        let is_complete = state.received == Received::All && !state.upload.is_on_its_way();
        Some((layer, state.ending.or(is_complete.then_some(Ending::Answered))?))
    }
}
