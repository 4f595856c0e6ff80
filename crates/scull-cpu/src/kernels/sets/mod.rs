//! The kernels compiled for each instruction set, and the check that the CPU has it.

#[cfg(target_arch = "x86_64")]
pub(super) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod bf16;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::fmt;

use super::Kernels;
use super::digits::DigitKernels;
use super::matrix_unit::MatrixKernels;

/// A family of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    /// Plain Rust, for any CPU.
    Portable,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// x86-64 with AVX-512F.
    Avx512,
    /// 64-bit Arm.
    Neon,
}

impl InstructionSet {
    /// Every instruction set, slowest first.
    pub const ALL: [Self; 4] = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512];

    /// The spelling that `SCULL_CPU_ISA` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }

    /// The instruction sets that this CPU has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|set| set.kernels().is_some())
    }

    /// The kernels, if this CPU can run them.
    pub(crate) fn kernels(self) -> Option<&'static Kernels> {
        match self {
            Self::Portable => Some(&portable::KERNELS),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => avx2::detect(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => avx512::detect(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => neon::detect(),
            _ => None,
        }
    }

    /// The kernels for products in bf16, if this CPU has any at this level.
    pub(crate) fn matrix_kernels(self, unit: MatrixUnit) -> Option<&'static MatrixKernels> {
        match (self, unit) {
            (Self::Portable, MatrixUnit::Emulated) => Some(&portable::MATRIX_UNIT),
            (Self::Portable, _) => Some(&portable::DOT_PRODUCTS),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, MatrixUnit::Own) => amx::detect().or_else(bf16::detect),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, _) => bf16::detect(),
            #[cfg(target_arch = "aarch64")]
            (Self::Neon, _) => neon::detect_bf16(),
            _ => None,
        }
    }

    pub(crate) fn digit_kernels(self, unit: MatrixUnit) -> Option<&'static DigitKernels> {
        match (self, unit) {
            (Self::Portable, MatrixUnit::Emulated) => Some(&portable::DIGIT_UNIT),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, MatrixUnit::Own) => amx::digits::detect(),
            _ => None,
        }
    }
}

/// What multiplies tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixUnit {
    Unused,
    /// The CPU's, if it has one.
    Own,
    /// For tests, with the portable instruction set.
    Emulated,
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
