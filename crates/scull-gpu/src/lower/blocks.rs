//! Products with block weights, which stay packed. For many rows they are written out in the arena, a matrix at a time.

use scull_compile::schedule::Step;
use scull_device::Element;
use scull_ir::Blocks;

use super::Lowering;
use super::movement::Staging;
use super::product::Product;
use crate::plan::{Family, Home, Kernel, Matrix, Operation, Size, Template};

const FEW_ROWS: i64 = 4;

impl Lowering<'_> {
    pub(super) fn block_matmul(&mut self, step: &Step, blocks: &Blocks) {
        let (dtype, columns) = (step.inputs[0].dtype, self.size(step.output.columns()));
        let (depth, per_word) = (Size::Fixed(blocks.depth as i64), 32 / blocks.bits as i64);
        let mut a = Matrix { columns: depth.clone(), ..self.matrix(&step.inputs[0]) };
        if a.width() * (dtype.size() as i64) < 4 {
            let staged = self.stage(&a.strided(), Staging { dtype, columns: depth.clone(), is_weights: false });
            a = Matrix { address: staged.address, stride: depth.clone(), ..a };
        }
        let weights = self.address(&step.inputs[1]);
        let describe = |kernel: &mut Kernel| {
            kernel.define("BITS", blocks.bits).define("DEPTH", blocks.depth).define("HAS_ZEROS", blocks.has_zeros);
            kernel.define("BLOCK_SIZE", blocks.size).define("BLOCK_COUNT", blocks.count());
            kernel.define("ROW_BYTES", blocks.row_bytes()).define("LEVEL_BYTES", blocks.level_bytes());
            kernel.input("weights", &weights).int("columns", &columns);
        };
        // Each is 1 or 0.
        let are_many = (&a.rows + -FEW_ROWS).max(0).min(1);
        let are_few = &(&are_many * -1) + 1;

        if are_few != Size::ZERO {
            let (mut kernel, results) = (Kernel::new(Template::BlocksGemv, 128), &a.rows * &columns);
            kernel.blocks = results.divide_up(4);
            describe(&mut kernel);
            kernel.define("WIDTH", a.width().min(per_word)).define_type("T", dtype);
            kernel.input("a", &a.address).int("a_stride", &a.stride).divisor("rows", &a.rows);
            self.add_epilogue(&mut kernel, step, 1);
            self.push_part(kernel, &results * &are_few, true);
        }
        if are_many == Size::ZERO {
            return;
        }
        let address = self.buffer(dtype, &(&columns * &depth) * &are_many, Home::Arena);
        let mut kernel = Kernel::for_items(Template::BlocksUnpack, &(&columns * &depth).divide_up(per_word));
        describe(&mut kernel);
        kernel.define("TO_TF32", self.element(dtype) == Element::Tf32).output("out", &address);
        self.push_part(kernel, are_many.clone(), false);
        let b = Matrix { address, rows: columns, columns: depth.clone(), stride: depth };
        let operation = Operation::Matmul { a: a.clone(), b: b.clone(), output: self.matrix(&step.output) };
        self.product(step, &Product::single(a, b), Family::Matmul, vec![operation]);
        if let Some(task) = self.plan.tasks.last_mut() {
            task.outputs = &task.outputs * &are_many;
        }
    }
}
