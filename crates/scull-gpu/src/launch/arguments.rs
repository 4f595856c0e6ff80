//! The bytes of a kernel's `Args` structure for one shape.

use scull_device::{MappedTensor, Swizzle};
use scull_ir::{Result, error};

use super::Binder;
use crate::OnDevice;
use crate::plan::{Argument, Mapped, Prepared, Size, Variant, division_constants, lay_out};

impl Binder<'_> {
    pub fn arguments(&self, variant: &Variant) -> Result<Vec<u8>> {
        let prepared = match variant.prepared.get() {
            Some(prepared) => prepared,
            None => {
                let prepared = self.prepare(&variant.kernel.arguments)?;
                variant.prepared.get_or_init(|| prepared)
            }
        };
        let mut bytes = prepared.bytes.clone();
        prepared.varying.iter().try_for_each(|(offset, argument)| self.write(argument, &mut bytes[*offset..]))?;
        Ok(bytes)
    }

    fn prepare(&self, arguments: &[Argument]) -> Result<Prepared> {
        let (offsets, size) = lay_out(arguments);
        let (mut bytes, mut varying) = (vec![0; size], Vec::new());
        for (mut argument, offset) in arguments.iter().cloned().zip(offsets) {
            let is_shared =
                !matches!(argument, Argument::Counters | Argument::Fault | Argument::Task(_) | Argument::Overlap(_))
                    && argument.buffer().is_none_or(|buffer| self.resident.plan.buffers[buffer].is_constant());
            if is_shared && argument.sizes_mut().iter().all(|size| size.fixed().is_some()) {
                self.write(&argument, &mut bytes[offset..])?;
            } else {
                varying.push((offset, argument));
            }
        }
        Ok(Prepared { bytes, varying })
    }

    pub fn int(&self, size: &Size) -> Result<i32> {
        let value = self.scope.get(size);
        i32::try_from(value).map_err(|_| error!(Input, "a size, stride or padding of {value} is too large for the GPU"))
    }

    fn write(&self, argument: &Argument, place: &mut [u8]) -> Result<()> {
        let mut put = |field: &[u8]| place[..field.len()].copy_from_slice(field);
        match argument {
            Argument::Pointer(address) => put(&self.address(address).to_le_bytes()),
            Argument::Counters => put(&self.counters.to_le_bytes()),
            Argument::Fault => put(&self.fault.address.to_le_bytes()),
            Argument::Task(index) => put(&self.int(&Size::Fixed(self.fault.first_task + *index as i64))?.to_le_bytes()),
            Argument::Overlap(size) => put(&i32::from(self.is_in_order && self.scope.get(size) > 0).to_le_bytes()),
            Argument::Int(size) => put(&self.int(size)?.to_le_bytes()),
            Argument::Long(size) => put(&self.scope.get(size).to_le_bytes()),
            Argument::Float(value) => put(&value.to_le_bytes()),
            Argument::Double(value) => put(&value.to_le_bytes()),
            Argument::Divisor(size) => {
                // Where a divisor is zero there is nothing to divide.
                let divisor = self.int(size)?.max(1) as u32;
                let [multiplier, shift] = division_constants(divisor);
                put([divisor, multiplier, shift].map(u32::to_le_bytes).as_flattened());
            }
            Argument::Map(mapped) => put(&self.tensor_map(mapped)?),
        }
        Ok(())
    }

    fn tensor_map(&self, mapped: &Mapped) -> Result<[u8; 128]> {
        let (device, item_bytes) = (&self.resident.gpu.device, mapped.element.bytes() as u64);
        let scaled = |sizes: &[Size], unit: u64| -> [u64; 5] {
            std::array::from_fn(|axis| sizes.get(axis).map_or(0, |size| self.scope.count(size) as u64 * unit))
        };
        let (element, address, step) = (mapped.element, self.address(&mapped.address), 128 / item_bytes as u32);
        let tensor = MappedTensor {
            element,
            address,
            dims: &scaled(&mapped.shape, 1)[..mapped.shape.len()],
            strides: &scaled(&mapped.strides, item_bytes)[..mapped.strides.len()],
            steps: &[1; 5][..mapped.shape.len()],
            swizzle: Swizzle::Bytes128,
        };
        let [w, x, y, z] = mapped.rows;
        let map = match mapped.windows {
            None => device.tiled_map(&tensor, &[step, w, x, y, z][..mapped.shape.len()]),
            Some([lower, upper, [x, y]]) => {
                let tensor = MappedTensor { steps: &[1, x as u32, y as u32, 1], ..tensor };
                device.im2col_map(&tensor, &lower, &upper, step, mapped.rows[0])
            }
        };
        Ok(map.on_device()?.to_bytes())
    }
}
