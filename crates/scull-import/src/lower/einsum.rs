//! Einstein summation, as transposes, sums and batched matrix products.

use scull_ir::{DType, Dim, Limit, ReduceKind, Relation, Result, Shape, ValueId, bail, ensure};

use super::Builder;

/// An operand, and a letter for each of its axes. The axes under an ellipsis get numbers below any letter's.
struct Factor {
    value: ValueId,
    letters: Vec<u8>,
}

/// The letters of one side's subscripts, whose ellipsis covers `hidden` axes.
fn letters(subscripts: &str, hidden: usize) -> Result<Vec<u8>> {
    let (before, after) = subscripts.split_once("...").unwrap_or((subscripts, ""));
    let valid = before.bytes().chain(after.bytes()).all(|letter| letter.is_ascii_alphabetic());
    ensure!(valid, Model, "'{subscripts}' are not valid subscripts");
    let numbers = (0..if subscripts.contains("...") { hidden as u8 } else { 0 }).rev();
    let letters: Vec<u8> = before.bytes().chain(numbers).chain(after.bytes()).collect();
    Limit::Rank.check(letters.len())?;
    Ok(letters)
}

impl Builder {
    pub fn einsum(&mut self, equation: &str, operands: &[ValueId]) -> Result<ValueId> {
        let equation = equation.replace(' ', "");
        let (inputs, output) =
            equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
        let count = inputs.split(',').count();
        ensure!(
            count == operands.len() && count <= Limit::Rank.get(),
            Model,
            "'{equation}' cannot take {} operands",
            operands.len()
        );
        let mut factors = Vec::new();
        for (subscripts, &value) in inputs.split(',').zip(operands) {
            let letters = letters(subscripts, (self.rank(value) + 3).saturating_sub(subscripts.len()))?;
            ensure!(letters.len() == self.rank(value), Model, "'{subscripts}' does not fit rank {}", self.rank(value));
            factors.push(self.diagonal_of(Factor { value, letters })?);
        }
        let all: Vec<u8> = factors.iter().flat_map(|factor| factor.letters.clone()).collect();
        let hidden = all.iter().filter(|letter| !letter.is_ascii_alphabetic()).max().map_or(0, |&last| last + 1);
        let once = (b'A'..=b'z').filter(|letter| all.iter().filter(|&other| other == letter).count() == 1);
        let implicit = format!("...{}", once.map(char::from).collect::<String>());
        let output = letters(output.unwrap_or(&implicit), hidden.into())?;

        let mut result = factors.remove(0);
        while !factors.is_empty() {
            let next = factors.remove(0);
            let needed: Vec<u8> =
                output.iter().chain(factors.iter().flat_map(|factor| &factor.letters)).copied().collect();
            result = self.contract(&result, &next, &needed)?;
        }
        self.arrange(&result, &output)
    }

    /// Keeps the elements whose axes of one letter have one index, on a last axis of that letter.
    fn diagonal_of(&mut self, mut factor: Factor) -> Result<Factor> {
        let rank = factor.letters.len();
        let mut pairs = (0..rank).flat_map(|second| (0..second).map(move |first| [first, second]));
        let Some(pair) = pairs.find(|&[first, second]| factor.letters[first] == factor.letters[second]) else {
            return Ok(factor);
        };
        let [size, other] = pair.map(|axis| self.shape(factor.value)[axis]);
        self.graph.require(size, Relation::Equal, other, "the sizes of a repeated subscript")?;
        let order: Vec<usize> = (0..rank).filter(|axis| !pair.contains(axis)).chain(pair).collect();
        let (squares, indices) = (self.transpose(factor.value, &order)?, self.counting(DType::I64, size)?);
        let (squares, cells) = (self.flatten(squares, rank - 2, rank)?, self.offset(indices, size, indices)?);
        factor.letters = order[..rank - 1].iter().map(|&axis| factor.letters[axis]).collect();
        factor.value = self.gather(squares, cells, rank - 2)?;
        self.diagonal_of(factor)
    }

    /// Sums over the axes that `order` lacks, and puts the rest in that order.
    fn arrange(&mut self, factor: &Factor, order: &[u8]) -> Result<ValueId> {
        let (kept, summed): (Vec<usize>, Vec<usize>) =
            (0..factor.letters.len()).partition(|&axis| order.contains(&factor.letters[axis]));
        let sum = self.reduce(ReduceKind::Sum, factor.value, &summed, false)?;
        let position = |letter: &u8| kept.iter().position(|&axis| factor.letters[axis] == *letter);
        let Some(axes) = order.iter().map(position).collect::<Option<Vec<_>>>() else {
            bail!(Model, "the output has a subscript that no operand has");
        };
        self.transpose(sum, &axes)
    }

    /// Multiplies two factors, keeping the `needed` letters.
    fn contract(&mut self, a: &Factor, b: &Factor, needed: &[u8]) -> Result<Factor> {
        let group = |own: &Factor, other: &Factor, shared: bool, kept: bool| -> Vec<u8> {
            let belongs = |letter: &u8| other.letters.contains(letter) == shared && needed.contains(letter) == kept;
            own.letters.iter().copied().filter(belongs).collect()
        };
        let (batch, inner) = (group(a, b, true, true), group(a, b, true, false));
        let (rows, columns) = (group(a, b, false, true), group(b, a, false, true));
        let mut matrices = |factor, first: &[u8], second: &[u8]| -> Result<(ValueId, Shape, Shape)> {
            let arranged = self.arrange(factor, &[&batch, first, second].concat())?;
            let (shape, split) = (self.shape(arranged), batch.len() + first.len());
            let merged = self.flatten(arranged, split, shape.len())?;
            Ok((self.flatten(merged, batch.len(), split)?, shape[batch.len()..split].to_vec(), shape[split..].to_vec()))
        };
        let (left, row_sizes, left_inner) = matrices(a, &rows, &inner)?;
        let (right, right_inner, column_sizes) = matrices(b, &inner, &columns)?;
        for (left, right) in left_inner.into_iter().zip(right_inner) {
            self.graph.require(left, Relation::Equal, right, "the sizes of a summed subscript")?;
        }
        let product = self.matmul(left, right)?;
        let shape: Vec<Dim> = [&self.shape(product)[..batch.len()], &row_sizes, &column_sizes].concat();
        Ok(Factor { value: self.reshape(product, shape)?, letters: [batch, rows, columns].concat() })
    }
}
