//! One node's operands and attributes, in a form that hides which format they came from.
//!
//! Where the formats or their versions name a thing differently, a lowering lists the names with spaces between.
//!
//! Every version writes attributes that serve only training or one device, so one that a lowering does not read is
//! ignored, unlike in ONNX. A lowering must itself refuse each value that would change its result.

use scull_ir::{DType, Dim, Error, Result, ValueId, bail, error};

use super::variable::Variable;
use crate::lower::{self, Builder, Layout, computed_type};

/// The attributes in which Paddle's optimisers record the neighbours that they have folded into a node.
const FUSIONS: [&str; 15] = [
    "fuse_activation",
    "fuse_brelu",
    "fuse_relu",
    "fuse_relu_before_depthwise_conv",
    "fuse_residual_connection",
    "fuse_with_relu",
    "fused_reshape2_shape",
    "fused_reshape_Out",
    "fused_reshape_X",
    "fused_reshape_Y",
    "fused_squeeze2_axes",
    "fused_transpose_Out",
    "fused_transpose_X",
    "fused_transpose_Y",
    "fused_unsqueeze2_axes",
];

/// Versions differ in widths, and in whether a number is alone or in a list, so those are not kept.
#[derive(Clone)]
pub enum Attribute<'a> {
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Text(&'a str),
}

#[derive(Clone, Default)]
pub struct Call<'a> {
    /// Each slot holds a tensor or a list of them. An empty one is absent.
    pub operands: Vec<(&'a str, Vec<ValueId>)>,
    pub attributes: Vec<(&'a str, Attribute<'a>)>,
    /// Every operand as it is, with its offsets, and the arrays too.
    pub variables: Vec<(&'a str, Variable)>,
    /// Whether the file is in the version of PIR that Paddle 3.3 began, or a later one.
    pub is_since_3_3: bool,
}

/// An element type by its number, which legacy graphs and all parameter files use.
pub fn dtype_of_code(code: i64) -> Result<DType> {
    Ok(match code {
        0 => DType::Bool,
        1 => DType::I16,
        2 => DType::I32,
        3 => DType::I64,
        4 => DType::F16,
        5 => DType::F32,
        6 => DType::F64,
        20 => DType::U8,
        21 => DType::I8,
        22 => DType::BF16,
        36 => DType::U16,
        37 => DType::U32,
        38 => DType::U64,
        _ => bail!(Unsupported, "element type {code} is not supported"),
    })
}

/// An element type as PIR names it, in attributes or in types.
pub fn dtype_of_name(name: &str) -> Result<DType> {
    Ok(match name.strip_prefix("0.t_").unwrap_or(name) {
        "bool" => DType::Bool,
        "int8" | "i8" => DType::I8,
        "int16" | "i16" => DType::I16,
        "int32" | "i32" => DType::I32,
        "int64" | "i64" | "index" => DType::I64,
        "uint8" | "ui8" => DType::U8,
        "float16" | "f16" => DType::F16,
        "bfloat16" | "bf16" => DType::BF16,
        "float32" | "f32" => DType::F32,
        "float64" | "f64" => DType::F64,
        other => bail!(Unsupported, "element type {other} is not supported"),
    })
}

pub fn missing(names: &str) -> Error {
    error!(Model, "'{}' is missing", first(names))
}

pub fn unsupported(names: &str, value: impl std::fmt::Display) -> Error {
    error!(Unsupported, "{} = {value} is not supported", first(names))
}

pub fn fused(what: &str) -> Error {
    error!(Unsupported, "a fused {what} is not supported: use the model as exported")
}

fn wrong_type(names: &str) -> Error {
    error!(Model, "attribute '{}' has the wrong type", first(names))
}

fn first(names: &str) -> &str {
    names.split(' ').next().unwrap_or_default()
}

fn single<T: Copy>(values: Option<Vec<T>>, names: &str) -> Result<Option<T>> {
    match values.as_deref() {
        None | Some([]) => Ok(None),
        Some(&[value]) => Ok(Some(value)),
        Some(values) => bail!(Model, "'{}' must be one number, found {}", first(names), values.len()),
    }
}

impl<'a> Call<'a> {
    pub fn add(&mut self, slot: &'a str, variables: &[&Variable]) {
        self.operands.push((slot, variables.iter().flat_map(|variable| variable.tensors()).copied().collect()));
        self.variables.extend(variables.iter().map(|&variable| (slot, variable.clone())));
    }

    /// The same call with other tensors in some slots.
    pub fn with(&self, operands: &[(&'a str, ValueId)]) -> Self {
        let mut call = self.clone();
        call.operands.splice(..0, operands.iter().map(|&(slot, value)| (slot, vec![value])));
        call
    }

    pub fn refuse_fusions(&self) -> Result<()> {
        let is_set = |(name, value): &&(&str, Attribute)| match value {
            _ if !FUSIONS.contains(name) => false,
            // The names that begin with `fused` are those of lists, and the others those of flags.
            Attribute::Ints(values) => values.iter().any(|&value| value != 0 || name.starts_with("fused")),
            Attribute::Floats(values) => !values.is_empty(),
            Attribute::Text(text) => !text.is_empty(),
        };
        self.attributes.iter().find(is_set).map_or(Ok(()), |(name, _)| Err(fused(&format!("neighbour ({name})"))))
    }

    /// The tensors in the first of the slots that has any.
    pub fn list(&self, slots: &str) -> &[ValueId] {
        let filled = |slot| self.operands.iter().find(|(name, values)| *name == slot && !values.is_empty());
        slots.split(' ').find_map(filled).map_or(&[], |(_, values)| values)
    }

    pub fn optional(&self, slots: &str) -> Option<ValueId> {
        self.list(slots).first().copied()
    }

    pub fn input(&self, slots: &str) -> Result<ValueId> {
        self.optional(slots).ok_or_else(|| missing(slots))
    }

    /// Where the sequences in an operand's rows begin, then the number of rows: an i64 vector that rises from 0.
    pub fn offsets(&self, slots: &str) -> Option<ValueId> {
        self.variable(slots)?.offsets()
    }

    /// The first variable in the first of the slots that has any.
    pub fn variable(&self, slots: &str) -> Option<&Variable> {
        slots.split(' ').find_map(|slot| self.variables.iter().find(|found| found.0 == slot)).map(|found| &found.1)
    }

    /// The operand that is a tensor array.
    pub fn array(&self) -> Result<&Variable> {
        let mut variables = self.variables.iter().map(|(_, variable)| variable);
        variables.find(|variable| variable.is_array()).ok_or_else(|| error!(Model, "expected a tensor array"))
    }

    /// The main operand.
    pub fn x(&self) -> Result<ValueId> {
        self.input("X Input")
    }

    pub fn attribute(&self, names: &str) -> Option<&Attribute<'a>> {
        names.split(' ').find_map(|name| self.attributes.iter().find(|found| found.0 == name)).map(|found| &found.1)
    }

    pub fn ints(&self, names: &str) -> Result<Option<Vec<i64>>> {
        match self.attribute(names) {
            None => Ok(None),
            Some(Attribute::Ints(values)) => Ok(Some(values.clone())),
            Some(Attribute::Floats(values)) => Ok(Some(values.iter().map(|&value| value as i64).collect())),
            Some(Attribute::Text(_)) => Err(wrong_type(names)),
        }
    }

    pub fn floats(&self, names: &str) -> Result<Option<Vec<f64>>> {
        match self.attribute(names) {
            Some(Attribute::Floats(values)) => Ok(Some(values.clone())),
            _ => Ok(self.ints(names)?.map(|values| values.into_iter().map(|value| value as f64).collect())),
        }
    }

    pub fn int(&self, names: &str, default: i64) -> Result<i64> {
        Ok(single(self.ints(names)?, names)?.unwrap_or(default))
    }

    pub fn flag(&self, names: &str, default: bool) -> Result<bool> {
        Ok(self.int(names, default.into())? != 0)
    }

    pub fn float(&self, names: &str, default: f64) -> Result<f64> {
        Ok(single(self.floats(names)?, names)?.unwrap_or(default))
    }

    pub fn text(&self, names: &str, default: &'a str) -> Result<&'a str> {
        match self.attribute(names) {
            None => Ok(default),
            Some(Attribute::Text(text)) => Ok(text),
            Some(_) => Err(wrong_type(names)),
        }
    }

    /// The type to compute in, unless the attribute leaves it open.
    pub fn dtype(&self, names: &str) -> Result<Option<DType>> {
        Ok(self.declared_type(names)?.map(computed_type))
    }

    pub fn declared_type(&self, names: &str) -> Result<Option<DType>> {
        Ok(match self.attribute(names) {
            Some(Attribute::Text(name)) if name.starts_with("Undefined") => None,
            Some(Attribute::Text(name)) => Some(dtype_of_name(name)?),
            _ => Some(self.int(names, -1)?).filter(|&code| code >= 0).map(dtype_of_code).transpose()?,
        })
    }

    pub fn layout(&self) -> Result<Layout> {
        match self.text("data_format data_layout", "NCHW")? {
            "NHWC" | "NDHWC" | "NWC" | "NLC" => Ok(Layout::ChannelsLast),
            "NCHW" | "NCDHW" | "NCW" | "NCL" | "NC" | "AnyLayout" => Ok(Layout::ChannelsFirst),
            other => Err(unsupported("data_format", other)),
        }
    }

    /// Integers from the first of `names` that is a filled slot, or else from the attribute of one of those names.
    pub fn sizes(&self, b: &mut Builder, names: &str) -> Result<Option<Vec<Dim>>> {
        match self.list(names) {
            [] => Ok(self.ints(names)?.map(|values| lower::fixed(&values))),
            parts => Ok(Some(parts.iter().map(|&part| b.sizes(part)).collect::<Result<Vec<_>>>()?.concat())),
        }
    }

    pub fn required_sizes(&self, b: &mut Builder, names: &str) -> Result<Vec<Dim>> {
        self.sizes(b, names)?.ok_or_else(|| missing(names))
    }

    /// As [`Call::required_sizes`], for one integer.
    pub fn size(&self, b: &mut Builder, names: &str) -> Result<Dim> {
        single(self.sizes(b, names)?, names)?.ok_or_else(|| missing(names))
    }

    /// As [`Call::sizes`], for integers that the graph's form depends on. Absent is empty.
    pub fn constants(&self, b: &mut Builder, names: &str) -> Result<Vec<i64>> {
        let are_axes = names.to_ascii_lowercase().contains("ax");
        let mut numbers = Vec::new();
        for (index, size) in self.sizes(b, names)?.unwrap_or_default().into_iter().enumerate() {
            let likely = if are_axes { index as i64 } else { 1 };
            numbers.push(b.guess(size, [likely, likely + 1], "an attribute")?);
        }
        Ok(numbers)
    }

    /// As [`Call::sizes`], for integers that only a run knows. `None` for any others.
    pub fn computed(&self, b: &mut Builder, names: &str) -> Result<Option<Vec<Dim>>> {
        Ok(self.sizes(b, names)?.filter(|sizes| lower::known(sizes).is_none()))
    }

    pub fn constant(&self, b: &mut Builder, names: &str, default: i64) -> Result<i64> {
        Ok(single(Some(self.constants(b, names)?), names)?.unwrap_or(default))
    }

    /// An axis of the main operand.
    pub fn axis(&self, b: &mut Builder, names: &str, default: i64) -> Result<usize> {
        lower::axis(self.constant(b, names, default)?, b.rank(self.x()?))
    }

    /// A scalar of type `dtype`, from a slot or else an attribute.
    pub fn scalar(&self, b: &mut Builder, names: &str, dtype: DType) -> Result<Option<ValueId>> {
        let Some(value) = self.optional(names) else {
            return single(self.floats(names)?, names)?.map(|number| b.scalar(dtype, number)).transpose();
        };
        let value = b.reshape(value, Vec::new())?;
        b.cast(value, dtype).map(Some)
    }
}
