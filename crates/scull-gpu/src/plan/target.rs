//! The device and the options, as far as they shape a plan.

use scull_compile::backend::{Integers, Offer, Pieces};
use scull_device::{DeviceInfo, Element, Version};
use scull_ir::{DType, Precision};

use super::Family;
use super::size::PORTABLE_CLUSTER;

/// A third of a millisecond on the bus. Smaller pieces would lose more in their kernels than they hide.
const PIECE_BYTES: usize = 16 << 20;
/// What the tensor cores do in four times a byte's time on the bus. An f32 product is three in f16.
const PIECE_FLOPS_PER_BYTE: f64 = 30_000.0;

/// All that lowering knows of the device and the options.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// 90 for compute capability 9.0.
    pub capability: u32,
    pub multiprocessors: i64,
    pub shared_bytes: i64,
    /// The most blocks in any cluster. The driver may allow a kernel fewer.
    pub largest_cluster: i64,
    pub precision: Precision,
    pub conv_tf32: bool,
    pub matmul_tf32: bool,
    pub tensor_cores: bool,
    /// Whether NVRTC knows warpgroup products of u8 by i8, and warp products of e4m3.
    pub mixes_signs: bool,
    pub flash_attention: bool,
    pub efficient_attention: bool,
    /// These two are as in [`Offer`].
    pub narrows_everything: bool,
    pub pieces: Option<Pieces>,
}

impl Target {
    pub fn new(info: &DeviceInfo, compiler: Option<Version>, options: &crate::GpuOptions) -> Self {
        let capability = info.cuda_capability();
        Self {
            capability,
            multiprocessors: info.multiprocessors.into(),
            shared_bytes: info.shared_bytes_per_block.into(),
            largest_cluster: if info.clusters { PORTABLE_CLUSTER } else { 1 },
            precision: options.precision,
            conv_tf32: options.allows_tf32(options.conv_tf32),
            matmul_tf32: options.allows_tf32(options.matmul_tf32),
            tensor_cores: options.tensor_cores,
            mixes_signs: Self::compiler_mixes_signs(compiler),
            flash_attention: options.flash_attention && options.tensor_cores && capability >= 75,
            efficient_attention: options.memory_efficient_attention,
            narrows_everything: false,
            // A piece may get other kernels than its batch, and so other last bits.
            pieces: (!options.deterministic).then_some(Pieces {
                least_bytes: PIECE_BYTES,
                most_flops_per_byte: PIECE_FLOPS_PER_BYTE / if options.precision == Precision::F32 { 3.0 } else { 1.0 },
            }),
        }
    }

    pub fn compiler_mixes_signs(version: Option<Version>) -> bool {
        version.is_some_and(|version| (version.major, version.minor) >= (12, 4))
    }

    pub fn has_clusters(&self) -> bool {
        self.largest_cluster > 1
    }

    /// Whether kernels may start before their predecessor ends.
    pub fn overlaps_kernels(&self) -> bool {
        self.capability >= 90
    }

    /// Turing's take only f16 and bytes.
    pub fn has_tensor_cores_for(&self, element: Element) -> bool {
        self.tensor_cores && self.capability >= if matches!(element, Element::F16 | Element::Byte) { 75 } else { 80 }
    }

    /// For every element.
    pub fn has_tensor_cores(&self) -> bool {
        self.has_tensor_cores_for(Element::Tf32)
    }

    pub fn has_warpgroups(&self) -> bool {
        self.tensor_cores && self.capability == 90
    }

    pub fn narrow(&self) -> DType {
        match self.precision {
            Precision::F16 => DType::F16,
            Precision::Bf16 => DType::BF16,
            _ => DType::F32,
        }
    }

    pub fn offer(&self) -> Offer {
        // While one run computes, another's inputs arrive and a third's outputs leave.
        Offer {
            narrow: self.narrow(),
            is_coarse: self.precision == Precision::Bf16,
            narrows_everything: self.narrows_everything,
            integers: match self.has_tensor_cores_for(Element::Byte) {
                true if self.capability >= 89 && self.mixes_signs => Integers::StaticAndFloat8,
                true => Integers::Static,
                false => Integers::None,
            },
            reads_transposed: false,
            overlapping_runs: 3,
            pieces: self.pieces,
        }
    }

    /// How products of a type are computed.
    pub fn element(&self, dtype: DType, family: Family) -> Element {
        let allows_tf32 = if family == Family::Convolution { self.conv_tf32 } else { self.matmul_tf32 };
        match dtype {
            DType::F16 => Element::F16,
            DType::BF16 => Element::Bf16,
            DType::F64 => Element::F64,
            DType::U8 | DType::I8 => Element::Byte,
            _ if allows_tf32 && self.has_tensor_cores() => Element::Tf32,
            _ => Element::F32,
        }
    }
}
