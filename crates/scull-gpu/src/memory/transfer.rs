//! Moves inputs and outputs between the host and the device.
//!
//! The GPU copies pinned memory by itself. Other memory passes through a ring of pinned slots, so that the host's copy of one
//! piece overlaps the bus's copy of another. The bus is several times faster than one core, so a few lasting threads share
//! the host's copy.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::{Arc, Mutex};
use std::thread;

use scull_device::{Device, Event, PinnedBuffer, Result, Stream};
use scull_ir::fork::Lazy;
use scull_threads::Pool;

use super::PinnedPool;
use crate::lock;

const SLOTS: usize = 4;
/// Slots grow with the tensors.
const LEAST_SLOT_BYTES: usize = 256 << 10;
const MOST_SLOT_BYTES: usize = 4 << 20;
/// So many keep up with a bus of 50 GB/s.
const MOST_THREADS: usize = 8;
/// What a thread must have to copy to be worth waking.
const BYTES_PER_THREAD: usize = 128 << 10;

static COPIERS: Lazy<Pool> = Lazy::new(|| {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    Pool::new(cores.div_ceil(2).min(MOST_THREADS), "scull-copy", || ())
});

/// Has `write` fill the parts of `target`, on several threads if it is long. It gets each with its offset, a multiple of 4096.
pub fn fill_on_host(target: &mut [u8], write: &(dyn Fn(usize, &mut [u8]) + Sync)) {
    let count = target.len() / BYTES_PER_THREAD;
    if count < 3 {
        return write(0, target);
    }
    let bytes = target.len().div_ceil(count.min(4 * MOST_THREADS)).next_multiple_of(4096);
    let parts: Vec<_> = target.chunks_mut(bytes).map(Mutex::new).collect();
    COPIERS.run(parts.len(), &|part, _| write(part * bytes, &mut lock(&parts[part])));
}

fn copy_on_host(target: &mut [u8], source: &[u8]) {
    fill_on_host(target, &|offset, part| part.copy_from_slice(&source[offset..][..part.len()]));
}

pub struct Staging {
    pub pool: Arc<PinnedPool>,
    ring: PinnedBuffer,
    /// By slot: reached when the slot's latest transfer has run.
    events: Vec<Event>,
    next: usize,
}

impl Staging {
    pub fn new(device: &Device) -> Result<Self> {
        let events = (0..SLOTS).map(|_| device.untimed_event()).collect::<Result<_>>()?;
        Ok(Self { pool: PinnedPool::of(device), ring: device.alloc_pinned(SLOTS * LEAST_SLOT_BYTES)?, events, next: 0 })
    }

    fn slot_bytes(&self) -> usize {
        self.ring.len() / SLOTS
    }

    /// Freeing the old ring waits for the device, so only a run that `waits` anyway outgrows it.
    fn fit(&mut self, device: &Device, bytes: usize, waits: bool) -> Result<()> {
        let wanted = bytes.min(MOST_SLOT_BYTES).next_power_of_two();
        if waits && wanted > self.slot_bytes() {
            self.events.iter().try_for_each(Event::synchronize)?;
            self.ring = device.alloc_pinned(SLOTS * wanted)?;
        }
        Ok(())
    }

    /// The next slot, once its last transfer has run.
    fn take_slot(&mut self) -> Result<usize> {
        self.next = (self.next + 1) % SLOTS;
        self.events[self.next].synchronize().map(|()| self.next)
    }

    fn slot(&mut self, slot: usize, bytes: usize) -> &mut [u8] {
        let start = slot * self.slot_bytes();
        &mut self.ring[start..][..bytes]
    }

    /// # Safety
    /// `to` must have room for `from`. It and `self` must stay alive until the stream has been waited for, and if the
    /// run `waits`, so must `from`.
    pub unsafe fn upload(&mut self, stream: &Stream, to: u64, from: &[u8], waits: bool) -> Result<()> {
        if waits && self.pool.holds(from) {
            // SAFETY: passed on to the caller.
            return unsafe { stream.upload(to, from) };
        }
        self.fit(stream.device(), from.len(), waits)?;
        for (piece, to) in from.chunks(self.slot_bytes()).zip((to..).step_by(self.slot_bytes())) {
            let slot = self.take_slot()?;
            let staged = self.slot(slot, piece.len());
            copy_on_host(staged, piece);
            // SAFETY: the slot is left alone until its event is reached; the rest is passed on to the caller.
            unsafe { stream.upload(to, staged) }?;
            stream.record(&self.events[slot])?;
        }
        Ok(())
    }

    /// Fills each target from its address, after the stream's earlier work.
    ///
    /// # Safety
    /// Each address must hold as many bytes as its target. The stream must be waited for, after a failure too, before any of
    /// them or `self` is used or dropped.
    pub unsafe fn download(&mut self, stream: &Stream, mut targets: Vec<(&mut [u8], u64)>) -> Result<()> {
        for (target, from) in targets.extract_if(.., |(target, _)| self.pool.holds(target)) {
            // SAFETY: passed on to the caller.
            unsafe { stream.download(target, from) }?;
        }
        self.fit(stream.device(), targets.iter().map(|(target, _)| target.len()).max().unwrap_or(0), true)?;
        let (bytes, mut pending) = (self.slot_bytes(), VecDeque::with_capacity(SLOTS));
        for (piece, from) in
            targets.into_iter().flat_map(|(target, from)| target.chunks_mut(bytes).zip((from..).step_by(bytes)))
        {
            if let Some((slot, piece)) = (pending.len() == SLOTS).then(|| pending.pop_front()).flatten() {
                self.collect(slot, piece)?;
            }
            let slot = self.take_slot()?;
            // SAFETY: the slot is next read after its event; the rest is passed on to the caller.
            unsafe { stream.download(self.slot(slot, piece.len()), from) }?;
            stream.record(&self.events[slot])?;
            pending.push_back((slot, piece));
        }
        pending.into_iter().try_for_each(|(slot, piece)| self.collect(slot, piece))
    }

    fn collect(&mut self, slot: usize, piece: &mut [u8]) -> Result<()> {
        self.events[slot].synchronize()?;
        copy_on_host(piece, self.slot(slot, piece.len()));
        Ok(())
    }
}
