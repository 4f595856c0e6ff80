//! Bounds how much work of one kind is under way.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use scull::Result;
use scull::hosting::{generation, poll};

/// A semaphore that admits in the order of arrival. In a forked child, where its holders are gone, it admits all.
pub(crate) struct Gate {
    capacity: usize,
    generation: u64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    used: usize,
    tickets: u64,
    waiting: Vec<u64>,
}

pub(crate) struct Permit<'a>(&'a Gate, usize);

impl Gate {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, generation: generation(), state: Mutex::default(), changed: Condvar::new() }
    }

    fn lock(&self) -> Option<MutexGuard<'_, State>> {
        (self.generation == generation()).then(|| self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// What is larger than the capacity goes alone.
    pub fn enter(&self, weight: usize) -> Result<Permit<'_>> {
        let weight = weight.min(self.capacity);
        let Some(mut state) = self.lock() else { return Ok(Permit(self, 0)) };
        let (ticket, mut outcome) = (state.tickets, Ok(()));
        state.tickets += 1;
        state.waiting.push(ticket);
        while outcome.is_ok() && (state.waiting[0] != ticket || state.used + weight > self.capacity) {
            state =
                self.changed.wait_timeout(state, Duration::from_millis(50)).unwrap_or_else(PoisonError::into_inner).0;
            outcome = poll();
        }
        state.waiting.retain(|&other| other != ticket);
        state.used += if outcome.is_ok() { weight } else { 0 };
        self.changed.notify_all();
        outcome.map(|()| Permit(self, weight))
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        if let Some(mut state) = self.0.lock() {
            state.used -= self.1;
            self.0.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn what_is_inside_never_outweighs_the_capacity() {
        let (gate, inside) = (&Gate::new(5), &AtomicUsize::new(0));
        let pass = |weight: usize| {
            let _permit = gate.enter(weight).unwrap();
            assert!(inside.fetch_add(weight.min(5), SeqCst) + weight.min(5) <= 5);
            std::thread::yield_now();
            inside.fetch_sub(weight.min(5), SeqCst);
        };
        std::thread::scope(|scope| {
            (1..9).for_each(|weight| _ = scope.spawn(move || (0..200).for_each(|_| pass(weight))))
        });
    }

    #[test]
    fn a_wait_can_be_interrupted_and_leaves_the_queue() {
        let gate = Gate::new(1);
        let held = gate.enter(1).unwrap();
        assert!(scull::hosting::watching(|| true, || gate.enter(1)).is_err());
        drop(held);
        assert!(gate.enter(1).is_ok());
    }
}
