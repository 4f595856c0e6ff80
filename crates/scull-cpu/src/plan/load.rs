//! Loading: packs the weights of every step, in parallel, and lets go of the originals.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use scull_compile::schedule::{Action, Buffer, Place, Schedule, Step};
use scull_compile::weights::are_trained;
use scull_ir::{Conv, Op, Pool, Result, Tensor};

use super::in_place::{overwrite_scores, separate_overwritten_operands};
use crate::ops::{self, Packer, Prepared};
use crate::system::memory::WeightStore;
use crate::system::subnormals::{Subnormals, has_dead_weights};
use crate::task::Machine;

pub(crate) struct Loaded {
    pub machine: Arc<Machine>,
    /// Constants that were packed are replaced by [`Place::Arena`], and no task reads them.
    pub schedule: Schedule,
    /// By step.
    pub prepared: Vec<Prepared>,
}

/// A tensor to pack. It is taken when its turn comes, and so freed as soon as it is packed.
struct Original {
    weights: Mutex<Option<Tensor>>,
    bytes: usize,
    /// Each is a schedule and a step.
    readers: Vec<[usize; 2]>,
}

/// The bytes that threads may still take to pack, and by how many that may yet grow. A tensor is held twice meanwhile.
///
/// They start with a 32nd of the model. It grows to an eighth no faster than weights shrink on a matrix unit, whose peak is the start.
struct Allowance(Mutex<Budget>, Condvar);

struct Budget {
    left: isize,
    growth: isize,
    /// The tensors that have had their turn.
    taken: usize,
}

struct Share<'a>(&'a Allowance, isize);

impl Allowance {
    /// Waits until something is left, which the share may exceed. Tensors go in order, or one that comes late would be held
    /// twice before those that shrink have made room.
    fn take<'a>(&self, originals: &'a [Original]) -> (&'a Original, Share<'_>) {
        let budget = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut budget = self.1.wait_while(budget, |own| own.left < 0).unwrap_or_else(PoisonError::into_inner);
        let original = &originals[budget.taken];
        (budget.left, budget.taken) = (budget.left - original.bytes.cast_signed(), budget.taken + 1);
        (original, Share(self, original.bytes.cast_signed()))
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let Budget { left, growth, .. } = &mut *self.0.0.lock().unwrap_or_else(PoisonError::into_inner);
        let more = (self.1 / 5).min(*growth);
        (*left, *growth) = (*left + self.1 + more, *growth - more);
        self.0.1.notify_all();
    }
}

/// Also gives the bytes of the weights.
pub(crate) fn load(machine: &Arc<Machine>, mut schedules: Vec<Schedule>) -> Result<(Vec<Arc<Loaded>>, usize)> {
    // As on the workers, so that the packed weights do not depend on which thread packs them.
    let (store, _mode) = (WeightStore::new(machine.guard), Subnormals::kept());
    schedules.iter_mut().for_each(separate_overwritten_operands);
    schedules.iter_mut().for_each(overwrite_scores);
    schedules.iter_mut().for_each(|schedule| super::narrow::narrow_between_tiles(machine, schedule));
    let (originals, flushes) = take_weights(&mut schedules);
    let shrinkages: Vec<_> = schedules.iter().map(shrinkages).collect();
    let operands = |schedule: &Schedule, step: &Step| -> Vec<_> {
        step.operands.iter().map(|operand| schedule.constant(&operand.view).cloned()).collect()
    };
    let packed: Vec<Vec<OnceLock<Result<Prepared>>>> =
        schedules.iter().map(|schedule| schedule.steps.iter().map(|_| OnceLock::new()).collect()).collect();
    let total: usize = originals.iter().map(|original| original.bytes).sum();
    let [left, growth] = [1, 3].map(|parts| (total / 32 * parts).cast_signed());
    let allowance = Allowance(Mutex::new(Budget { left, growth, taken: 0 }), Condvar::new());
    machine.pool.run(originals.len(), &|_, _| {
        let (Original { weights, readers, .. }, _share) = allowance.take(&originals);
        let Some(weights) = weights.lock().unwrap_or_else(PoisonError::into_inner).take() else { return };
        let mut packer = Packer::new(weights, machine, &store, flushes);
        for &[segment, index] in readers {
            let step = &schedules[segment].steps[index];
            let Action::Op(op) = &step.action else { continue };
            let prepared = packer.prepare(step, op, &operands(&schedules[segment], step), shrinkages[segment][index]);
            packed[segment][index].get_or_init(|| prepared.map_err(|error| error.at(&step.origin)));
        }
    });
    let kept = schedules.iter().flat_map(|schedule| &schedule.buffers).filter_map(|buffer| match &buffer.place {
        Place::Constant(tensor) => Some((tensor.identity(), tensor.byte_len())),
        _ => None,
    });
    let weight_bytes = store.bytes() + kept.collect::<HashMap<_, _>>().values().sum::<usize>();
    let mut segments = Vec::new();
    for (schedule, packed) in schedules.into_iter().zip(packed) {
        let prepare = |(step, packed): (&Step, OnceLock<_>)| {
            packed.into_inner().unwrap_or_else(|| Ok(Prepared::new(step, &operands(&schedule, step))))
        };
        let prepared = schedule.steps.iter().zip(packed).map(prepare).collect::<Result<_>>()?;
        segments.push(Arc::new(Loaded { machine: Arc::clone(machine), schedule, prepared }));
    }
    Ok((segments, weight_bytes))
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

/// Takes the weights to pack out of the schedules. Also tells whether any trained ones are dead.
fn take_weights(schedules: &mut [Schedule]) -> (Vec<Original>, bool) {
    let (mut originals, mut positions, mut has_dead) = (Vec::new(), HashMap::new(), false);
    for (segment, schedule) in schedules.iter_mut().enumerate() {
        let mut read_in_place = vec![false; schedule.buffers.len()];
        for (index, step) in schedule.steps.iter().enumerate() {
            let weights = ops::packs_weights(step).then(|| schedule.constant(&step.inputs[1])).flatten();
            let others = step.reads().enumerate().filter(|&(index, _)| index != 1 || weights.is_none());
            others.for_each(|(_, view)| read_in_place[view.buffer.0] = true);
            let (Some(weights), Action::Op(op)) = (weights, &step.action) else { continue };
            let position = *positions.entry(weights.identity()).or_insert_with(|| {
                has_dead = has_dead || (has_dead_weights(weights) && are_trained(op, weights));
                originals.push(Original {
                    weights: Mutex::new(Some(weights.clone())),
                    bytes: weights.byte_len(),
                    readers: Vec::new(),
                });
                originals.len() - 1
            });
            originals[position].readers.push([segment, index]);
        }
        for (buffer, read_in_place) in schedule.buffers.iter_mut().zip(read_in_place) {
            if matches!(buffer.place, Place::Constant(_)) && !read_in_place {
                buffer.place = Place::Arena;
            }
        }
    }
    (originals, has_dead)
}
