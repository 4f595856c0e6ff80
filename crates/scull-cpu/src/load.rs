//! Loading: packs the weights of every step, in parallel, and lets go of the originals.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use scull_compile::backend::{Executable, Runner, Workspace};
use scull_compile::schedule::{Action, Buffer, BufferId, Place, Schedule, Step};
use scull_ir::{Conv, Op, Pool, Result, Tensor};

use crate::backend::Machine;
use crate::denormals::FlushDenormals;
use crate::memory::WeightStore;
use crate::ops::{self, Prepared};
use crate::runner::{CpuRunner, Memory};

pub(crate) struct Loaded {
    pub machine: Arc<Machine>,
    /// Constants that were packed are replaced by [`Place::Arena`], and no task reads them.
    pub schedule: Schedule,
    /// By step.
    pub prepared: Vec<Prepared>,
    weight_bytes: usize,
}

struct CpuExecutable(Arc<Loaded>);

impl Executable for CpuExecutable {
    fn start(&self) -> Result<Box<dyn Runner>> {
        Ok(Box::new(CpuRunner::new(Arc::clone(&self.0), None)))
    }

    fn start_sharing(&self, shared: &mut Option<Arc<dyn Workspace>>) -> Result<Box<dyn Runner>> {
        let workspace: Arc<dyn Any + Send + Sync> = shared.get_or_insert_with(|| Arc::new(Memory::default())).clone();
        Ok(Box::new(CpuRunner::new(Arc::clone(&self.0), workspace.downcast().ok())))
    }

    fn weight_bytes(&self) -> usize {
        self.0.weight_bytes
    }
}

pub(crate) fn load(machine: &Arc<Machine>, mut schedule: Schedule) -> Result<Box<dyn Executable>> {
    separate_overwritten_operands(&mut schedule);
    let (weights, shrinkages) = (take_weights(&mut schedule), shrinkages(&schedule));
    // As on the workers, so that the packed weights do not depend on which thread packs them.
    let (store, _flush) = (WeightStore::new(machine.guard), FlushDenormals::new());
    let results: Vec<OnceLock<Result<Prepared>>> = schedule.steps.iter().map(|_| OnceLock::new()).collect();
    machine.pool.run(schedule.steps.len(), &|index, _| {
        let step = &schedule.steps[index];
        let weights = weights[index].lock().unwrap_or_else(PoisonError::into_inner).take();
        let operands: Vec<_> = step.operands.iter().map(|operand| schedule.constant(&operand.view).cloned()).collect();
        let prepared = Prepared::new(step, weights, &operands, shrinkages[index], machine, &store);
        results[index].get_or_init(|| prepared.map_err(|error| error.at(&step.origin)));
    });
    let prepared = results.into_iter().filter_map(OnceLock::into_inner).collect::<Result<_>>()?;
    let kept = schedule.buffers.iter().map(|buffer| match &buffer.place {
        Place::Constant(tensor) => tensor.bytes().len(),
        _ => 0,
    });
    let weight_bytes = store.bytes() + kept.sum::<usize>();
    Ok(Box::new(CpuExecutable(Arc::new(Loaded { machine: Arc::clone(machine), schedule, prepared, weight_bytes }))))
}

/// For each step, by how many times the strides before it have cut down the pixels. Weights are packed
/// before any size is known, and this tells which images will be small.
fn shrinkages(schedule: &Schedule) -> Vec<usize> {
    let is_input = |buffer: &Buffer| matches!(buffer.place, Place::Input(_));
    let mut by_buffer: Vec<Option<usize>> = schedule.buffers.iter().map(|b| is_input(b).then_some(1)).collect();
    let area = |strides: &[usize]| strides.iter().fold(1usize, |area, &stride| area.saturating_mul(stride));
    let of_step = |step: &Step| {
        let before = step.reads().filter_map(|view| by_buffer[view.buffer.0]).min().unwrap_or(1);
        let after = match &step.action {
            Action::Op(Op::Conv(Conv { strides, .. }) | Op::Pool(Pool { strides, .. })) => {
                before.saturating_mul(area(strides))
            }
            Action::Op(Op::ConvTranspose(conv)) => before.div_ceil(area(&conv.strides)),
            _ => before,
        };
        let known = &mut by_buffer[step.output.buffer.0];
        *known.insert(known.map_or(after, |known| known.min(after)))
    };
    schedule.steps.iter().map(of_step).collect()
}

/// Gives each step the weights it will pack, so that an original is freed as soon as its last reader is done.
fn take_weights(schedule: &mut Schedule) -> Vec<Mutex<Option<Tensor>>> {
    let mut read_in_place = vec![false; schedule.buffers.len()];
    let take = |step: &Step| {
        let weights = ops::packs_weights(step).then(|| schedule.constant(&step.inputs[1]).cloned()).flatten();
        let others = step.reads().enumerate().filter(|&(index, _)| index != 1 || weights.is_none());
        others.for_each(|(_, view)| read_in_place[view.buffer.0] = true);
        Mutex::new(weights)
    };
    let weights = schedule.steps.iter().map(take).collect();
    for (buffer, read_in_place) in schedule.buffers.iter_mut().zip(read_in_place) {
        if matches!(buffer.place, Place::Constant(_)) && !read_in_place {
            buffer.place = Place::Arena;
        }
    }
    weights
}

/// Gives a step that overwrites its operand a buffer of its own. Bands compute some lines twice, which is only sound if
/// every element has one value, and they save more memory than working in place does.
fn separate_overwritten_operands(schedule: &mut Schedule) {
    let mut renamed: Vec<BufferId> = (0..schedule.buffers.len()).map(BufferId).collect();
    for step in &mut schedule.steps {
        let overwrites = step.reads().any(|view| *view == step.output);
        for view in step.inputs.iter_mut().chain(step.operands.iter_mut().map(|operand| &mut operand.view)) {
            view.buffer = renamed[view.buffer.0];
        }
        let original = step.output.buffer.0;
        if overwrites {
            renamed[original] = BufferId(schedule.buffers.len());
            schedule.buffers.push(schedule.buffers[original].clone());
        }
        step.output.buffer = renamed[original];
    }
}
