//! The case list, by family.

mod algebra;
mod blocks;
mod boxes;
mod control;
mod convolution;
mod elementwise;
mod epilogues;
mod exact;
mod movement;
mod order;
mod outliers;
mod pictures;
mod products;
mod quantized;
mod random;
mod reductions;
mod sampling;
mod sequence;

use scull_ir::DType;

use crate::Strictness;
use crate::builder::{Builder, Case};

/// A name, how many cases to make, and the function that builds each.
type Recipe = (&'static str, usize, fn(&Builder));

pub const FAMILIES: &[&str] = &[
    "conv",
    "depthwise",
    "conv_transpose",
    "matmul",
    "attention",
    "norm",
    "softmax",
    "pool",
    "resize",
    "reduce",
    "elementwise",
    "movement",
    "order",
    "sequence",
    "boxes",
    "pictures",
    "algebra",
    "quantized",
    "epilogues",
    "blocks",
    "control",
    "empty",
    "f64",
    "random",
    "exact",
    "outliers",
];

/// One of each kind of operator, for the families that vary the batch or the type.
const SAMPLER: &[Recipe] = &[
    ("conv", 1, convolution::general),
    ("depthwise", 1, convolution::depthwise_general),
    ("conv_transpose", 1, convolution::transposed_general),
    ("matmul", 1, products::batched),
    ("attention", 1, products::masked),
    ("norm", 1, reductions::norm),
    ("softmax", 1, reductions::softmax),
    ("pool", 2, sampling::general_pool),
    ("resize", 2, sampling::fractional),
    ("reduce", 2, reductions::reduce),
    ("elementwise", 1, elementwise::broadcasts),
    ("movement", 1, movement::chain),
    ("concat", 1, movement::concat_of_producers),
    ("classifier", 1, blocks::classifier),
];

fn recipes(family: &str) -> Vec<Recipe> {
    match family {
        "conv" => convolution::DENSE,
        "depthwise" => convolution::DEPTHWISE,
        "conv_transpose" => convolution::TRANSPOSED,
        "matmul" => products::MATMUL,
        "attention" => products::ATTENTION,
        "norm" => reductions::NORM,
        "softmax" => reductions::SOFTMAX,
        "pool" => sampling::POOL,
        "resize" => sampling::RESIZE,
        "reduce" => reductions::REDUCE,
        "elementwise" => elementwise::RECIPES,
        "movement" => movement::RECIPES,
        "order" => order::RECIPES,
        "sequence" => sequence::RECIPES,
        "boxes" => boxes::RECIPES,
        "pictures" => pictures::RECIPES,
        "algebra" => algebra::RECIPES,
        "quantized" => quantized::RECIPES,
        "epilogues" => epilogues::RECIPES,
        "blocks" => blocks::RECIPES,
        "control" => control::RECIPES,
        "empty" => return [SAMPLER, &[("axes", 1, movement::empty_axes)]].concat(),
        "f64" => SAMPLER,
        "random" => random::RECIPES,
        "exact" => exact::RECIPES,
        "outliers" => outliers::RECIPES,
        _ => panic!("there is no family '{family}'; expected one of {FAMILIES:?}"),
    }
    .to_vec()
}

/// The cases of one of [`FAMILIES`]. A seed gives the same cases on every machine.
pub fn cases(family: &str, seed: u64) -> Vec<Case> {
    let mut cases = Vec::new();
    for (recipe, count, build) in recipes(family) {
        for variant in 0..count {
            // Seeding by name keeps a case as it is when others are added.
            let name = format!("{family}/{recipe}/{variant} seed {seed}");
            let hash = name.bytes().fold(0u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
            let mut builder = Builder::new(hash, variant);
            match family {
                "empty" => builder.batch = builder.pick(&[[0, 2, 1], [2, 0, 1]]),
                "f64" => builder.float = DType::F64,
                "exact" => builder.strictness = Strictness::Exact,
                "outliers" => (builder.strictness, builder.planar) = (Strictness::Row, false),
                _ => {}
            }
            build(&builder);
            cases.push(builder.finish(name));
        }
    }
    cases
}
