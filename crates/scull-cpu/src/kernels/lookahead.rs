//! Memory that a thread will need soon, which the micro-kernel prefetches a line at a time between its multiplications.
//!
//! The hardware's own prefetcher only runs while a stream is being read. Steps that are short of memory bandwidth and
//! steps that are short of arithmetic would take turns waiting; this lets the second kind fetch for the first.

use std::cell::Cell;

use crate::vector::prefetch;

const CAPACITY: usize = 8;

/// Bytes in order. Never dereferenced, so it may be anywhere.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: *const u8,
    pub bytes: usize,
}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::null(), bytes: 0 };
}

/// Fetches a span over a number of turns, as four streams. A Xeon's memory delivers those a third faster than one.
pub(crate) struct Prefetcher {
    next: *const u8,
    /// The bytes from one stream to the next.
    quarter: usize,
    /// The bytes of a stream that a turn covers, and those that are due.
    share: isize,
    due: isize,
    /// The bytes of a cache line. Were they known, the compiler would unroll a loop that mostly runs once.
    line: isize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new(span: Span, turns: usize) -> Self {
        let quarter = span.bytes.div_ceil(4 * 64) * 64;
        Self {
            next: span.start,
            quarter,
            share: quarter.div_ceil(turns.max(1)).cast_signed(),
            due: 0,
            line: std::hint::black_box(64),
        }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.due += self.share;
        while self.due > 0 {
            (0..4).for_each(|stream| prefetch(self.next.wrapping_add(stream * self.quarter)));
            (self.next, self.due) = (self.next.wrapping_add(64), self.due - self.line);
        }
    }
}

/// A queue of spans.
pub(crate) struct Lookahead {
    spans: [Cell<Span>; CAPACITY],
    front: Cell<usize>,
    back: Cell<usize>,
}

impl Lookahead {
    pub fn new() -> Self {
        Self { spans: [const { Cell::new(Span::EMPTY) }; CAPACITY], front: Cell::new(0), back: Cell::new(0) }
    }

    pub fn clear(&self) {
        self.front.set(0);
        self.back.set(0);
    }

    /// Does nothing once the queue is full.
    pub fn push(&self, span: Span) {
        if self.is_empty() {
            self.clear();
        }
        if let Some(slot) = self.spans.get(self.back.get()).filter(|_| span.bytes > 0) {
            slot.set(span);
            self.back.set(self.back.get() + 1);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.front == self.back
    }

    /// Takes up to `bytes` from the first span.
    pub fn take(&self, bytes: usize) -> Span {
        if self.is_empty() {
            return Span::EMPTY;
        }
        let slot = &self.spans[self.front.get()];
        let (span, bytes) = (slot.get(), bytes.min(slot.get().bytes));
        slot.set(Span { start: span.start.wrapping_add(bytes), bytes: span.bytes - bytes });
        self.front.set(self.front.get() + usize::from(bytes == span.bytes));
        Span { bytes, ..span }
    }
}
