//! Where one shape's buffers lie.

use scull_compile::arena::{Block, Packing, Replanner};
use scull_compile::fast_memory::{Candidate, plan_fast_memory};
use scull_ir::{Result, ensure};

use crate::plan::{ALIGNMENT, Home, MOST_ELEMENTS, Plan, Scope};

#[derive(Clone, Copy)]
enum Offset {
    Arena(usize),
    Fast(usize),
}

#[derive(Clone)]
pub struct Layout {
    offsets: Vec<Offset>,
    /// Of the arena without the fast memory.
    pub packing: Packing,
    pub fast_bytes: usize,
}

impl Layout {
    /// Inputs and outputs keep their room for the whole run, but for the buffers that are `in_place` elsewhere. `room` is
    /// the size of the arena that exists.
    pub fn new(
        plan: &Plan,
        scope: Scope,
        in_place: &[usize],
        fast_budget: usize,
        (replanner, room): (&mut Replanner, usize),
    ) -> Result<Self> {
        let mut blocks = Vec::with_capacity(plan.buffers.len());
        for buffer in &plan.buffers {
            let (first, last) = match (&buffer.home, buffer.lifetime) {
                (Home::Input(_) | Home::Output(_), _) => (0, plan.tasks.len()),
                (Home::Arena, Some(lifetime)) => lifetime,
                _ => {
                    blocks.push(Block::default());
                    continue;
                }
            };
            let elements = scope.get(&buffer.elements);
            ensure!(
                elements <= MOST_ELEMENTS,
                Input,
                "a tensor would have {elements} elements, and the GPU takes {MOST_ELEMENTS}"
            );
            blocks.push(Block { bytes: elements as usize * buffer.dtype.size(), first, last });
        }
        in_place.iter().for_each(|&buffer| blocks[buffer] = Block::default());
        let fast = (fast_budget > 0).then(|| plan_fast_memory(&candidates(plan, &blocks), fast_budget, ALIGNMENT));
        let fast = fast.unwrap_or_default();
        blocks.iter_mut().zip(&fast.offsets).filter(|(_, at)| at.is_some()).for_each(|(block, _)| block.bytes = 0);
        let arena = replanner.plan(&blocks, ALIGNMENT, room.saturating_sub(fast.bytes))?;
        let place = |(buffer, &offset): (usize, &usize)| {
            fast.offsets.get(buffer).copied().flatten().map_or(Offset::Arena(offset), Offset::Fast)
        };
        let offsets = arena.offsets.iter().enumerate().map(place).collect();
        Ok(Self { offsets, packing: arena.packing(), fast_bytes: fast.bytes })
    }

    /// The address of every buffer that is not in place, given those of the constants, the arena and the fast memory.
    pub fn addresses(&self, constants: &[u64], arena: u64, fast: u64) -> Vec<u64> {
        let address = |(&offset, &constant): (&Offset, &u64)| match offset {
            _ if constant != 0 => constant,
            Offset::Arena(offset) => arena + offset as u64,
            Offset::Fast(offset) => fast + offset as u64,
        };
        self.offsets.iter().zip(constants).map(address).collect()
    }
}

/// Only intermediates have traffic to save, reckoned as one pass for each task that touches them.
fn candidates(plan: &Plan, blocks: &[Block]) -> Vec<Candidate> {
    let mut candidates: Vec<_> = blocks.iter().map(|&block| Candidate { block, traffic: 0 }).collect();
    for &buffer in plan.touched.iter().flatten() {
        if let Home::Arena = plan.buffers[buffer].home {
            candidates[buffer].traffic += blocks[buffer].bytes as u64;
        }
    }
    candidates
}
