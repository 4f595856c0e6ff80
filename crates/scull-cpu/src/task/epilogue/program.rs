//! A chain as a list of instructions, each run over a tile that fits the first-level cache.

use std::ops::Range;

use scull_ir::{Binary, Chain, DType, Rounding, Term, Unary};

use super::Argument;
use crate::kernels::Rows;
use crate::kernels::elementwise::{Block, Function, Source};
use crate::task::{Worker, blocks};
use crate::vector::MAX_LANES;
use crate::vector::number::Number;

/// Values in a tile.
const TILE: usize = 1536;

/// A tile for each operand that needs converting, then one for each term.
pub(crate) const REGISTER_BYTES: usize = (Chain::MAX_OPERANDS + Chain::MAX_TERMS) * TILE * 4;

#[derive(Clone, Copy, PartialEq)]
enum Value {
    /// The output, which holds the kernel's result until the last instruction overwrites it.
    Output,
    Operand(usize),
    Scalar(usize),
    Register(usize),
}

struct Instruction {
    function: Function,
    arguments: [Value; 3],
    result: Value,
}

pub(super) struct Program {
    instructions: Vec<Instruction>,
    scalars: Vec<[f32; MAX_LANES]>,
    operands: Vec<usize>,
}

impl Program {
    /// The kernel has already stored the term `stored`.
    pub fn new(terms: &[Term], stored: Option<usize>) -> Self {
        let last = terms.len() - 1;
        let mut uses = vec![0; terms.len()];
        uses[last] = 1;
        for index in (0..=last).rev().filter(|&index| Some(index) != stored) {
            if uses[index] > 0 {
                terms[index].arguments().into_iter().for_each(|argument| uses[argument] += 1);
            }
        }
        let mut operations: Vec<_> = (0..=last).map(|i| operation(terms[i]).filter(|_| Some(i) != stored)).collect();
        fuse_roundings(terms, &mut operations, &mut uses);
        fuse_multiply_adds(&mut operations, &mut uses);

        let mut program = Self { instructions: Vec::new(), scalars: Vec::new(), operands: Vec::new() };
        let mut values = vec![Value::Output; terms.len()];
        for index in 0..=last {
            values[index] = match (terms[index], &operations[index]) {
                _ if uses[index] == 0 => continue,
                (_, Some((function, arguments))) => {
                    arguments.iter().for_each(|&argument| uses[argument] -= 1);
                    let is_live = |value| (0..index).any(|earlier| values[earlier] == value && uses[earlier] > 0);
                    let free = (Chain::MAX_OPERANDS..).map(Value::Register).find(|&register| !is_live(register));
                    let result = free.filter(|_| index < last).unwrap_or(Value::Output);
                    let arguments = [0, 1, 2].map(|position| values[arguments[position % arguments.len()]]);
                    program.instructions.push(Instruction { function: *function, arguments, result });
                    result
                }
                (Term::Operand(operand), _) => {
                    program.operands.push(operand);
                    Value::Operand(operand)
                }
                (Term::Scalar(scalar), _) => {
                    program.scalars.push([scalar; MAX_LANES]);
                    Value::Scalar(program.scalars.len() - 1)
                }
                _ => Value::Output,
            };
        }
        if values[last] != Value::Output {
            let arguments = [values[last]; 3];
            program.instructions.push(Instruction { function: Function::Copy, arguments, result: Value::Output });
        }
        program
    }

    /// Roughly the instructions spent on one vector.
    pub fn cost(&self) -> usize {
        self.instructions
            .iter()
            .map(|step| if matches!(step.function, Function::Unary(_) | Function::Round(_)) { 12 } else { 4 })
            .sum()
    }

    /// `output` gives the rows from one on.
    ///
    /// # Safety
    /// The output and the arguments must be valid for the block.
    pub unsafe fn run(
        &self,
        worker: &Worker,
        arguments: &[Argument],
        output: &dyn Fn(usize) -> Rows,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        for columns in blocks(columns, TILE, MAX_LANES) {
            let mut row = rows.start;
            while row < rows.end {
                let mut height = (TILE / columns.len()).min(rows.end - row);
                let mut places = [(std::ptr::null(), 0); Chain::MAX_OPERANDS];
                for &operand in &self.operands {
                    let (start, pitch, limit) = arguments[operand].locate(worker, row);
                    (places[operand], height) = ((start, pitch), height.min(limit));
                }
                let output = Source { rows: output(row).skip(0, columns.start), step: 1 };
                let mut tile = Tile { worker, height, columns: columns.clone(), output, operands: [output; _] };
                // SAFETY: the caller's promise; the tile fits a register, and lies within each operand's even rows.
                unsafe {
                    for &operand in &self.operands {
                        tile.operands[operand] = tile.fetch(&arguments[operand], places[operand], operand);
                    }
                    self.instructions.iter().for_each(|instruction| tile.execute(instruction, &self.scalars));
                }
                row += height;
            }
        }
    }
}

type Operation = (Function, Vec<usize>);

fn operation(term: Term) -> Option<Operation> {
    let function = match term {
        Term::Result | Term::Operand(_) | Term::Scalar(_) => return None,
        Term::Unary(function, _) => Function::Unary(function),
        Term::Binary(function, ..) => Function::Binary(function),
        Term::Select(..) => Function::Select,
    };
    Some((function, term.arguments()))
}

/// Makes one instruction of the four that round to a quantised type's levels.
fn fuse_roundings(terms: &[Term], operations: &mut [Option<Operation>], uses: &mut [usize]) {
    for index in 0..terms.len() {
        let inner = |own: usize| (uses[own] == 1 && operations[own].is_some()).then_some(terms[own]);
        let is_level = |bound: f32| bound.fract() == 0.0 && bound.abs() < 4e6;
        if let (Term::Binary(Binary::Mul, level, factor), Some(_), 1..) =
            (terms[index], &operations[index], uses[index])
            && let (Term::Scalar(step), Some(Term::Unary(Unary::Round, clipped))) = (terms[factor], inner(level))
            && let Some(Term::Unary(Unary::Clip { low, high }, quotient)) = inner(clipped)
            && let Some(Term::Binary(Binary::Div, x, divisor)) = inner(quotient)
            && (terms[divisor] == Term::Scalar(step) && is_level(low) && is_level(high) && low <= high)
        {
            operations[index] = Some((Function::Round(Rounding { step, low, high }), vec![x]));
            [level, clipped, quotient, factor, divisor].into_iter().for_each(|term| uses[term] -= 1);
        }
    }
}

/// Moves a product that only one sum reads into that sum, which saves a pass over the tile.
fn fuse_multiply_adds(operations: &mut [Option<Operation>], uses: &mut [usize]) {
    for index in (0..operations.len()).rev() {
        let Some((Function::Binary(Binary::Add), addends)) = operations[index].clone() else { continue };
        for (product, other) in [(addends[0], addends[1]), (addends[1], addends[0])] {
            if let Some((Function::Binary(Binary::Mul), factors)) = &operations[product]
                && uses[product] == 1
                && uses[index] > 0
            {
                operations[index] = Some((Function::MulAdd, vec![factors[0], factors[1], other]));
                uses[product] = 0;
                break;
            }
        }
    }
}

struct Tile<'a> {
    worker: &'a Worker<'a>,
    height: usize,
    columns: Range<usize>,
    output: Source,
    operands: [Source; Chain::MAX_OPERANDS],
}

impl Tile<'_> {
    fn register(&self, index: usize) -> Source {
        Source { rows: Rows::new(self.worker.registers.wrapping_add(index * TILE), self.columns.len()), step: 1 }
    }

    /// An operand as f32 rows: in place if it has that form, and otherwise converted or repeated into a register.
    unsafe fn fetch(&self, argument: &Argument, (start, pitch): (*const u8, usize), register: usize) -> Source {
        let (width, register) = (self.columns.len(), self.register(register));
        let varies = argument.per_column || (width == 1 && pitch != 0);
        let first = if argument.per_column { self.columns.start } else { 0 };
        if argument.dtype == DType::F32 && varies {
            return Source { rows: Rows::new(start.cast(), pitch).skip(0, first), step: 1 };
        }
        // SAFETY: the tile's elements exist in the operand, and a register holds a tile or a vector.
        unsafe {
            let read = |index| Number::read(argument.dtype, start, index).to_f32();
            let row = |row, length| std::slice::from_raw_parts_mut(register.rows.at(row, 0), length);
            if !varies && pitch == 0 {
                row(0, MAX_LANES).fill(read(0));
                return Source { rows: Rows::new(register.rows.start, 0), step: 0 };
            }
            if !varies {
                (0..self.height).for_each(|index| row(index, width).fill(read(index * pitch)));
                return register;
            }
            let (rows, length) = if pitch == width { (1, self.height * width) } else { (self.height, width) };
            for index in 0..rows {
                let from = start.add((index * pitch + first) * argument.dtype.size());
                (self.worker.kernels.convert)(argument.dtype, from, row(index, length));
            }
        }
        register
    }

    unsafe fn execute(&self, instruction: &Instruction, scalars: &[[f32; MAX_LANES]]) {
        let source = |value| match value {
            Value::Output => self.output,
            Value::Operand(index) => self.operands[index],
            Value::Scalar(index) => Source { rows: Rows::new(scalars[index].as_ptr(), 0), step: 0 },
            Value::Register(index) => self.register(index),
        };
        let (arguments, output, width) =
            (instruction.arguments.map(source), source(instruction.result), self.columns.len());
        let is_flat = arguments.iter().chain([&output]).all(|source| source.rows.pitch == width * source.step);
        let (rows, columns) = if is_flat { (1, self.height * width) } else { (self.height, width) };
        let block = Block { arguments, output: output.rows, rows, columns };
        // SAFETY: every source covers the tile, and the result either is an argument or lies apart from them.
        unsafe { (self.worker.kernels.elementwise)(instruction.function, &block) };
    }
}
