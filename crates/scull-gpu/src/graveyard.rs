//! Keeps what the device may still be using until it has finished, so that dropping something never has to wait.

use std::collections::VecDeque;
use std::sync::Mutex;

use scull_device::Fence;

use crate::lock;

type Grave = (Vec<Fence>, Box<dyn Send>);

static GRAVES: Mutex<VecDeque<Grave>> = Mutex::new(VecDeque::new());

/// A fence that fails belongs to a device on which nothing runs any more.
pub fn is_over(fence: &Fence) -> bool {
    fence.is_reached().unwrap_or(true)
}

pub fn bury(fences: Vec<Fence>, remains: Box<dyn Send>) {
    if !fences.iter().all(is_over) {
        lock(&GRAVES).push_back((fences, remains));
    }
}

/// Drops what is no longer in use, giving up after `patience` things that still are.
pub fn collect(mut patience: usize) {
    let count = lock(&GRAVES).len();
    for _ in 0..count {
        // No lock is held during a drop, which may run a foreign owner's code.
        let Some(grave) = lock(&GRAVES).pop_front() else { return };
        if !grave.0.iter().all(is_over) {
            lock(&GRAVES).push_back(grave);
            if patience == 0 {
                return;
            }
            patience -= 1;
        }
    }
}
