//! What each nested block of a legacy graph reads and writes of the variables around it.

use std::collections::{BTreeSet, HashMap, HashSet};

use scull_ir::{Limit, Result, ensure, error};

use super::proto;

/// Their operands only list what their blocks use, and their results what those write.
pub const CONTROL: [&str; 3] = ["while", "conditional_block", "conditional_block_infer"];

#[derive(Default)]
pub struct Effects<'a> {
    /// The outer names whose earlier values the block may read.
    pub reads: BTreeSet<&'a str>,
    /// The outer names that it may write, less those that nothing could read afterwards.
    pub writes: BTreeSet<&'a str>,
    /// How often it reads each name, nested blocks included.
    counts: HashMap<&'a str, usize>,
    height: usize,
}

/// The index of a control operator's block.
pub fn nested_block(node: &proto::Node) -> Option<usize> {
    let attribute = node.attributes.iter().find(|attribute| attribute.name == "sub_block");
    usize::try_from(attribute.filter(|_| CONTROL.contains(&&*node.operator))?.block).ok()
}

fn names(slots: &[proto::Slot]) -> impl Iterator<Item = &str> {
    slots.iter().flat_map(|slot| &slot.variables).map(String::as_str)
}

fn own_reads(node: &proto::Node) -> Vec<&str> {
    if CONTROL.contains(&&*node.operator) {
        return node.input("Condition").iter().chain(node.input("Cond")).map(String::as_str).collect();
    }
    let named = node.attributes.iter().flat_map(|attribute| attribute.variable.iter().chain(&attribute.variables));
    let updated = if node.operator == "write_to_array" { &node.outputs[..] } else { &[] };
    names(&node.inputs).chain(names(updated)).chain(named.map(String::as_str)).collect()
}

/// One entry for each block. The blocks must form a tree, in which each comes after its parent.
pub fn effects(program: &proto::Program) -> Result<Vec<Effects<'_>>> {
    let mut all: Vec<Effects> = program.blocks.iter().map(|_| Effects::default()).collect();
    let mut used = HashSet::new();
    for (index, block) in program.blocks.iter().enumerate().rev() {
        let (mut own, mut written) = (Effects::default(), HashSet::new());
        for node in &block.nodes {
            let reads = own_reads(node);
            reads.iter().for_each(|&name| *own.counts.entry(name).or_default() += 1);
            own.reads.extend(reads.into_iter().filter(|name| !written.contains(name)));
            if !CONTROL.contains(&&*node.operator) {
                // A batch norm lists its statistics as results, and updates them only in training.
                let results = node.outputs.iter().filter(|slot| !matches!(&*slot.name, "MeanOut" | "VarianceOut"));
                written.extend(results.flat_map(|slot| &slot.variables).map(String::as_str));
                continue;
            }
            let nested = nested_block(node).filter(|&nested| index < nested && nested < all.len());
            let nested = nested.ok_or_else(|| error!(Model, "a {} operator names no later block", node.operator))?;
            ensure!(used.insert(nested), Model, "block {nested} is used twice");
            own.reads.extend(all[nested].reads.iter().filter(|&name| !written.contains(name)));
            own.writes.extend(&all[nested].writes);
            all[nested].counts.iter().for_each(|(&name, count)| *own.counts.entry(name).or_default() += count);
            own.height = own.height.max(all[nested].height + 1);
            Limit::Nesting.check(own.height)?;
        }
        own.writes.extend(written);
        for variable in block.variables.iter().filter(|variable| !variable.persistable) {
            own.reads.remove(&*variable.name);
            own.writes.remove(&*variable.name);
        }
        all[index] = own;
    }
    if let Some((whole, nested)) = all.split_first_mut() {
        for Effects { reads, writes, counts, .. } in nested {
            writes.retain(|name| reads.contains(name) || whole.counts.get(name) > counts.get(name));
        }
    }
    Ok(all)
}
