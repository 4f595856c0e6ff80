//! Squeeze-and-excite in one kernel, for shapes so small that its four steps would mostly wait for each other.

use std::sync::Arc;

use scull_compile::schedule::{Action, Step};
use scull_ir::{Op, ReduceKind};

use super::Lowering;
use crate::plan::{Cost, Kernel, Matrix, PORTABLE_CLUSTER, SharedMemory, Size, Template, widest};

const THREADS: i64 = 512;
/// Of 16 bytes, for each thread of a cluster: in an image, and in either layer's weights.
const MOST_PACKS: i64 = 8;

impl Lowering<'_> {
    /// Whether a step scales an image by the gate that another has made of its mean.
    fn applies(&self, step: &Step, gate: &Step, mean: &Step) -> bool {
        let (x, mut gates) =
            (&mean.inputs[0], step.operands.iter().filter(|own| own.view.buffer == gate.output.buffer));
        matches!(step.action, Action::Op(Op::Map(_)))
            && step.output.shape == x.shape
            && gates.clone().count() > 0
            && gates.all(|own| {
                own.per_column && own.view.offset == gate.output.offset && own.view.shape == gate.output.shape
            })
            && self.epilogue_width(step, 8) >= widest(x.dtype)
    }

    /// The latest tasks as a mean over pixels and two layers on it, up to the given one.
    fn excitation(&self, last: usize) -> Option<([Arc<Step>; 3], [Matrix; 2])> {
        let weights = [self.gemv_weights.get(&last.checked_sub(1)?)?, self.gemv_weights.get(&last)?].map(Matrix::clone);
        let steps = [last.checked_sub(2)?, last - 1, last].map(|task| self.plan.tasks[task].step.clone());
        let ([mean, first, second], rank) = (&steps, steps[0].output.shape.len());
        let is_mean =
            rank > 2 && mean.action == Action::Op(Op::Reduce { kind: ReduceKind::Mean, first: 1, end: rank - 1 });
        let x = self.matrix(mean.inputs.first().filter(|_| is_mean)?);
        let feeds = |from: &Step, to: &Step| {
            let (made, read) = (self.matrix(&from.output), self.matrix(&to.inputs[0]));
            from.output.dense && to.inputs[0].dense && (made.address, made.columns) == (read.address, read.columns)
        };
        let [channels, hidden] = [x.columns.fixed()?, weights[0].rows.fixed()?];
        let suits = (feeds(mean, first) && feeds(first, second) && mean.epilogue.is_empty())
            && (self.has_one_reader(&mean.output) && self.has_one_reader(&first.output))
            && (x.width() == widest(x.address.dtype) && x.address.dtype.size() <= 4 && second.output.dense)
            && weights.iter().all(|own| own.address.dtype == x.address.dtype)
            && (weights[1].rows == x.columns && channels <= THREADS * x.width() && hidden <= THREADS)
            && channels * hidden <= PORTABLE_CLUSTER * THREADS * MOST_PACKS * x.width()
            && second.operands.iter().chain(&first.operands).all(|own| self.is_constant(&self.address(&own.view)))
            && self.plan.tasks[last].variants.iter().all(|own| own.kernel.written == [second.output.buffer.0]);
        suits.then_some((steps, weights))
    }

    /// Adds a task that stands in for the latest ones at small shapes, if they are such a block and `next` is no part of it.
    pub(super) fn fuse_excitation(&mut self, next: Option<&Step>) {
        let (count, current) = (self.plan.tasks.len(), self.step.clone());
        if self.target.largest_cluster < PORTABLE_CLUSTER || self.levels.is_some() || count < 3 {
            return;
        }
        let is_applied = |step: &Step, [mean, _, gate]: &[Arc<Step>; 3]| self.applies(step, gate, mean);
        let found = match self.excitation(count - 1) {
            Some(block) => {
                Some((block, None)).filter(|((steps, _), _)| !next.is_some_and(|next| is_applied(next, steps)))
            }
            None => {
                self.excitation(count - 2).filter(|(steps, _)| is_applied(&current, steps)).zip(Some(Some(&*current)))
            }
        };
        let Some(((steps, weights), map)) = found else { return };
        let (x, first) = (self.matrix(&steps[0].inputs[0]), count - 3 - usize::from(map.is_some()));
        let shape = self.sizes(&steps[0].inputs[0].shape);
        let (images, pixels, width) = (&shape[0], Size::product(&shape[1..shape.len() - 1]), x.width());
        let packs = |ranks: i64| x.columns.divide_up(width * ranks);
        let too_many = (&packs(PORTABLE_CLUSTER) * &pixels).exceeds(THREADS * MOST_PACKS);
        let is_large = too_many.max(images.exceeds((self.target.multiprocessors / (2 * PORTABLE_CLUSTER)).max(1)));
        if is_large == Size::ONE {
            return;
        }
        // The lone block serves where the driver allows no such cluster.
        let variants = [1, PORTABLE_CLUSTER].map(|ranks| {
            let mut kernel = Kernel::new(Template::Excite, THREADS);
            let (hidden, own) = (weights[0].rows.round_up(8), &packs(ranks) * width);
            let mut memory = SharedMemory::default();
            memory.region("Sums", 16, &own.divide_up(4) + THREADS * width / 4).region("Means", 16, own.divide_up(4));
            memory.region("Shares", 16, hidden.divide_up(4)).region("Hidden", 16, hidden.divide_up(4));
            kernel.shared_memory(&memory).blocks = images * ranks;
            kernel.define("RANKS", ranks).define("APPLIES", u8::from(map.is_some())).define_type("T", x.address.dtype);
            kernel.input("x", &x.address).int("x_stride", &x.stride).int("pixels", &pixels);
            kernel.baked("channels", &x.columns).baked("hidden", &weights[0].rows);
            kernel.input("squeezing", &weights[0].address).int("squeezing_stride", &weights[0].stride);
            kernel.input("exciting", &weights[1].address).int("exciting_stride", &weights[1].stride);
            let parts = [("squeeze", &*steps[1], 1), ("gate", &steps[2], 1)];
            for (name, step, width) in parts.into_iter().chain(map.map(|map| ("map", map, width))) {
                let mut part = Kernel::new(Template::Excite, THREADS);
                self.add_epilogue(&mut part, step, width);
                kernel.embed(name, part);
            }
            let cost = if ranks > 1 { Cost::Clusters(ranks) } else { Cost::Default };
            self.variant(format!("excite-{ranks}"), kernel, ranks > 1, cost)
        });
        let outputs = self.only_where(first, &is_large);
        self.push(variants.into(), None);
        self.plan.tasks[count].outputs = outputs;
    }
}
