//! Generates `Epilogue`, through which every kernel with rows of results finishes and stores V adjacent ones.
//!
//! - `load_columns(p, column)` reads the constants that depend on the column alone, before the inputs are ready.
//! - `load_row(p, row, column)` reads all other operands into a `Row`.
//! - `apply(p, row_operands, values)` runs the chain in place, and `write(p, row, column, values)` stores.
//!
//! Numbers are arguments, so that layers which differ only in them share a kernel.

use std::fmt::Write;

use scull_compile::schedule::{Action, Operand, Step, View};
use scull_compile::weights::are_trained;
use scull_ir::{Binary, DType, Dim, Term, Unary};

use super::Lowering;
use super::quantized::Ruler;
use crate::plan::{Argument, Cost, Kernel, Matrix, Size, Template, c_type, widest};

/// An epilogue of the form `result + bias + residual`, which libraries can fuse. Their ReLU would turn a NaN into 0.
#[derive(Default)]
pub struct SimpleEpilogue<'a> {
    pub bias: Option<&'a Operand>,
    pub residual: Option<&'a Operand>,
}

/// The function in `math.cuh`, and the numbers that follow its argument.
pub fn unary_function(function: Unary) -> (&'static str, Vec<f32>) {
    let name = match function {
        Unary::LeakyRelu { slope } => return ("op_leaky_relu", vec![slope]),
        Unary::Clip { low, high } => return ("op_clip", vec![low, high]),
        Unary::HardSigmoid { slope, offset } => return ("op_hard_sigmoid", vec![slope, offset]),
        Unary::RoundToF8(format) => {
            let room = (1 << (23 - format.mantissa_bits())) as f32;
            return ("op_round_to_f8", vec![format.largest(), format.least_normal(), room]);
        }
        Unary::Neg => "op_neg",
        Unary::Abs => "op_abs",
        Unary::Sign => "op_sign",
        Unary::Floor => "op_floor",
        Unary::Ceil => "op_ceil",
        Unary::Round => "op_round",
        Unary::Sqrt => "op_sqrt",
        Unary::Reciprocal => "op_reciprocal",
        Unary::Exp => "op_exp",
        Unary::Log => "op_log",
        Unary::Sin => "op_sin",
        Unary::Cos => "op_cos",
        Unary::Atan => "op_atan",
        Unary::Tanh => "op_tanh",
        Unary::Erf => "op_erf",
        Unary::Sigmoid => "op_sigmoid",
        Unary::Softplus => "op_softplus",
        Unary::Relu => "op_relu",
        Unary::HardSwish => "op_hard_swish",
        Unary::Swish => "op_swish",
        Unary::Gelu => "op_gelu",
        Unary::GeluTanh => "op_gelu_tanh",
        Unary::RoundToF16 => "op_round_to_f16",
        Unary::RoundToBf16 => "op_round_to_bf16",
        Unary::IsNan => "op_is_nan",
        Unary::Not => "op_not",
    };
    (name, Vec::new())
}

pub fn binary_function(function: Binary) -> &'static str {
    match function {
        Binary::Add => "op_add",
        Binary::Sub => "op_sub",
        Binary::Mul => "op_mul",
        Binary::Div => "op_div",
        Binary::Rem => "op_rem",
        Binary::Pow => "op_pow",
        Binary::Min => "op_min",
        Binary::Max => "op_max",
        Binary::BitAnd => "op_bit_and",
        Binary::Equal => "op_equal",
        Binary::Less => "op_less",
        Binary::LessOrEqual => "op_less_or_equal",
        Binary::And => "op_and",
        Binary::Or => "op_or",
    }
}

/// A call of a unary function on `argument`, whose parameters become fields named after `prefix`.
pub fn unary_call(kernel: &mut Kernel, function: Unary, kind: &str, argument: &str, prefix: &str) -> String {
    let (name, parameters) = unary_function(function);
    let mut call = format!("{name}<{kind}>({argument}");
    for (index, value) in parameters.into_iter().enumerate() {
        kernel.field(&format!("{prefix}_{index}"), Argument::Float(value));
        _ = write!(call, ", p.{prefix}_{index}");
    }
    call + ")"
}

impl Lowering<'_> {
    /// The most adjacent results, up to `limit`, that the step's output and operands let a thread take.
    pub(super) fn epilogue_width(&self, step: &Step, limit: i64) -> i64 {
        let Matrix { address, columns, stride, .. } = self.matrix(&step.output);
        let operands = step.operands.iter().filter(|operand| operand.per_column);
        let sizes = operands.flat_map(|operand| [operand.view.offset, operand.stride]).map(|dim| self.size(dim));
        sizes.chain([address.offset, columns, stride]).map(|size| size.alignment()).fold(limit, i64::min)
    }

    /// Defines `V`, `real`, `Out` and `Epilogue`.
    pub(super) fn add_epilogue(&self, kernel: &mut Kernel, step: &Step, width: i64) {
        let output = self.matrix(&step.output);
        kernel.define("V", width).define_type("real", self.real(step)).define_type("Out", step.output.dtype);
        let reads_bytes = step.inputs.first().is_some_and(|view| view.dtype.is_byte());
        let multiplies = reads_bytes || self.reads_narrow(step);
        let mut stores = String::from_iter(self.levels.iter().map(|levels| levels.store(kernel, multiplies)));
        let output = match &self.levels {
            Some(levels) if !levels.keeps_floats => levels.matrix.clone(),
            _ => {
                kernel.output("out", &output.address).int("out_stride", &output.stride);
                stores += "store(p.out + (row * p.out_stride + column), values);";
                output
            }
        };
        let [members, loads, scaled] = self.scaling.as_ref().map(|scaling| scaling.code(kernel)).unwrap_or_default();
        // Members and loads, for the column's constants and for the row.
        let mut parts = [[members, loads], Default::default()];
        let (mut reads, mut watched) = (Vec::new(), Vec::new());
        if let Some(x) = step.inputs.first() {
            watched
                .extend(self.watch(kernel, &self.address(x), &output.address).map(|watch| (watch, "values[j]".into())));
        }
        for (index, operand) in step.operands.iter().enumerate() {
            let (name, address) = (format!("operand_{index}"), self.address(&operand.view));
            let in_row = operand.modulo != Dim::ONE || !self.is_constant(&address);
            let owner = if in_row { "own." } else { "" };
            let (items, item) = if operand.per_column { ("V", "j") } else { ("1", "0") };
            kernel.input(&name, &address);
            let offset = self.operand_offset(kernel, &name, operand);
            let [members, loads] = &mut parts[usize::from(in_row)];
            _ = write!(members, " Pack<{}, {items}> {name};", c_type(address.dtype));
            _ = writeln!(loads, "        {owner}{name} = load<{items}>(p.{name}{offset});");
            reads.push(format!("item_as<real>({owner}{name}, {item})"));
            watched.extend(self.watch(kernel, &address, &output.address).map(|watch| (watch, reads[index].clone())));
        }
        // All of a step's values cross in the same direction.
        let watch = watched.first().map_or("Unwatched", |(watch, _)| watch);
        let mut chain: String = watched.iter().map(|(_, value)| format!("            watch.see({value});\n")).collect();
        let [stages, terms] = self::chain(
            kernel,
            &step.epilogue.terms,
            &reads,
            &self.never_nan(step),
            self.scaling.is_some() || (self.levels.is_some() && self.reads_narrow(step)),
        );
        chain += &terms;
        if self.is_mask(&output.address) && !step.epilogue.is_empty() {
            chain += "            values[j] = saturated<Out>(values[j]);\n";
        }
        let [[column_members, column_loads], [row_members, row_loads]] = parts;
        kernel.code(&format!(
            "struct Epilogue {{
    struct Row {{{row_members} }};
   {column_members}
    DEVICE void load_columns(const Args& p, int column) {{
{column_loads}    }}
    static DEVICE Row load_row(const Args& p, int row, int column) {{
        Row own;
{row_loads}        return own;
    }}
    DEVICE void apply(const Args& p, const Row& own, real (&values)[V]) const {{
        {watch} watch;
{stages}        UNROLLED for (int j = 0; j < V; j++) {{
{chain}        }}
        watch.report(p);
    }}
{scaled}    static DEVICE void write(const Args& p, int row, int column, const real (&values)[V]) {{
        {stores}
    }}
}};
"
        ));
    }

    /// By term: whether it comes of integer sums, bytes and finite constants alone, by arithmetic that makes no NaN of them.
    fn never_nan(&self, step: &Step) -> Vec<bool> {
        let is_finite = |view: &View| {
            let constant = self.schedule.constant(view);
            view.dtype.is_byte() || constant.is_some_and(|own| own.to_f64().iter().all(|value| value.is_finite()))
        };
        let (has_sums, mut found) = (self.scaling.is_some() && !self.multiplies_float8(), Vec::<bool>::new());
        for term in &step.epilogue.terms {
            found.push(
                has_sums
                    && match *term {
                        Term::Result => true,
                        Term::Scalar(value) => value.is_finite(),
                        Term::Operand(operand) => is_finite(&step.operands[operand].view),
                        Term::Unary(Unary::Relu | Unary::Round | Unary::Clip { .. }, x) => found[x],
                        Term::Binary(Binary::Add | Binary::Sub | Binary::Mul, a, b) => found[a] && found[b],
                        Term::Binary(Binary::Div, a, b) => {
                            found[a] && matches!(step.epilogue.terms[b], Term::Scalar(by) if by.is_normal())
                        }
                        _ => false,
                    },
            );
        }
        found
    }

    pub(super) fn reads_narrow(&self, step: &Step) -> bool {
        step.inputs.first().is_some_and(|view| self.is_narrow(&self.address(view)))
    }

    fn operand_offset(&self, kernel: &mut Kernel, name: &str, operand: &Operand) -> String {
        let column = if operand.per_column { "column" } else { "0" };
        if operand.modulo == Dim::ONE {
            return format!(" + {column}");
        }
        kernel.int(&format!("{name}_stride"), self.size(operand.stride));
        if operand.every_row {
            return format!(" + (row * p.{name}_stride + {column})");
        }
        kernel.divisor(&format!("{name}_divisor"), self.size(operand.divisor));
        kernel.divisor(&format!("{name}_modulo"), self.size(operand.modulo));
        format!(" + (p.{name}_modulo.remainder(p.{name}_divisor.quotient(row)) * p.{name}_stride + {column})")
    }

    pub(super) fn simple_epilogue<'s>(&self, step: &'s Step) -> Option<SimpleEpilogue<'s>> {
        let (terms, mut simple) = (&step.epilogue.terms, SimpleEpilogue::default());
        let Some(mut at) = terms.len().checked_sub(1) else { return Some(simple) };
        while at != 0 {
            let Term::Binary(Binary::Add, a, b) = terms[at] else { return None };
            let ((Term::Operand(operand), _, rest, _) | (_, Term::Operand(operand), _, rest)) =
                (terms[a], terms[b], b, a)
            else {
                return None;
            };
            let operand = &step.operands[operand];
            let is_bias = operand.modulo == Dim::ONE && self.is_constant(&self.address(&operand.view));
            let is_residual = operand.every_row && operand.view.dtype == step.output.dtype;
            let slot = if is_bias { &mut simple.bias } else { &mut simple.residual };
            if !operand.per_column || !(is_bias || is_residual) || slot.replace(operand).is_some() {
                return None;
            }
            at = rest;
        }
        // A library adds the two in an order of its own.
        let is_trained = match (&step.action, self.schedule.constant(&step.inputs[1])) {
            (Action::Op(op), Some(weights)) => are_trained(op, weights),
            _ => false,
        };
        (is_trained || simple.bias.is_none() || simple.residual.is_none()).then_some(simple)
    }

    pub(super) fn map(&mut self, step: &Step) {
        let elements = Size::product(&self.sizes(&step.output.shape));
        let small = self.map_kernel(step, 1, None);
        let small = self.variant("map", small, true, Cost::UpTo(elements, 1 << 22));
        let large = self.map_kernel(step, 2, None);
        let large = self.variant("map-2", large, true, Cost::Default);
        self.push(vec![small, large], None);
    }

    /// The step's epilogue alone. It applies to `x`, if that is given.
    pub(super) fn map_kernel(&self, step: &Step, items: i64, x: Option<Matrix>) -> Kernel {
        let output = self.matrix(&step.output);
        let is_narrow = step.views().any(|view| self.is_narrow(&self.address(view)));
        let width = self.epilogue_width(step, widest(if is_narrow { self.target.narrow() } else { DType::F32 }));
        let width = x.iter().flat_map(|x| [&x.address.offset, &x.stride]).map(Size::alignment).fold(width, i64::min);
        let packs = output.columns.divide_up(width);
        let mut kernel = Kernel::for_items(Template::Map, &(&output.rows * &packs).divide_up(items));
        kernel
            .define("ITEMS", items)
            .define("FROM_INPUT", x.is_some())
            .int("rows", output.rows)
            .divisor("packs", packs);
        if let Some(x) = x {
            kernel.input("x", &x.address).int("x_stride", x.stride);
        }
        self.add_epilogue(&mut kernel, step, width);
        kernel
    }
}

/// After 8-bit sums, or from 16 bits to 8, a chain rounds to levels, for which there are quicker ways, and its products may fuse with sums.
/// Gives the stages that round all V values together, each of which repeats the terms before it, and the terms for value `j`.
fn chain(kernel: &mut Kernel, terms: &[Term], reads: &[String], never_nan: &[bool], is_quantized: bool) -> [String; 2] {
    let is_small =
        |x: usize| matches!(terms[x], Term::Unary(Unary::Clip { low, high }, _) if low.abs().max(high.abs()) < 65536.0);
    let (mut stages, mut code) = (String::new(), String::new());
    for (index, term) in terms.iter().enumerate() {
        let number = format!("number_{index}");
        let value = match *term {
            Term::Result => "values[j]".into(),
            Term::Operand(operand) => reads[operand].clone(),
            Term::Scalar(value) => {
                kernel.field(&number, Argument::Float(value));
                format!("p.{number}")
            }
            Term::Unary(Unary::Round, x)
                if never_nan[x]
                    && let Term::Unary(Unary::Clip { low, high }, steps) = terms[x]
                    && let Term::Binary(Binary::Div, value, by) = terms[steps]
                    && let Term::Scalar(scale) = terms[by]
                    && (scale.recip().is_normal() && is_small(x) && low.fract() == 0.0 && high == low + 255.0) =>
            {
                kernel.array(&number, Ruler::from_least(low as i32).grid(scale.recip()));
                _ = write!(
                    stages,
                    "        real rounded_{index}[V];
        UNROLLED for (int j = 0; j < V; j++) {{
{code}            rounded_{index}[j] = t{value};
        }}
        round_to_bytes(rounded_{index}, p.{number});
"
                );
                format!("rounded_{index}[j]")
            }
            Term::Unary(Unary::Round, x) if is_quantized && is_small(x) => format!("round_small(t{x})"),
            Term::Binary(Binary::Div, a, b)
                if is_quantized
                    && let Term::Scalar(scale) = terms[b]
                    && scale.recip().is_normal() =>
            {
                kernel.field(&number, Argument::Float(scale.recip()));
                format!("t{a} * p.{number}")
            }
            Term::Binary(Binary::Mul, a, b) if is_quantized => format!("t{a} * t{b}"),
            Term::Binary(Binary::Add, a, b) if is_quantized => format!("t{a} + t{b}"),
            Term::Unary(function, x) => unary_call(kernel, function, "real", &format!("t{x}"), &number),
            Term::Binary(function, a, b) => format!("{}(t{a}, t{b})", binary_function(function)),
            Term::Select(condition, a, b) => format!("t{condition} != 0 ? t{a} : t{b}"),
        };
        _ = writeln!(code, "            const real t{index} = {value};");
    }
    if let Some(last) = terms.len().checked_sub(1) {
        _ = writeln!(code, "            values[j] = t{last};");
    }
    [stages, code]
}
