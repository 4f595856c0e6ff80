//! What the pool needs of the system. Its model check puts loom in this module's place.

pub(super) use std::sync::atomic::{AtomicBool, AtomicU64, fence};
pub(super) use std::thread;
use std::time::{Duration, Instant};

/// How long an idle worker spins. It covers the serial steps within and between runs, since waking is slow.
pub(super) const SPIN: Duration = Duration::from_millis(1);

/// Has the interface of loom's cell, which must know when an access ends.
pub(super) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Asks for a value's cache line, which is about to be written.
pub(super) fn claim_line<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction touches no memory that the program can see, and a core that lacks it does nothing.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Whether the condition came true within [`SPIN`].
pub(super) fn spin_briefly(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    loop {
        for _ in 0..256 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        let idle = start.elapsed();
        if idle > SPIN {
            return false;
        }
        if idle > SPIN / 16 {
            // On a crowded machine, the thread that everyone waits for may need this core.
            thread::yield_now();
        }
    }
}

pub(super) fn spin_until(condition: impl Fn() -> bool) {
    let mut spins = 0u32;
    while !condition() {
        // A long wait means that the other thread lost its core, perhaps to this one.
        spins = spins.saturating_add(1);
        if spins < 4096 { std::hint::spin_loop() } else { thread::yield_now() }
    }
}
