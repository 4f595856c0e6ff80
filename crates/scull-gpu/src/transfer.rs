//! Moves inputs and outputs through a fixed ring of pinned memory, so that the host's copy of one piece overlaps the
//! bus's copy of another and no shape needs more of it.

use std::collections::VecDeque;

use scull_device::{Device, Event, PinnedBuffer, Result, Stream};

const SLOTS: usize = 8;
const SLOT_BYTES: usize = 256 << 10;

pub struct Staging {
    memory: PinnedBuffer,
    /// By slot: reached when the slot's latest transfer has run.
    events: Vec<Event>,
    next: usize,
}

impl Staging {
    pub fn new(device: &Device) -> Result<Self> {
        let events = (0..SLOTS).map(|_| device.untimed_event()).collect::<Result<_>>()?;
        Ok(Self { memory: device.alloc_pinned(SLOTS * SLOT_BYTES)?, events, next: 0 })
    }

    fn take_slot(&mut self) -> usize {
        self.next = (self.next + 1) % SLOTS;
        self.next
    }

    /// # Safety
    /// `to` must have room for `from`. It and this ring must stay alive until the stream has been waited for.
    pub unsafe fn upload(&mut self, stream: &Stream, to: u64, from: &[u8]) -> Result<()> {
        for (index, piece) in from.chunks(SLOT_BYTES).enumerate() {
            let slot = self.take_slot();
            self.events[slot].synchronize()?;
            let staged = &mut self.memory[slot * SLOT_BYTES..][..piece.len()];
            staged.copy_from_slice(piece);
            // SAFETY: the slot is left alone until its event is reached; the rest is passed on to the caller.
            unsafe { stream.upload(to + (index * SLOT_BYTES) as u64, staged) }?;
            stream.record(&self.events[slot])?;
        }
        Ok(())
    }

    /// Fills each target from its address, once the stream's earlier work is done.
    ///
    /// # Safety
    /// As for `upload`, and earlier uploads must have used the same stream.
    pub unsafe fn download<'a>(
        &mut self,
        stream: &Stream,
        targets: impl Iterator<Item = (&'a mut [u8], u64)>,
    ) -> Result<()> {
        let mut pending: VecDeque<(usize, &mut [u8])> = VecDeque::with_capacity(SLOTS);
        for (target, from) in targets {
            for (index, piece) in target.chunks_mut(SLOT_BYTES).enumerate() {
                if let Some((slot, piece)) = (pending.len() == SLOTS).then(|| pending.pop_front()).flatten() {
                    self.collect(slot, piece)?;
                }
                let slot = self.take_slot();
                // SAFETY: the stream orders this after any upload from the slot, which is next read after its event.
                unsafe {
                    stream.download(
                        &mut self.memory[slot * SLOT_BYTES..][..piece.len()],
                        from + (index * SLOT_BYTES) as u64,
                    )
                }?;
                stream.record(&self.events[slot])?;
                pending.push_back((slot, piece));
            }
        }
        pending.into_iter().try_for_each(|(slot, piece)| self.collect(slot, piece))
    }

    fn collect(&self, slot: usize, piece: &mut [u8]) -> Result<()> {
        self.events[slot].synchronize()?;
        piece.copy_from_slice(&self.memory[slot * SLOT_BYTES..][..piece.len()]);
        Ok(())
    }
}
