//! The one copy on the device of the constants of all a model's plans.

use std::collections::HashMap;

use scull_device::{DeviceBuffer, Priority};
use scull_ir::{Error, Result, Tensor, TensorId, ensure, error};

use super::{Binder, Borrowed, Gpu, Handles, Resident};
use crate::OnDevice;
use crate::memory::Reporting;
use crate::plan::{ALIGNMENT, Address, Argument, Home, MOST_ELEMENTS, Plan, Scope, Variant};

/// A tensor as it is, or what some kernels make of it. Each kernel is its source and its numbers.
#[derive(PartialEq, Eq, Hash)]
struct Contents<'a>(TensorId, usize, Vec<(&'a str, String)>);

/// Where a plan's buffer lies in the constants' memory.
#[derive(Clone, Copy)]
pub struct Place {
    pub offset: u64,
    /// False if an earlier plan has the same contents there.
    is_first: bool,
}

fn tensor(plan: &Plan, buffer: usize) -> Option<&Tensor> {
    if let Home::Constant(tensor) = &plan.buffers[buffer].home { tensor.as_ref() } else { None }
}

/// The buffer that a packing kernel reads, which is a constant or was packed earlier, and the one that it writes.
fn ends(plan: &Plan, packing: &Variant) -> Result<(usize, usize)> {
    let target = packing.kernel.buffers().find(|&buffer| matches!(plan.buffers[buffer].home, Home::Packed));
    let source = packing.kernel.buffers().find(|&buffer| Some(buffer) != target);
    source.zip(target).ok_or_else(no_source)
}

fn no_source() -> Error {
    error!(Device, "a packed constant has no source")
}

/// By plan and buffer, and then the bytes of all.
pub fn place(plans: &[Plan]) -> Result<(Vec<Vec<Option<Place>>>, usize)> {
    let (mut offsets, mut bytes, mut places) = (HashMap::new(), 0, Vec::new());
    for plan in plans {
        let mut packed: HashMap<usize, (&Tensor, Vec<_>)> = HashMap::new();
        for packing in &plan.packing {
            let (source, target) = ends(plan, packing)?;
            let origin =
                tensor(plan, source).map(|tensor| (tensor, Vec::new())).or_else(|| packed.get(&source).cloned());
            let unnamed = |argument: &Argument| match argument {
                Argument::Pointer(address) => Argument::Pointer(Address { buffer: 0, ..address.clone() }),
                _ => argument.clone(),
            };
            let numbers = format!("{:?}", Vec::from_iter(packing.kernel.arguments.iter().map(unnamed)));
            packed
                .entry(target)
                .or_insert(origin.ok_or_else(no_source)?)
                .1
                .push((&*plan.sources[packing.source].generated, numbers));
        }
        let mut own = Vec::new();
        for (index, buffer) in plan.buffers.iter().enumerate() {
            let elements = buffer.elements.fixed().filter(|_| buffer.is_constant()).unwrap_or(0);
            ensure!(elements <= MOST_ELEMENTS, Unsupported, "a constant is too large for the GPU");
            // A constant that is only packed, and never read by a task, needs no room of its own.
            let read = tensor(plan, index).filter(|_| buffer.lifetime.is_some()).map(|tensor| (tensor, Vec::new()));
            own.push(packed.remove(&index).or(read).map(|(source, kernels)| {
                let (length, known) = (elements as usize * buffer.dtype.size(), offsets.len());
                let offset = *offsets.entry(Contents(source.identity(), length, kernels)).or_insert(bytes as u64);
                let is_first = offsets.len() > known;
                bytes += if is_first { length.next_multiple_of(ALIGNMENT) } else { 0 };
                Place { offset, is_first }
            }));
        }
        places.push(own);
    }
    Ok((places, bytes))
}

/// Uploads the constants that tasks read, and packs the others on the device as they pass through one buffer.
pub fn upload(gpu: &Gpu, memory: &DeviceBuffer, residents: &[Resident], places: &[Vec<Option<Place>>]) -> Result<()> {
    let mut packings = Vec::new();
    for (resident, places) in residents.iter().zip(places) {
        for packing in &resident.plan.packing {
            let (source, target) = ends(&resident.plan, packing)?;
            packings.extend(places[target].filter(|place| place.is_first).map(|_| (resident, packing, source)));
        }
    }
    let largest = packings
        .iter()
        .filter_map(|&(resident, _, source)| tensor(&resident.plan, source))
        .map(Tensor::byte_len)
        .max()
        .unwrap_or(0);
    let passage = gpu.device.alloc_unpooled(largest).on_device()?;
    let handles = Handles::new(&gpu.device, Borrowed::default());
    let stream = gpu.device.stream(Priority::Normal).on_device()?;
    let queue = || {
        // SAFETY: every range lies in `memory` or `passage`, which outlive the wait below, and the kernels' arguments come
        // from the plans that sized both.
        unsafe {
            stream.fill(memory.address(), 0, memory.bytes()).on_device()?;
            for (resident, places) in residents.iter().zip(places) {
                for buffer in (0..places.len()).filter(|&buffer| places[buffer].is_some_and(|place| place.is_first)) {
                    let bytes = tensor(&resident.plan, buffer).map_or(&[][..], Tensor::bytes);
                    stream.upload(resident.constants[buffer], bytes).on_device()?;
                }
            }
            for same_plan in packings.chunk_by(|a, b| std::ptr::eq(a.0, b.0)) {
                let mut addresses = same_plan[0].0.constants.clone();
                for &(resident, packing, source) in same_plan {
                    if let Some(tensor) = tensor(&resident.plan, source) {
                        addresses[source] = passage.address();
                        stream.upload(passage.address(), tensor.bytes()).on_device()?;
                    }
                    let binder = Binder {
                        resident,
                        scope: Scope::new(&[]),
                        addresses: &addresses,
                        counters: 0,
                        fault: Reporting::default(),
                        handles: &handles,
                        window: None,
                        is_in_order: false,
                    };
                    binder.launch(packing, 1)?.alone().queue(&stream)?;
                }
            }
        }
        Ok(())
    };
    queue().and(stream.synchronize().on_device())
}
