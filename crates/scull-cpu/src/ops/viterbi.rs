//! The best path through a sequence of tags.

use std::ops::Range;

use super::Site;
use crate::task::{Area, Dense, Extent, Scratch, Task, Worker};

/// Units are sequences.
pub(super) struct Viterbi {
    /// The scores, the transitions and the lengths.
    inputs: [Dense; 3],
    output: Dense,
    /// Steps, sequences and tags.
    sizes: [usize; 3],
    /// By step and tag, the score of the best path that ends there.
    totals: Area,
    scratch: Scratch,
}

impl Viterbi {
    pub fn new(site: &Site) -> Self {
        let (shape, mut scratch) = (site.input_shape(0), Scratch::default());
        let (inputs, totals) =
            ([0, 1, 2].map(|index| site.dense_input(index)), scratch.reserve::<f32>(&[shape[0], shape[2]]));
        Self { inputs, output: site.dense_output(), sizes: [shape[0], shape[1], shape[2]], totals, scratch }
    }
}

impl Task for Viterbi {
    fn extent(&self) -> Extent {
        let [steps, batch, tags] = self.sizes;
        Extent { scratch_bytes: self.scratch.bytes, ..Extent::new(batch, (steps * tags).saturating_mul(tags)) }
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let ([scores, transitions, lengths], [steps, batch, tags]) = (&self.inputs, self.sizes);
        // SAFETY: the caller's promise.
        unsafe {
            let (ends, moves) = transitions.run::<f32>(worker, 0, (tags + 2) * tags).split_at(2 * tags);
            for unit in units {
                let length = lengths.run::<i64>(worker, unit, 1)[0].clamp(0, steps as i64) as usize;
                let totals = worker.scratch_slice::<f32>(self.totals, length * tags);
                for step in 0..length {
                    let (past, now) = totals[..(step + 1) * tags].split_at_mut(step * tags);
                    if step == 0 {
                        now.copy_from_slice(&ends[..tags])
                    } else {
                        now.fill(f32::NEG_INFINITY)
                    }
                    for (&total, moves) in past[past.len().saturating_sub(tags)..].iter().zip(moves.chunks_exact(tags))
                    {
                        for (best, through) in now.iter_mut().zip(moves.iter().map(|step| total + step)) {
                            *best = if through > *best { through } else { *best };
                        }
                    }
                    let scores = scores.run::<f32>(worker, step * batch + unit, tags);
                    now.iter_mut().zip(scores).for_each(|(total, score)| *total += score);
                }
                // Finding the one choice again on the way back is cheaper than recording all of them.
                let mut tag = 0;
                for step in (0..steps).rev() {
                    if step < length {
                        let onward =
                            |from| if step + 1 == length { ends[tags + from] } else { moves[from * tags + tag] };
                        let total = |from: usize| totals[step * tags + from] + onward(from);
                        tag = (1..tags).fold(0, |best, from| if total(from) > total(best) { from } else { best });
                    }
                    *self.output.at(worker, step * batch + unit).cast::<i64>() = tag as i64;
                }
            }
        }
    }
}
