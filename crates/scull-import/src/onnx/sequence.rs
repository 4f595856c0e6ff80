//! Sequences inside a graph. One whose contents are known at load is an empty stand-in, until a use needs the IR's list.

use scull_ir::{Binary, DType, Dim, Relation, Result, ValueId, bail, ensure};

use super::Lowering::{Many, One};
use super::control::{captures, repeat_fitted, scope_of};
use super::{Call, Table};
use crate::lower::{self, Builder, Contents};

pub const OPERATORS: Table = &[
    ("ConcatFromSequence", One(concat)),
    ("SequenceAt", One(at)),
    ("SequenceConstruct", One(|b, c| construct(b, b.dtype(c.input(0)?), c.inputs(0)?))),
    ("SequenceEmpty", One(|b, c| construct(b, c.optional_dtype("dtype")?.unwrap_or(DType::F32), Vec::new()))),
    ("SequenceErase", One(erase)),
    ("SequenceInsert", One(insert)),
    ("SequenceLength", One(|b, c| sequence(b, c).and_then(|(_, length)| b.number(DType::I64, length)))),
    ("SequenceMap", Many(map)),
    ("SplitToSequence", One(split)),
];

/// A longer sequence becomes a list, which grows without being copied.
const MAX_ITEMS: usize = 256;

pub fn gives_sequence(operator: &str) -> bool {
    let action = operator.strip_prefix("Sequence");
    operator == "SplitToSequence" || matches!(action, Some("Construct" | "Empty" | "Erase" | "Insert" | "Map"))
}

/// The first input, and its length.
fn sequence(b: &Builder, c: &Call) -> Result<(ValueId, Dim)> {
    let value = c.input(0)?;
    Ok(match (b.contents.get(&value), &b.shape(value)[..]) {
        (Some(Contents::Items(items)), _) => (value, items.len().into()),
        (Some(&Contents::Pieces { count, .. }), _) => (value, count),
        (Some(&Contents::List(list)), _) => (list, b.array_length(list)),
        (None, &[length, Dim::ZERO, ..]) => (value, length),
        (None | Some(Contents::Absent), _) => bail!(Model, "expected a sequence, found a tensor"),
    })
}

fn items(b: &Builder, sequence: ValueId) -> Option<Vec<ValueId>> {
    if let Contents::Items(items) = b.contents.get(&sequence)? { Some(items.clone()) } else { None }
}

fn stand_in(b: &mut Builder, dtype: DType, contents: Contents) -> Result<ValueId> {
    let value = b.empty_array(dtype, &[])?;
    b.contents.insert(value, contents);
    Ok(value)
}

fn construct(b: &mut Builder, dtype: DType, items: Vec<ValueId>) -> Result<ValueId> {
    stand_in(b, dtype, Contents::Items(items))
}

/// The list that a stand-in stands for. Any other value is itself.
pub fn built(b: &mut Builder, value: ValueId) -> Result<ValueId> {
    let list = match b.contents.get(&value).cloned() {
        None | Some(Contents::Absent) => return Ok(value),
        Some(Contents::List(list)) => list,
        Some(Contents::Items(items)) => {
            let empty = b.empty_array(b.dtype(value), &[])?;
            let mut items = items.into_iter().enumerate();
            items.try_fold(empty, |list, (index, item)| b.array_write(Some(list), index.into(), item))?
        }
        Some(Contents::Pieces { whole, axis, size, count }) => {
            let mut element = b.shape(whole);
            element.splice(axis..=axis, size.map(|size| usize::from(size == 1).into()));
            let empty = b.empty_array(b.dtype(whole), &element)?;
            append_each(b, empty, [Dim::ZERO, count], whole, &|b, whole, index| piece(b, whole, axis, size, index))?
        }
    };
    b.contents.insert(value, Contents::List(list));
    Ok(list)
}

/// The position that an input names, or `None` for an input that is left out.
fn position(b: &mut Builder, c: &Call, input: usize, length: Dim) -> Result<Option<Dim>> {
    c.optional(input).map(|index| b.size(index).map(|index| b.position(index, length))).transpose()
}

fn require_inside(b: &mut Builder, index: Dim, last: Dim) -> Result<()> {
    b.graph.require(index, Relation::AtLeast, Dim::ZERO, "a position in a sequence")?;
    b.graph.require(last, Relation::AtLeast, index, "a sequence's last position")
}

fn at(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (list, length) = sequence(b, c)?;
    let Some(index) = position(b, c, 1, length)? else { bail!(Model, "the position is missing") };
    let last = b.graph.dims.sub(length, Dim::ONE);
    require_inside(b, index, last)?;
    match (b.contents.get(&list).cloned(), index.size()) {
        (Some(Contents::Items(items)), Some(index)) if index < items.len() => Ok(items[index]),
        (Some(Contents::Pieces { whole, axis, size, .. }), _) => piece(b, whole, axis, size, index),
        _ => built(b, list).and_then(|list| b.array_read(list, index)),
    }
}

fn insert(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let ((list, length), item) = (sequence(b, c)?, c.input(1)?);
    let index = position(b, c, 2, length)?.unwrap_or(length);
    require_inside(b, index, length)?;
    let known = items(b, list).zip(index.size());
    if let Some((mut items, index)) = known.filter(|(items, index)| (*index..MAX_ITEMS).contains(&items.len())) {
        items.insert(index, item);
        return construct(b, b.dtype(item), items);
    }
    let list = built(b, list)?;
    if index == length {
        return b.array_write(Some(list), b.array_length(list), item);
    }
    let head = b.array_range(list, Dim::ZERO, index)?;
    let head = b.array_write(Some(head), index, item)?;
    with_rest(b, head, list, index)
}

fn erase(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (list, length) = sequence(b, c)?;
    let last = b.graph.dims.sub(length, Dim::ONE);
    let index = position(b, c, 1, length)?.unwrap_or(last);
    require_inside(b, index, last)?;
    if let Some((mut items, index)) = items(b, list).zip(index.size()).filter(|(items, index)| *index < items.len()) {
        items.remove(index);
        return construct(b, b.dtype(list), items);
    }
    let list = built(b, list)?;
    let (head, next) = (b.array_range(list, Dim::ZERO, index)?, b.graph.dims.add(index, Dim::ONE));
    if index == last { Ok(head) } else { with_rest(b, head, list, next) }
}

/// `head`, and then the items of `list` from `start` on.
fn with_rest(b: &mut Builder, head: ValueId, list: ValueId, start: Dim) -> Result<ValueId> {
    let range = [start, b.array_length(list)];
    append_each(b, head, range, list, &|b, list, index| b.array_read(list, index))
}

/// Appends what `item` makes of `source`, for each index of a range.
fn append_each(
    b: &mut Builder,
    list: ValueId,
    [start, end]: [Dim; 2],
    source: ValueId,
    item: &dyn Fn(&mut Builder, ValueId, Dim) -> Result<ValueId>,
) -> Result<ValueId> {
    let (start, end) = (b.number(DType::I64, start)?, b.number(DType::I64, end)?);
    let first = b.binary(Binary::Less, start, end)?;
    let results = b.repeat(first, &[start, list], &[source, end], &mut |b, carried, outer| {
        let (index, next) = (b.size(carried[0])?, b.affine(carried[0], 1.0, 1.0)?);
        let item = item(b, outer[0], index)?;
        let longer = b.array_write(Some(carried[1]), b.array_length(carried[1]), item)?;
        Ok(vec![b.binary(Binary::Less, next, outer[1])?, next, longer])
    })?;
    Ok(results[1])
}

/// The last piece may be shorter. Without a size, a piece is one element and loses the axis.
fn piece(b: &mut Builder, whole: ValueId, axis: usize, size: Option<i64>, index: Dim) -> Result<ValueId> {
    let Some(size) = size.map(Dim::Fixed) else { return b.pick(whole, axis, index) };
    let (total, dims) = (b.shape(whole)[axis], &mut b.graph.dims);
    let start = dims.mul(index, size);
    let rest = dims.sub(total, start);
    let length = if size == Dim::ONE { size } else { dims.min(rest, size) };
    b.take_range(whole, axis, start, length)
}

fn split(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (whole, axis, keeps) = (c.input(0)?, c.axis(b, 0)?, c.flag("keepdims", true)?);
    let size = match c.optional(1) {
        Some(lengths) if b.rank(lengths) > 0 => {
            let lengths = b.sizes(lengths)?;
            let parts = b.split(whole, axis, &lengths)?;
            return construct(b, b.dtype(whole), parts);
        }
        Some(size) => b.integers(size, |_| 1)?.first().copied(),
        None => keeps.then_some(1),
    };
    ensure!(size.is_none_or(|size| size > 0), Model, "the pieces' size must be positive");
    let total = b.shape(whole)[axis];
    let count = b.graph.dims.ceil_div(total, Dim::Fixed(size.unwrap_or(1)));
    stand_in(b, b.dtype(whole), Contents::Pieces { whole, axis, size, count })
}

fn concat(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let ((list, length), stacks) = (sequence(b, c)?, c.flag("new_axis", false)?);
    b.graph.require(length, Relation::AtLeast, Dim::ONE, "the length of a joined sequence")?;
    let axis = c.required_int("axis")?;
    if let Some(items) = items(b, list) {
        let part = |item| if stacks { b.unsqueeze(item, &[axis]) } else { Ok(item) };
        let parts = items.into_iter().map(part).collect::<Result<Vec<_>>>()?;
        return b.concat(&parts, axis);
    }
    let list = built(b, list)?;
    let axis = lower::axis(axis, b.rank(list) - 2 + usize::from(stacks))?;
    let [joined, _] = b.array_join(list, (!stacks).then_some(axis))?;
    if stacks { b.move_axis(joined, 0, axis) } else { Ok(joined) }
}

/// Inputs that are not sequences go whole to every call of the body.
fn map(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (body, inputs, (names, captured), (_, length)) =
        (c.graph("body")?, c.inputs(0)?, captures(b, c)?, sequence(b, c)?);
    ensure!(body.inputs.len() == inputs.len(), Model, "the body must take {} inputs", inputs.len());
    let is_list = |b: &Builder, value| b.contents.contains_key(&value) || b.shape(value).get(1) == Some(&Dim::ZERO);
    let are_lists: Vec<bool> = inputs.iter().map(|&value| is_list(b, value)).collect();
    let mut outer = inputs.iter().map(|&value| built(b, value)).collect::<Result<Vec<_>>>()?;
    for (&list, _) in outer.iter().zip(&are_lists).filter(|(_, is_list)| **is_list) {
        b.graph.require(b.array_length(list), Relation::Equal, length, "the lengths of mapped sequences")?;
    }
    let (start, end) = (b.number(DType::I64, Dim::ZERO)?, b.number(DType::I64, length)?);
    outer.extend([&captured[..], &[end]].concat());
    let first = b.binary(Binary::Less, start, end)?;
    let empty = body.outputs.iter().map(|_| b.empty_array(DType::F32, &[])).collect::<Result<Vec<_>>>()?;
    let results = repeat_fitted(b, &empty, &|b, lists, next_forms| {
        b.repeat(first, &[&[start], lists].concat(), &outer, &mut |b, carried, outer| {
            let (index, next) = (b.size(carried[0])?, b.affine(carried[0], 1.0, 1.0)?);
            let mut scope = scope_of(&names, &outer[inputs.len()..]);
            for ((input, &whole), &is_list) in body.inputs.iter().zip(outer).zip(&are_lists) {
                scope.insert(&input.name, Ok(if is_list { b.array_read(whole, index)? } else { whole }));
            }
            let mut results = vec![b.binary(Binary::Less, next, outer[outer.len() - 1])?, next];
            let items = c.importer.lower_graph(b, body, scope)?;
            let form = |&item: &ValueId| (b.dtype(item), [vec![Dim::ZERO; 2], b.shape(item)].concat());
            *next_forms = items.iter().map(form).collect();
            for (item, &list) in items.into_iter().zip(&carried[1..]) {
                results.push(b.array_write(Some(list), b.array_length(list), item)?);
            }
            Ok(results)
        })
    })?;
    Ok(results[1..].to_vec())
}
