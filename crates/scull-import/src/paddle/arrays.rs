//! The operators on tensor arrays. One that shares its name with a tensor operator serves when it is given an array.

use scull_ir::{DType, Dim, Result, bail, ensure, error};

use super::variable::Variable;
use super::{Call, Operator, whole};
use crate::lower::{self, Array, Builder};

/// The legacy `write_to_array` names its array only as its result, so the importer adds that as an operand.
pub const OPERATORS: &[Operator] = &[
    whole("", "create_array", "", "Out", |_, _| Ok(vec![Variable::EMPTY_ARRAY])),
    whole("assign", "assign assign_array", "X", "Out", |_, c| Ok(vec![c.array()?.clone()])),
    whole("write_to_array", "array_write", "Out X I", "Out", write),
    whole("read_from_array", "array_read", "X I", "Out", |b, c| {
        Ok(vec![b.array_read(written(c)?, c.input("I")?)?.into()])
    }),
    whole("lod_array_length", "array_length", "X", "Out", length),
    whole("tensor_array_to_tensor", "array_to_tensor", "X", "Out OutIndex", join),
    whole("slice", "slice_array slice_array_dense", "Input starts ends", "Out", slice),
    whole("", "array_pop", "X", "ArrayOut Out", pop),
];

fn written(c: &Call) -> Result<Array> {
    c.array()?.array().ok_or_else(|| error!(Model, "the array is read before anything is written to it"))
}

fn write(b: &mut Builder, c: &Call) -> Result<Vec<Variable>> {
    let index = b.size(c.input("I")?)?;
    Ok(vec![b.array_write(c.array()?.array(), index, c.x()?)?.into()])
}

fn length(b: &mut Builder, c: &Call) -> Result<Vec<Variable>> {
    let length = c.array()?.array().map_or(Dim::ZERO, |array| b.array_length(array));
    Ok(vec![b.tensor_of(DType::I64, &[1], vec![length])?.into()])
}

/// The second result is each element's size along the axis.
fn join(b: &mut Builder, c: &Call) -> Result<Vec<Variable>> {
    let (array, stacks) = (written(c)?, c.flag("use_stack", false)?);
    let rank = b.rank(array.data) - 1;
    let axis = lower::axis(c.int("axis", 0)?, rank + usize::from(stacks))?;
    let joined = if stacks {
        let stacked = b.array_stack(array, None)?;
        b.move_axis(stacked, 0, axis)?
    } else {
        b.array_concat(array, axis)?
    };
    if axis == rank {
        return Ok(vec![joined.into()]);
    }
    let sizes = b.pick(array.sizes, 1, axis.into())?;
    Ok(vec![joined.into(), b.cast(sizes, DType::I32)?.into()])
}

/// One element, or else a shorter array.
fn slice(b: &mut Builder, c: &Call) -> Result<Vec<Variable>> {
    let array = written(c)?;
    let [start] = c.required_sizes(b, "StartsTensor StartsTensorList starts")?[..] else {
        bail!(Model, "an array has one axis to slice");
    };
    match c.sizes(b, "EndsTensor EndsTensorList ends")?.as_deref() {
        Some(&[end]) if c.constants(b, "decrease_axis")?.is_empty() => {
            let bounds = [lower::Bounds { axis: 0, start, end, step: 1 }];
            Ok(vec![
                Array { data: b.slice(array.data, &bounds)?, sizes: b.slice(array.sizes, &bounds)?, ..array }.into(),
            ])
        }
        _ => {
            let index = b.number(DType::I64, start)?;
            Ok(vec![b.array_read(array, index)?.into()])
        }
    }
}

fn pop(b: &mut Builder, c: &Call) -> Result<Vec<Variable>> {
    let (array, index) = (written(c)?, c.int("index", -1)?);
    ensure!(matches!(index, -1 | 0), Unsupported, "only an array's first or last element can be popped");
    let position = b.scalar(DType::I64, index as f64)?;
    let (element, length) = (b.array_read(array, position)?, b.array_length(array));
    let shorter = b.graph.dims.sub(length, Dim::ONE);
    Ok(vec![b.array_range(array, Dim::Fixed(index + 1), shorter)?.into(), element.into()])
}
