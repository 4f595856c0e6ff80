//! The state of one of a predictor's inputs or outputs. As in Paddle, its shape and its memory are set separately.

use std::ffi::{CString, c_void};
use std::fmt;

use scull::TensorInfo;
use scull_ir::{DType, Error, Result, Tensor, bail, ensure, error};

use crate::call::{c_string, items};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    Output,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Input { "input" } else { "output" })
    }
}

pub struct Slot {
    pub name: CString,
    pub lod: Vec<Vec<usize>>,
    role: Role,
    declared: TensorInfo,
    /// Absent until an input is reshaped or an output computed, and after either fails.
    shape: Option<Vec<usize>>,
    memory: Memory,
    /// Why the latest write failed. Writes return nothing, so until one succeeds a run must fail on their behalf, and
    /// not use the data from before.
    failure: Option<Error>,
}

enum Memory {
    None,
    /// Only the buffer's type and length count, not its shape. Once `exposed`, C may hold its address, so it is
    /// reused for whatever fits.
    Owned {
        buffer: Tensor,
        exposed: bool,
    },
    /// The caller's.
    Shared {
        dtype: DType,
        address: usize,
        bytes: usize,
    },
}

impl Slot {
    pub fn new(info: &TensorInfo, role: Role) -> Self {
        let (name, declared) = (c_string(&info.name), info.clone());
        Self { name, lod: Vec::new(), role, declared, shape: None, memory: Memory::None, failure: None }
    }

    /// Names the tensor in any error.
    pub fn read<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        body(self).map_err(|error| error.at(format_args!("{} '{}'", self.role, self.declared.name)))
    }

    /// As [`Slot::read`], for a change that only an input allows.
    pub fn write<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.read(|slot| {
            ensure!(slot.role == Role::Input, Input, "it can only be read");
            body(slot).inspect_err(|error| slot.failure = Some(error.clone()))
        })
    }

    pub fn dtype(&self) -> DType {
        match &self.memory {
            Memory::None => self.declared.dtype,
            Memory::Owned { buffer, .. } => buffer.dtype(),
            Memory::Shared { dtype, .. } => *dtype,
        }
    }

    pub fn shape(&self) -> Vec<Option<usize>> {
        self.shape
            .as_ref()
            .map_or_else(|| self.declared.shape.clone(), |shape| shape.iter().copied().map(Some).collect())
    }

    /// Whatever the failure, even in reading `sizes`, the old shape is gone.
    pub fn reshape(&mut self, sizes: Result<&[i32]>) -> Result<()> {
        if self.shape.take().is_none() {
            // The earlier failure was for want of a shape, and the data is as stale as it was then.
            self.failure = self.failure.take().map(|_| error!(Input, "it has no data"));
        }
        let sizes = sizes?;
        let shape = sizes.iter().map(|&size| usize::try_from(size)).collect::<Result<Vec<_>, _>>();
        let shape = shape.map_err(|_| error!(Input, "the shape {sizes:?} has a negative size"))?;
        Tensor::byte_size(self.dtype(), &shape)?;
        self.shape = Some(shape);
        Ok(())
    }

    /// The shape, and the bytes that it needs.
    fn extent(&self, dtype: DType) -> Result<(&[usize], usize)> {
        match (&self.shape, self.role) {
            (Some(shape), _) => Ok((shape, Tensor::byte_size(dtype, shape)?)),
            (None, Role::Input) => {
                Err(self.failure.clone().unwrap_or_else(|| error!(Input, "it has no shape: reshape it first")))
            }
            (None, Role::Output) => bail!(Input, "it has no data: the predictor has not run, or its last run failed"),
        }
    }

    /// The memory for the current shape, which the caller is to fill.
    pub fn allocate(&mut self, dtype: DType) -> Result<&mut [u8]> {
        let (shape, bytes) = self.extent(dtype)?;
        let reusable = |buffer: &Tensor, exposed| {
            buffer.dtype() == dtype && (buffer.bytes().len() == bytes || exposed && buffer.bytes().len() > bytes)
        };
        if !matches!(&self.memory, Memory::Owned { buffer, exposed } if reusable(buffer, *exposed)) {
            self.memory = Memory::Owned { buffer: Tensor::zeros(dtype, shape)?, exposed: false };
        }
        self.failure = None;
        let Memory::Owned { buffer, .. } = &mut self.memory else { unreachable!("the memory was just made") };
        Ok(&mut buffer.bytes_mut()[..bytes])
    }

    /// # Safety
    /// `data` is null, or holds the current shape's elements for as long as it is this slot's memory.
    pub unsafe fn share(&mut self, dtype: DType, data: *const c_void) -> Result<()> {
        let (_, bytes) = self.extent(dtype)?;
        ensure!(bytes == 0 || !data.is_null(), Input, "the data is null");
        (self.memory, self.failure) = (Memory::Shared { dtype, address: data.expose_provenance(), bytes }, None);
        Ok(())
    }

    /// The shape and its bytes, once the memory is known to hold that many of this type.
    fn filled(&self, dtype: DType) -> Result<(&[usize], &[u8])> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let (shape, needed) = self.extent(dtype)?;
        let held = match self.memory {
            Memory::None if needed == 0 => &[][..],
            Memory::None => bail!(Input, "it has no data"),
            Memory::Owned { ref buffer, .. } => buffer.bytes(),
            // SAFETY: the contract of `share`.
            Memory::Shared { address, bytes, .. } => unsafe {
                items(std::ptr::with_exposed_provenance(address), bytes, "the data")?
            },
        };
        ensure!(dtype == self.dtype(), Input, "it holds {}, not {dtype}", self.dtype());
        ensure!(held.len() >= needed, Input, "it was reshaped to {shape:?}, but not filled again");
        Ok((shape, &held[..needed]))
    }

    /// The tensor, which shares the memory where it can.
    pub fn contents(&self, dtype: DType) -> Result<Tensor> {
        let (shape, bytes) = self.filled(dtype)?;
        match &self.memory {
            // Copying makes booleans 0 or 1.
            Memory::Owned { buffer, .. } if buffer.bytes().len() == bytes.len() && dtype != DType::Bool => {
                buffer.reshaped(shape)
            }
            _ => Tensor::copy_from_bytes(dtype, shape, bytes),
        }
    }

    /// The address of the elements, for C to keep, and their count.
    pub fn expose(&mut self, dtype: DType) -> Result<(*mut c_void, usize)> {
        let (_, bytes) = self.filled(dtype)?;
        let (mut address, count) = (bytes.as_ptr().cast_mut(), bytes.len() / dtype.size());
        if let Memory::Owned { buffer, exposed } = &mut self.memory {
            (address, *exposed) = (buffer.bytes_mut().as_mut_ptr(), true);
        }
        Ok((address.cast(), count))
    }

    /// Forgets an output's result, and frees it unless C may hold its address.
    pub fn invalidate(&mut self) {
        self.shape = None;
        if !matches!(self.memory, Memory::Owned { exposed: true, .. }) {
            self.memory = Memory::None;
        }
    }

    /// Takes an output's result.
    pub fn store(&mut self, result: Tensor) {
        self.shape = Some(result.shape().to_vec());
        match &mut self.memory {
            Memory::Owned { buffer, exposed: true }
                if buffer.dtype() == result.dtype() && buffer.len() >= result.len() =>
            {
                buffer.bytes_mut()[..result.bytes().len()].copy_from_slice(result.bytes());
            }
            memory => *memory = Memory::Owned { buffer: result, exposed: false },
        }
    }
}
