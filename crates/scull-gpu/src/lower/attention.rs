//! Attention: flash on tensor cores where the type and the head allow, and the memory-efficient kernel otherwise.

use scull_compile::schedule::Step;
use scull_ir::{Attention, DType, Dim, Rounding, ZeroedRows};

use super::Lowering;
use super::warpgroup::{Form, warpgroup_multiply};
use crate::plan::{
    Argument, Cost, Family, Kernel, Mapped, Operation, Problem, SharedMemory, Size, Strided, Target, Template, Tunable,
    Variant, computed, widest,
};

/// How the warps of `attention_flash.cu` share a block's work.
#[derive(Clone, Copy)]
struct Grid {
    query_warps: i64,
    fragments: i64,
    key_warps: i64,
    keys: i64,
}

/// From the most blocks to the most reuse. The first and the third serve shapes at first sight.
const GRIDS: [Grid; 6] = [
    Grid { query_warps: 1, fragments: 1, key_warps: 4, keys: 32 },
    Grid { query_warps: 2, fragments: 1, key_warps: 4, keys: 32 },
    Grid { query_warps: 4, fragments: 1, key_warps: 1, keys: 32 },
    Grid { query_warps: 4, fragments: 1, key_warps: 1, keys: 64 },
    Grid { query_warps: 4, fragments: 2, key_warps: 1, keys: 64 },
    Grid { query_warps: 4, fragments: 1, key_warps: 1, keys: 128 },
];

/// The same in f32, whose rows take twice the shared memory and whose parts twice the registers.
const WIDE_GRIDS: [Grid; 6] = [
    Grid { query_warps: 1, fragments: 1, key_warps: 4, keys: 16 },
    Grid { query_warps: 2, fragments: 1, key_warps: 4, keys: 16 },
    Grid { query_warps: 4, fragments: 1, key_warps: 1, keys: 32 },
    Grid { query_warps: 2, fragments: 1, key_warps: 2, keys: 32 },
    Grid { query_warps: 2, fragments: 2, key_warps: 1, keys: 16 },
    Grid { query_warps: 4, fragments: 2, key_warps: 1, keys: 16 },
];

/// For `attention_warpgroup.cu`, by the panels of a row: the warpgroups, and the keys in a round. The first serves at first sight.
const WARPGROUPS: [[[i64; 2]; 2]; 2] = [[[2, 128], [4, 64]], [[2, 96], [3, 64]]];

/// The length from which that kernel serves at first sight.
const LONG: i64 = 512;

impl Grid {
    fn queries(&self) -> i64 {
        self.query_warps * self.fragments * 16
    }

    fn shared_memory(&self, head: i64, dtype: DType, slots: Size) -> SharedMemory {
        // Sixteen spare bytes in each row keep ldmatrix free of bank conflicts.
        let (row_bytes, mut memory) = (head * dtype.size() as i64 + 16, SharedMemory::default());
        memory.region("Queries", row_bytes, self.queries());
        memory.region("Slots", 2 * self.key_warps * self.keys * row_bytes, slots);
        memory.overlay("Partials", (head + 8) * 4, self.key_warps * self.queries());
        memory
    }

    fn fits(&self, target: &Target, head: i64, dtype: DType) -> bool {
        let bytes = self.shared_memory(head, dtype, Size::Fixed(2)).bytes().fixed();
        bytes <= Some(target.shared_bytes) && self.fragments * head <= 128
    }
}

fn grids(dtype: DType) -> &'static [Grid] {
    if dtype == DType::F32 { &WIDE_GRIDS } else { &GRIDS }
}

/// The padded head size, if the flash kernel can take this attention.
pub fn flash_head(target: &Target, attention: &Attention, dtype: DType, head: Dim, value_head: Dim) -> Option<i64> {
    let has_cores = dtype != DType::F64 && target.has_tensor_cores_for(target.element(dtype, Family::Matmul));
    let takes = target.flash_attention && has_cores && head == value_head && attention.scale > 0.0;
    let padded = head.fixed().filter(|head| takes && (1..=128).contains(head)).map(|head| (head + 15) / 16 * 16);
    padded.filter(|&head| grids(dtype)[2].fits(target, head, dtype))
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, step: &Step, attention: &Attention) {
        let tensors = [&step.inputs[0], &step.inputs[1], &step.inputs[2], &step.output].map(|view| self.strided(view));
        let [q, k, v, _] = &tensors;
        let (dtype, aligned) =
            (q.address.dtype, tensors.iter().all(|tensor| tensor.width() == widest(tensor.address.dtype)));
        let head = flash_head(self.target, attention, dtype, step.inputs[0].shape[3], step.inputs[2].shape[3]);
        let mut variants = match head {
            Some(head) => self.flash_variants(step, attention, &tensors, head, aligned),
            None => vec![self.efficient_variant(step, attention, &tensors)],
        };
        let is_plain = head.is_some() && dtype != DType::F32 && aligned && attention.rounded == [None; 2];
        if let Some(head) = head.filter(|_| is_plain && self.target.has_warpgroups()) {
            variants.extend(self.warpgroup_variants(step, attention, &tensors, head));
        }
        let sizes = [&q.shape[..], &k.shape[1..2], &v.shape[3..], &q.strides[1..2], &k.strides[1..2]].concat();
        let flops = [&q.shape[..], &k.shape[1..2], &[4.into()]].concat();
        let name = if attention.rounded == [None; 2] { "attention" } else { "quantised attention" };
        let into = if self.levels.is_some() { " into bytes" } else { "" };
        let description = format!("{name} {dtype} causal={} masks={}{into}", attention.causal, step.inputs.len() - 3);
        let mask = step.inputs.get(3).map(|mask| self.strided(mask));
        // cuDNN makes no promise about a row whose softmax is NaN.
        let zeroes = attention.zeroed == ZeroedRows::All || (attention.zeroed == ZeroedRows::Masked && mask.is_some());
        let is_watched = tensors[..3].iter().any(|operand| self.enters(&operand.address, &tensors[3].address));
        let suits = is_plain && !zeroes && !is_watched && self.levels.is_none();
        let operation = Operation::Attention { tensors, mask, causal: attention.causal, scale: attention.scale };
        let libraries = Vec::from_iter(suits.then(|| Problem::bare(self.element(dtype), operation)));
        self.push(variants, head.map(|_| Tunable { family: Family::Matmul, description, sizes, flops, libraries }));
    }

    fn flash_variants(
        &mut self,
        step: &Step,
        attention: &Attention,
        tensors: &[Strided; 4],
        head: i64,
        aligned: bool,
    ) -> Vec<Variant> {
        let q = &tensors[0];
        let heads = &q.shape[0] * &q.shape[2];
        let mut variants = Vec::new();
        let (dtype, target) = (q.address.dtype, self.target);
        // Weights are rounded once their total is known, for which a warp needs whole rows.
        let suits =
            |grid: &Grid| grid.fits(target, head, dtype) && (grid.key_warps == 1 || attention.rounded[1].is_none());
        for (index, grid) in grids(dtype).iter().enumerate().filter(|(_, grid)| suits(grid)) {
            let Grid { query_warps, fragments, key_warps, keys } = *grid;
            let (queries, round) = (grid.queries(), key_warps * keys);
            let mut kernel = Kernel::new(Template::AttentionFlash, query_warps * key_warps * 32);
            let tiles = q.shape[1].divide_up(queries);
            kernel.blocks = &heads * &tiles;
            kernel.shared_memory(&grid.shared_memory(head, dtype, tensors[1].shape[1].divide_up(round).min(2)));
            kernel.define("QUERIES", queries).define("ROUND", round);
            let registers = match dtype {
                _ if key_warps > 1 || fragments * head > 64 => 256,
                _ if dtype == DType::F32 || keys > 64 => 168,
                _ => 128,
            };
            kernel.define("QUERY_WARPS", query_warps).define("FRAGMENTS", fragments).define("KEY_WARPS", key_warps);
            kernel.define("KEYS", keys).define("HEAD", head).define("ALIGNED", aligned).divisor("query_tiles", tiles);
            kernel.define("BLOCKS", 65536 / registers / (query_warps * key_warps * 32));
            self.attention_arguments(&mut kernel, step, attention, tensors);
            let few_blocks = 2 * self.target.multiprocessors;
            let cost = if key_warps > 1 { Cost::UpTo(kernel.blocks.clone(), few_blocks) } else { Cost::Default };
            let name = format!("flash-{query_warps}x{fragments}-{key_warps}x{keys}");
            variants.push(self.variant(name, kernel, index == 0 || index == 2, cost));
        }
        variants
    }

    fn warpgroup_variants(
        &mut self,
        step: &Step,
        attention: &Attention,
        tensors: &[Strided; 4],
        head: i64,
    ) -> Vec<Variant> {
        let ([q, k, ..], dtype, panels) = (tensors, tensors[0].address.dtype, (head + 63) / 64);
        let is_repeated =
            |tensor: &Strided| (0..3).any(|axis| tensor.strides[axis] == Size::ZERO && tensor.shape[axis] != Size::ONE);
        if tensors.iter().any(is_repeated) {
            return Vec::new();
        }
        let mut variants = Vec::new();
        for (index, &[groups, keys]) in WARPGROUPS[panels as usize - 1].iter().enumerate() {
            let mut kernel = Kernel::new(Template::AttentionWarpgroup, 128 * (groups + 1));
            let (query_bytes, slot_bytes, mut memory) =
                (64 * groups * 128 * panels, 2 * keys * 128 * panels, SharedMemory::default());
            let slots = ((self.target.shared_bytes - 1024 - 2 * query_bytes) / slot_bytes).min(512 / keys + 1);
            memory.region("Queries", query_bytes, 2).region("Slots", slot_bytes, slots);
            kernel.shared_memory(
                memory.region("QueryBarriers", 16, 2).region("SlotBarriers", 16, slots).region("Turns", 8, groups),
            );
            kernel.define("GROUPS", groups).define("KEYS", keys).define("HEAD", head).define("PANELS", panels);
            kernel.code(&warpgroup_multiply(Form::Shared, keys, dtype));
            kernel.code(&warpgroup_multiply(Form::Transposed, 64 * panels, dtype));
            for (name, tensor, rows) in [("q_map", q, 64 * groups), ("k_map", k, keys), ("v_map", &tensors[2], keys)] {
                let Strided { address, shape, strides } = tensor.permuted(&[3, 1, 2, 0]);
                let strides = strides[1..].iter().map(|stride| stride.max(widest(dtype))).collect();
                let (element, rows) = (self.element(dtype), [rows as u32, 1, 1, 1]);
                kernel.field(
                    name,
                    Argument::Map(Box::new(Mapped { element, address, shape, strides, rows, windows: None })),
                );
            }
            let query_tiles = q.shape[1].divide_up(64 * groups);
            let tiles = &(&q.shape[0] * &q.shape[2]) * &query_tiles;
            kernel.blocks = tiles.min(self.target.multiprocessors);
            kernel.int("tiles", tiles).divisor("query_tiles", query_tiles).divisor("batches", &q.shape[0]);
            self.attention_arguments(&mut kernel, step, attention, tensors);
            let length = q.shape[1].min(&k.shape[1]);
            let is_eager = index == 0 && step.inputs.len() == 3 && length.fixed().is_none_or(|length| length >= LONG);
            variants.push(self.variant(
                format!("warpgroup-{groups}x{keys}"),
                kernel,
                is_eager,
                Cost::OnlyFrom(length, [32, LONG]),
            ));
        }
        variants
    }

    fn efficient_variant(&mut self, step: &Step, attention: &Attention, tensors: &[Strided; 4]) -> Variant {
        let [q, _, v, _] = tensors;
        let real = computed(q.address.dtype);
        let spans = if v.shape[3].fixed().is_some_and(|head| head <= 32) { 1 } else { 2 };
        let (queries, width, item) = (16, 32 * spans, real.size() as i64);
        let (query_tiles, column_tiles) = (q.shape[1].divide_up(queries), v.shape[3].divide_up(width));
        let mut kernel = Kernel::new(Template::AttentionEfficient, 128);
        kernel.blocks =
            Size::product(&[q.shape[0].clone(), q.shape[2].clone(), query_tiles.clone(), column_tiles.clone()]);
        let mut memory = SharedMemory::default();
        memory.region("Queries", width * item, queries).region("Keys", (width + 4) * item, 32);
        memory.region("Values", width * item, 32).region("Weights", queries * item, 32);
        kernel.shared_memory(&memory).define("QUERIES", queries).define("WIDTH", width);
        kernel.define("SPANS", spans).define_type("real", real).int("value_head", &v.shape[3]);
        kernel.divisor("query_tiles", query_tiles).divisor("column_tiles", column_tiles);
        self.attention_arguments(&mut kernel, step, attention, tensors);
        self.only_variant(kernel)
    }

    fn attention_arguments(&self, kernel: &mut Kernel, step: &Step, attention: &Attention, tensors: &[Strided; 4]) {
        let [q, k, v, output] = tensors;
        kernel
            .define("CAUSAL", attention.causal)
            .define("MASKED", step.inputs.len() == 4)
            .define_type("T", q.address.dtype);
        // Levels lie as the floats would.
        let out = self.levels.as_ref().map_or(&output.address, |levels| &levels.matrix.address);
        let storer = self.levels.as_ref().map(|levels| levels.storer(kernel, self.reads_narrow(step)));
        kernel.define(
            "STORE_RESULTS(to, values)",
            storer.map_or("store(to, values)".into(), |name| name + "(p, to, values)"),
        );
        kernel.input("q", &q.address).input("k", &k.address).input("v", &v.address).output("out", out);
        for (name, tensor) in ["q", "k", "v", "out"].into_iter().zip(tensors) {
            for (axis, stride) in ["batch", "row", "head"].into_iter().zip(&tensor.strides) {
                kernel.int(&format!("{name}_{axis}"), stride);
            }
        }
        kernel
            .int("queries", &q.shape[1])
            .int("keys", &k.shape[1])
            .divisor("heads", &q.shape[2])
            .baked("head", &q.shape[3]);
        kernel.field("scale", Argument::Float(attention.scale));
        for (name, rounding) in ["products", "weights"].into_iter().zip(attention.rounded) {
            kernel.define(&format!("ROUNDS_{}", name.to_uppercase()), rounding.is_some());
            let Rounding { step, low, high } = rounding.unwrap_or_default();
            kernel.array(&format!("{name}_rounding"), [step, step.recip(), low, high].map(Argument::Float));
        }
        let watch = [q, k, v].into_iter().find(|operand| match self.levels {
            Some(_) => self.is_narrow(&operand.address),
            None => self.enters(&operand.address, out),
        });
        let watch = watch.and_then(|operand| self.watch(kernel, &operand.address, out));
        kernel.define("WATCH", watch.unwrap_or("Unwatched"));
        kernel.switch("ZEROED", &[ZeroedRows::None, ZeroedRows::Masked, ZeroedRows::All], attention.zeroed);
        self.excuse_masked_rows(kernel, attention.zeroed == ZeroedRows::None && step.inputs.len() == 4);
        if let Some(mask) = step.inputs.get(3).map(|mask| self.strided(mask)) {
            kernel.define("MASK_PER_QUERY", mask.strides[2] != Size::ZERO).input("mask", &mask.address);
            for (axis, stride) in ["batch", "head", "row", "key"].into_iter().zip(&mask.strides) {
                kernel.int(&format!("mask_{axis}"), stride);
            }
        }
    }
}
