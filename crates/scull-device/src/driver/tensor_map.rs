//! Descriptors for the tensor memory accelerator of compute capability 9.0 and later.

use std::ffi::c_void;

use crate::sys::cuda::*;
use crate::{Device, Element, Error, Result};

/// A `CUtensorMap`, passed to a kernel by value as a `__grid_constant__` argument aligned to 64 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    pub fn to_bytes(self) -> [u8; 128] {
        bytemuck::cast(self.0)
    }
}

/// How rows are permuted in shared memory. A box's innermost extent must fit in the named bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swizzle {
    None,
    Bytes32,
    Bytes64,
    Bytes128,
}

/// A tensor in device memory, innermost dimension first. Reads outside it give zero.
#[derive(Clone, Copy, Debug)]
pub struct MappedTensor<'a> {
    pub element: Element,
    /// A multiple of 16.
    pub address: u64,
    /// One to five sizes.
    pub dims: &'a [u64],
    /// In bytes, for every dimension but the innermost; multiples of 16.
    pub strides: &'a [u64],
    /// The step between copied elements, for every dimension: a convolution's stride, or 1.
    pub steps: &'a [u32],
    pub swizzle: Swizzle,
}

impl MappedTensor<'_> {
    /// The driver's codes for the element and the swizzle, once the slices are known to agree.
    fn codes(&self, others_fit: bool) -> Result<(i32, i32)> {
        let rank = self.dims.len();
        if !(others_fit && rank <= 5 && self.strides.len() + 1 == rank && self.steps.len() == rank) {
            return Err(Error::Invalid(format!("a tensor map's lists do not fit its rank: {self:?}")));
        }
        let element = match self.element {
            Element::F16 => CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            Element::Bf16 => CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            Element::Tf32 => CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
            Element::F32 => CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            Element::F64 => CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
            Element::Byte => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        };
        let swizzle = match self.swizzle {
            Swizzle::None => CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes32 => CU_TENSOR_MAP_SWIZZLE_32B,
            Swizzle::Bytes64 => CU_TENSOR_MAP_SWIZZLE_64B,
            Swizzle::Bytes128 => CU_TENSOR_MAP_SWIZZLE_128B,
        };
        Ok((element, swizzle))
    }
}

impl Device {
    /// A map that copies boxes of `extent` elements, innermost first, each at most 256.
    pub fn tiled_map(&self, tensor: &MappedTensor<'_>, extent: &[u32]) -> Result<TensorMap> {
        let (element, swizzle) = tensor.codes(extent.len() == tensor.dims.len())?;
        let (cuda, _context) = (self.cuda("a tensor map")?, self.enter()?);
        let mut map = TensorMap([0; 16]);
        // SAFETY: `codes` checked every slice against the rank, and the address is only recorded.
        unsafe {
            call!(
                self.driver() => cuda,
                cuTensorMapEncodeTiled(
                    &mut map,
                    element,
                    tensor.dims.len() as u32,
                    tensor.address as *mut c_void,
                    tensor.dims.as_ptr(),
                    tensor.strides.as_ptr(),
                    extent.as_ptr(),
                    tensor.steps.as_ptr(),
                    CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                )
            )
        }?;
        Ok(map)
    }

    /// A map that copies `channels` channels of `pixels` successive filter positions from a channels-last tensor.
    ///
    /// The corners have one entry for each spatial dimension, innermost first. For a convolution, `lower` is minus
    /// the leading padding and `upper` is the trailing padding minus `(kernel - 1) * dilation`.
    pub fn im2col_map(
        &self,
        tensor: &MappedTensor<'_>,
        lower: &[i32],
        upper: &[i32],
        channels: u32,
        pixels: u32,
    ) -> Result<TensorMap> {
        let corners_fit = !lower.is_empty() && lower.len() + 2 == tensor.dims.len() && upper.len() == lower.len();
        let (element, swizzle) = tensor.codes(corners_fit)?;
        let (cuda, _context) = (self.cuda("a tensor map")?, self.enter()?);
        let mut map = TensorMap([0; 16]);
        // SAFETY: `codes` checked every slice against the rank, and the address is only recorded.
        unsafe {
            call!(
                self.driver() => cuda,
                cuTensorMapEncodeIm2col(
                    &mut map,
                    element,
                    tensor.dims.len() as u32,
                    tensor.address as *mut c_void,
                    tensor.dims.as_ptr(),
                    tensor.strides.as_ptr(),
                    lower.as_ptr(),
                    upper.as_ptr(),
                    channels,
                    pixels,
                    tensor.steps.as_ptr(),
                    CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                )
            )
        }?;
        Ok(map)
    }
}
