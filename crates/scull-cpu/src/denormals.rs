//! Treats denormal numbers as zero during a run: on many cores each one costs over a hundred cycles.

/// Flushes denormals on this thread until dropped, then restores the mode it found.
pub(crate) struct FlushDenormals {
    saved: u64,
}

impl FlushDenormals {
    pub fn new() -> Self {
        let saved = control::read();
        control::write(saved | control::FLUSH);
        Self { saved }
    }
}

impl Drop for FlushDenormals {
    fn drop(&mut self) {
        control::write(self.saved);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    /// MXCSR's flush-to-zero and denormals-are-zero bits.
    pub const FLUSH: u64 = 1 << 15 | 1 << 6;

    pub fn read() -> u64 {
        let mut value = 0u32;
        // SAFETY: stores the register to a local.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack)) };
        value.into()
    }

    pub fn write(value: u64) {
        let value = value as u32;
        // SAFETY: the value came from the register, with at most the two flush bits added.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    /// FPCR's flush-to-zero bit.
    pub const FLUSH: u64 = 1 << 24;

    pub fn read() -> u64 {
        let value;
        // SAFETY: reads a register.
        unsafe { std::arch::asm!("mrs {}, fpcr", out(reg) value, options(nostack)) };
        value
    }

    pub fn write(value: u64) {
        // SAFETY: the value came from the register, with at most the flush bit added.
        unsafe { std::arch::asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub const FLUSH: u64 = 0;

    pub fn read() -> u64 {
        0
    }

    pub fn write(_: u64) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;

    #[test]
    fn flushes_and_restores() {
        let denormal = || black_box(black_box(f32::MIN_POSITIVE) / black_box(4.0)).to_bits();
        let guard = super::FlushDenormals::new();
        assert_eq!(denormal(), 0);
        drop(guard);
        assert_ne!(denormal(), 0);
    }
}
