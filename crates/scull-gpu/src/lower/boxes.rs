//! Non-max suppression and region pooling.

use scull_compile::schedule::Step;
use scull_ir::{DType, Nms, RegionPool};

use super::Lowering;
use super::order::Key;
use crate::plan::{Argument, Home, Kernel, SharedMemory, Template};

impl Lowering<'_> {
    pub(super) fn nms(&mut self, step: &Step, nms: &Nms) {
        let (scores, output) = (self.matrix(&step.inputs[1]), self.matrix(&step.output));
        let candidates = self.size(nms.candidates).min(&scores.columns);
        let order = self.sorted(&scores, &Key::Score, &candidates);
        let width = step.inputs[0].columns().fixed().unwrap_or(4);
        let kept = self.buffer(DType::F32, &(&scores.rows * candidates.min(&output.columns)) * width, Home::Arena);
        let mut kernel = Kernel::new(Template::Nms, 256);
        kernel.define("WIDTH", width).blocks = scores.rows;
        kernel.shared_memory(SharedMemory::default().for_lanes(kernel.threads).region(
            "Boxes",
            4 * width,
            kernel.threads,
        ));
        kernel.input("boxes", &self.address(&step.inputs[0])).input("scores", &scores.address);
        kernel.input("thresholds", &self.address(&step.inputs[2])).input("order", &order);
        kernel.output("kept", &kept).output("out", &output.address).divisor("classes", self.size(step.output.shape[1]));
        kernel.int("length", scores.columns).int("candidates", candidates).int("count", output.columns);
        kernel.field("margin", Argument::Float(nms.margin)).field("decay", Argument::Float(nms.decay));
        kernel.int("drop_degenerate", i64::from(nms.drop_degenerate));
        self.push_kernel(kernel);
    }

    pub(super) fn region_pool(&mut self, step: &Step, pool: &RegionPool) {
        let (mut kernel, sizes) = (self.pixel_kernel(Template::RegionPool, step), self.sizes(&step.inputs[0].shape));
        kernel.define("MOST_SAMPLES", RegionPool::MAX_SAMPLES).int("samples", pool.samples as i64);
        kernel.input("regions", &self.address(&step.inputs[1])).input("images", &self.address(&step.inputs[2]));
        kernel.int("batch", &sizes[0]).int("in_y", &sizes[1]).int("in_x", &sizes[2]);
        kernel.divisor("out_y", pool.height as i64).divisor("out_x", pool.width as i64);
        self.add_fault_report(&mut kernel);
        self.push_kernel(kernel);
    }
}
