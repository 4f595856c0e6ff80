//! A schedule's symbolic sizes and what a shape's first run computes from them, each once, operands first.
//!
//! That run is bound by the host, and most of its launches repeat the same few products and quotients. One pass over
//! this table takes far less time than walking each launch's trees.

use std::collections::HashMap;
use std::sync::Arc;

use scull_ir::{Dim, Sizes};

use super::size::{Function, Scope, Size};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Entry {
    Leaf(Dim),
    /// Of two earlier entries.
    Apply(Function, u32, u32),
}

#[derive(Default)]
pub struct Table(Vec<Entry>);

impl Table {
    /// What [`Size::Tabled`] indexes.
    pub fn evaluate(&self, sizes: &Sizes) -> Vec<i64> {
        let mut values = Vec::with_capacity(self.0.len());
        for entry in &self.0 {
            values.push(match *entry {
                Entry::Leaf(dim) => sizes.get(dim),
                Entry::Apply(function, a, b) => function.apply(values[a as usize], values[b as usize]),
            });
        }
        values
    }
}

#[derive(Default)]
pub struct TableBuilder {
    pub table: Table,
    positions: HashMap<Entry, u32>,
}

impl TableBuilder {
    /// `factor` is known to divide it.
    pub fn symbolic(&mut self, dim: Dim, factor: i64) -> Size {
        Size::Tabled(self.add(Entry::Leaf(dim)), factor)
    }

    /// Moves into the table all of a size that depends on the shape, and not on the split.
    pub fn absorb(&mut self, size: &mut Size) {
        if size.fixed().is_some() {
            return;
        }
        if let Some(position) = self.position(size) {
            *size = Size::Tabled(position, size.alignment());
        } else if !size.depends_on_shape() {
            *size = Size::BySplit(Arc::new(std::array::from_fn(|index| {
                Scope { table: &[], split: index as i64 + 1 }.get(size)
            })));
        } else if let Size::Apply(_, operands) = size {
            Arc::make_mut(operands).iter_mut().for_each(|operand| self.absorb(operand));
        }
    }

    fn position(&mut self, size: &Size) -> Option<u32> {
        let entry = match size {
            Size::Fixed(value) => Entry::Leaf(Dim::Fixed(*value)),
            Size::Tabled(position, _) => return Some(*position),
            Size::Split | Size::BySplit(_) => return None,
            Size::Apply(function, operands) => {
                Entry::Apply(*function, self.position(&operands[0])?, self.position(&operands[1])?)
            }
        };
        Some(self.add(entry))
    }

    fn add(&mut self, entry: Entry) -> u32 {
        *self.positions.entry(entry).or_insert_with(|| {
            self.table.0.push(entry);
            self.table.0.len() as u32 - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use scull_ir::Dims;

    use super::*;

    #[test]
    fn tabled_sizes_keep_their_values_and_share_their_entries() {
        let (mut dims, mut rng) = (Dims::default(), fastrand::Rng::with_seed(0));
        let symbols = ["height", "width"].map(|name| dims.symbol(name));
        let mut builder = TableBuilder::default();
        let mut trees = vec![Size::Fixed(3), Size::Fixed(64), Size::Split];
        trees.extend(symbols.map(|symbol| builder.symbolic(symbol, 1)));
        for _ in 0..200 {
            let [a, b] = [0, 1].map(|_| trees[rng.usize(..trees.len())].clone());
            trees.push([&a + &b, &a * &b, a.divide_up(&b), a.min(&b), a.max(&b)][rng.usize(..5)].clone());
        }
        let mut tabled = [trees.clone(), trees.clone()].concat();
        tabled.iter_mut().for_each(|size| builder.absorb(size));
        assert!(builder.table.0.len() <= trees.len());
        for _ in 0..20 {
            let mut sizes = Sizes::new(&dims);
            sizes.bind_shape(&symbols, &[rng.usize(..500), rng.usize(..500)]);
            sizes.evaluate(&dims).unwrap();
            let scope = Scope { table: &builder.table.evaluate(&sizes), split: rng.i64(1..9) };
            assert!(trees.iter().cycle().zip(&tabled).all(|(tree, tabled)| scope.get(tree) == scope.get(tabled)));
        }
    }
}
