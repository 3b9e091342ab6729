//! A doubly linked list through a slab, so that any entry leaves in constant time.

use slab::Slab;

const NONE: usize = usize::MAX;

pub(super) struct Node<T> {
    pub(super) value: T,
    previous: usize,
    next: usize,
}

impl<T> Node<T> {
    pub(super) fn new(value: T) -> Self {
        Self { value, previous: NONE, next: NONE }
    }
}

pub(super) struct List {
    first: usize,
    last: usize,
    len: usize,
}

fn key(index: usize) -> Option<usize> {
    (index != NONE).then_some(index)
}

impl List {
    pub(super) const EMPTY: Self = Self { first: NONE, last: NONE, len: 0 };

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn first(&self) -> Option<usize> {
        key(self.first)
    }

    pub(super) fn last(&self) -> Option<usize> {
        key(self.last)
    }

    pub(super) fn after<T>(nodes: &Slab<Node<T>>, index: usize) -> Option<usize> {
        key(nodes[index].next)
    }

    pub(super) fn before<T>(nodes: &Slab<Node<T>>, index: usize) -> Option<usize> {
        key(nodes[index].previous)
    }

    #[inline]
    pub(super) fn push<T>(&mut self, nodes: &mut Slab<Node<T>>, index: usize) {
        let node = &mut nodes[index];
        (node.previous, node.next) = (self.last, NONE);
        match nodes.get_mut(self.last) {
            Some(last) => last.next = index,
            None => self.first = index,
        }
        self.last = index;
        self.len += 1;
    }

    #[inline]
    pub(super) fn remove<T>(&mut self, nodes: &mut Slab<Node<T>>, index: usize) {
        let Node { previous, next, .. } = nodes[index];
        match nodes.get_mut(previous) {
            Some(node) => node.next = next,
            None => self.first = next,
        }
        match nodes.get_mut(next) {
            Some(node) => node.previous = previous,
            None => self.last = previous,
        }
        self.len -= 1;
    }
}
