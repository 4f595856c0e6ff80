//! Memory that a thread will need soon, which the micro-kernel prefetches a line at a time between its multiplications.
//!
//! The hardware's own prefetcher only runs while a stream is being read. Steps that are short of memory bandwidth and
//! steps that are short of arithmetic would take turns waiting; this lets the second kind fetch for the first.

use std::cell::Cell;
use std::ops::Range;

use crate::plan::Job;

const CAPACITY: usize = 12;

/// The most weights that wait in the last-level cache for their task.
const BACKLOG_BYTES: usize = 8 << 20;

/// The most spans of weights that one job fetches for later ones.
const ERRANDS: usize = 3;

/// Bytes in order. Never dereferenced, so it may be anywhere.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: *const u8,
    pub bytes: usize,
}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::null(), bytes: 0 };

    /// What some of `count` equal parts cover.
    pub fn share(self, parts: Range<usize>, count: usize) -> Self {
        let edge = |part: usize| self.bytes * part / count;
        Self { start: self.start.wrapping_add(edge(parts.start)), bytes: edge(parts.end) - edge(parts.start) }
    }
}

// SAFETY: a span is never dereferenced.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

/// The weights that a job fetches for later ones.
pub(crate) type Errands = [Span; ERRANDS];

/// Hands the weights that are used about once, as in a classifier or a squeeze-and-excite, to the products before them.
pub(crate) fn assign_errands(jobs: &[Job]) -> Vec<Errands> {
    let mut errands = vec![[Span::EMPTY; ERRANDS]; jobs.len()];
    // The soonest needed last.
    let mut waiting: Vec<Span> = Vec::new();
    for (job, errands) in jobs.iter().zip(&mut errands).rev() {
        if let Some(weights) = job.task.streamed_weights() {
            waiting.push(Span { bytes: weights.bytes.min(BACKLOG_BYTES), ..weights });
            while waiting.iter().map(|span| span.bytes).sum::<usize>() > BACKLOG_BYTES || waiting.len() > CAPACITY {
                waiting.remove(0);
            }
        } else if let Some(own @ 1..) = job.task.lines().map(|lines| lines.weight_bytes) {
            // Memory delivers about a byte in the time of a vector instruction without slowing it.
            let extent = job.task.extent();
            let mut spare = extent.units.saturating_mul(extent.cost).saturating_sub(own);
            for errand in errands {
                let Some(span) = waiting.last_mut() else { break };
                let bytes = spare.min(span.bytes);
                (spare, span.bytes) = (spare - bytes, span.bytes - bytes);
                *errand = Span { start: span.start.wrapping_add(span.bytes), bytes };
                waiting.pop_if(|span| span.bytes == 0);
            }
        }
    }
    errands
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
