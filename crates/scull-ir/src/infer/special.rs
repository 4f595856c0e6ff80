//! Inference for the operators of detection, sequences and linear algebra, whose operands have set ranks.

use super::{Type, check_axis, check_ranks, replaced};
use crate::{
    Binary, CropResize, DType, Dim, Graph, Nms, Node, Op, Recurrent, RegionPool, Relation, Result, Shape, Unary,
};
use crate::{bail, ensure, error};

impl Graph {
    /// `None` for other operators, and for a wrong number of operands.
    pub(super) fn infer_special(&mut self, node: &Node, inputs: &[Type]) -> Result<Option<Type>> {
        Ok(Some(match (&node.op, inputs) {
            (Op::ArgSort { count, .. }, [(_, shape)]) => {
                check_axis(0, shape)?;
                let last = shape.len() - 1;
                self.require(shape[last], Relation::AtLeast, *count, "the sorted axis")?;
                (DType::I64, replaced(shape, last, &[*count]))
            }
            (Op::SoftmaxPeak, [(dtype, shape)]) => {
                let classes = shape.last().and_then(|size| size.size()).unwrap_or(0);
                let is_valid = *dtype == DType::F32 && (1..=Op::MAX_CLASSES).contains(&classes);
                ensure!(is_valid, Unsupported, "a softmax's peak needs f32 and a fixed number of classes");
                (DType::F32, replaced(shape, shape.len() - 1, &[Dim::Fixed(2)]))
            }
            (Op::Accumulate(function), [(dtype, shape)]) => {
                check_axis(0, shape)?;
                check_combination(*function, *dtype)?;
                (*dtype, shape.clone())
            }
            (Op::Scatter(function), [data, indices, updates]) => {
                function.map_or(Ok(()), |function| check_combination(function, data.0))?;
                let ([_, columns], [count]) = (sizes(data, data.0)?, sizes(indices, DType::I64)?);
                self.require_sizes(updates, data.0, [count, columns], "the sizes of scattered updates")?;
                data.clone()
            }
            (Op::Recurrent(recurrent), [_, _, _] | [_, _, _, _]) => self.recurrent_type(recurrent, inputs)?,
            (Op::Viterbi, [scores, transitions, lengths]) => {
                let [steps, batch, tags] = sizes(scores, DType::F32)?;
                let rows = self.dims.add(tags, Dim::Fixed(2));
                self.require(tags, Relation::AtLeast, Dim::ONE, "the number of tags")?;
                self.require_sizes(transitions, DType::F32, [rows, tags], "the sizes of the transitions")?;
                self.require_sizes(lengths, DType::I64, [batch], "the numbers of sequences and lengths")?;
                (DType::I64, vec![steps, batch])
            }
            (Op::Nms(suppress), [boxes, scores, thresholds]) => {
                let [batch, classes, count] = sizes(scores, DType::F32)?;
                let is_polygon = |&width: &usize| width % 2 == 0 && (3..=Nms::MAX_CORNERS).contains(&(width / 2));
                let width = boxes.1.last().and_then(|width| width.size()).filter(is_polygon).unwrap_or(4);
                self.require_sizes(boxes, DType::F32, [batch, count, width.into()], "the sizes of boxes and scores")?;
                self.require_sizes(thresholds, DType::F64, [Dim::Fixed(2)], "the numbers of thresholds")?;
                self.require(suppress.candidates, Relation::AtLeast, Dim::ZERO, "the number of candidates")?;
                (DType::I64, vec![batch, classes, suppress.count])
            }
            (&Op::RegionPool(RegionPool { height, width, samples }), [x, regions, images]) => {
                let ([_, rows, columns, channels], [count]) = (sizes(x, DType::F32)?, sizes(images, DType::I64)?);
                ensure!(samples <= RegionPool::MAX_SAMPLES, Unsupported, "{samples} samples a side are too many");
                self.require_sizes(regions, DType::F32, [count, Dim::Fixed(4)], "the sizes of the regions")?;
                for size in [rows, columns] {
                    self.require(size, Relation::AtLeast, Dim::ONE, "the image size")?;
                }
                (DType::F32, vec![count, height.into(), width.into(), channels])
            }
            (Op::CropResize(settings), [pictures, regions @ ..]) if regions.len() <= 2 => {
                self.crop_resize_type(settings, pictures, regions)?
            }
            (Op::Solve, [a, b]) => {
                self.check_square(a)?;
                check_ranks(&a.1, &b.1)?;
                ensure!(b.0 == DType::F64, Model, "expected f64, found {}", b.0);
                for (&left, &right) in a.1.iter().zip(&b.1).rev().skip(1) {
                    self.require(left, Relation::Equal, right, "the sizes of a linear system")?;
                }
                b.clone()
            }
            (Op::Cholesky, [a]) => self.check_square(a).map(|()| a.clone())?,
            (Op::BlockMatMul(blocks), [(DType::F32, x), weights]) if blocks.is_valid() && !x.is_empty() => {
                let [columns, bytes] = sizes(weights, DType::U8)?;
                ensure!(bytes == blocks.row_bytes().into(), Model, "the block weights have the wrong shape");
                let last = x.len() - 1;
                self.require(x[last], Relation::Equal, blocks.depth.into(), "the inner sizes of a matrix product")?;
                (DType::F32, replaced(x, last, &[columns]))
            }
            (Op::SparseMatMul, [starts, columns, values, x]) => {
                let ([_], [entries]) = (sizes(starts, DType::I32)?, sizes(columns, DType::I32)?);
                self.require_sizes(values, DType::F32, [entries], "the numbers of columns and values")?;
                let [depth, width] = sizes(x, DType::F32)?;
                let (rows, least_depth) = self.sparse_extent(node)?;
                self.require(depth, Relation::AtLeast, least_depth.into(), "the rows of the dense matrix")?;
                (DType::F32, vec![rows.into(), width])
            }
            (Op::Fourier(fourier), [x]) => {
                let [rows, samples, parts] = sizes(x, if x.0 == DType::F64 { DType::F64 } else { DType::F32 })?;
                self.require(Dim::Fixed(2), Relation::AtLeast, parts, "the parts of a complex number")?;
                self.require(parts, Relation::AtLeast, Dim::ONE, "the parts of a complex number")?;
                for size in [samples, fourier.bins] {
                    self.require(fourier.length, Relation::AtLeast, size, "the transform's length")?;
                }
                (x.0, vec![rows, fourier.bins, Dim::Fixed(2)])
            }
            (Op::Noise { shape, .. }, [seed]) => {
                self.require_sizes(seed, DType::I64, [Dim::ONE], "the numbers of seeds")?;
                (DType::F32, shape.clone())
            }
            _ => return Ok(None),
        }))
    }

    fn require_sizes<const RANK: usize>(
        &mut self,
        input: &Type,
        dtype: DType,
        expected: [Dim; RANK],
        subject: &'static str,
    ) -> Result<()> {
        let mut pairs = sizes::<RANK>(input, dtype)?.into_iter().zip(expected);
        pairs.try_for_each(|(found, expected)| self.require(found, Relation::Equal, expected, subject))
    }

    fn recurrent_type(&mut self, recurrent: &Recurrent, inputs: &[Type]) -> Result<Type> {
        let Recurrent { cell, gate, candidate, output } = *recurrent;
        let is_real = |function| !matches!(function, Unary::IsNan | Unary::Not);
        ensure!([gate, candidate, output].into_iter().all(is_real), Model, "a cell's functions must give floats");
        let ([steps, batch, width], [hidden, _]) = (sizes(&inputs[0], DType::F32)?, sizes(&inputs[1], DType::F32)?);
        ensure!(hidden.size().is_some_and(|size| size > 0), Unsupported, "a cell's size must be fixed and not zero");
        let [gates, state, vector] = cell.widths().map(|count| self.dims.mul(hidden, count.into()));
        self.require(width, Relation::Equal, gates, "the widths of a cell's gates")?;
        self.require_sizes(&inputs[1], DType::F32, [hidden, gates], "the sizes of a cell's weights")?;
        self.require_sizes(&inputs[2], DType::F32, [batch, state], "the sizes of a cell's state")?;
        if let Some(given) = inputs.get(3) {
            self.require_sizes(given, DType::F32, [vector], "the sizes of a cell's vector")?;
        }
        Ok((DType::F32, vec![steps, batch, state]))
    }

    fn crop_resize_type(&mut self, settings: &CropResize, pictures: &Type, regions: &[Type]) -> Result<Type> {
        let (&CropResize { height, width, ref channels }, most) = (settings, CropResize::MAX_CHANNELS);
        let [mut count, rows, columns, depth] = sizes(pictures, DType::U8)?;
        ensure!((1..=most).contains(&channels.len()), Unsupported, "a picture gives 1 to {most} channels");
        for channel in channels {
            self.require(depth, Relation::AtLeast, channel.source.saturating_add(1).into(), "the number of channels")?;
        }
        for side in [rows, columns, height, width] {
            self.require(side, Relation::AtLeast, Dim::ONE, "a picture's side")?;
            self.require(CropResize::MAX_SIDE.into(), Relation::AtLeast, side, "the limit on a picture's side")?;
        }
        if let Some(quads) = regions.first() {
            self.require(count, Relation::Equal, Dim::ONE, "the numbers of pictures given and of those to crop")?;
            [count, _, _] = sizes(quads, DType::F32)?;
            self.require_sizes(quads, DType::F32, [count, Dim::Fixed(4), Dim::Fixed(2)], "the sizes of the quads")?;
        }
        if let Some(widths) = regions.get(1) {
            self.require_sizes(widths, DType::I32, [count], "the numbers of quads and widths")?;
        }
        Ok((DType::F32, vec![count, height, width, channels.len().into()]))
    }

    fn check_square(&mut self, (dtype, shape): &Type) -> Result<()> {
        ensure!(*dtype == DType::F64, Model, "expected f64, found {dtype}");
        let [.., rows, columns] = shape[..] else { bail!(Model, "expected matrices, found rank {}", shape.len()) };
        self.require(rows, Relation::Equal, columns, "the sides of a square matrix")
    }

    /// The rows and the columns that a sparse matrix reaches. Kernels trust its indices, so all are checked here.
    fn sparse_extent(&self, node: &Node) -> Result<(usize, usize)> {
        let indices = |index: usize| {
            let tensor = self[node.inputs[index]].constant.as_ref();
            tensor.ok_or_else(|| error!(Unsupported, "a sparse matrix must be constant"))?.as_slice::<i32>()
        };
        let (starts, columns) = (indices(0)?, indices(1)?);
        let ends_well = starts.last().is_some_and(|&end| usize::try_from(end) == Ok(columns.len()));
        let valid = ends_well && starts[0] == 0 && starts.is_sorted() && columns.iter().all(|&column| column >= 0);
        ensure!(valid, Model, "a sparse matrix has bad indices");
        Ok((starts.len() - 1, columns.iter().max().map_or(0, |&last| last as usize + 1)))
    }
}

/// The sizes of an operand that must have this type and rank.
fn sizes<const RANK: usize>((found, shape): &Type, dtype: DType) -> Result<[Dim; RANK]> {
    ensure!(*found == dtype, Unsupported, "expected an operand of {dtype}, found {found}");
    let wrong = |shape: Shape| error!(Model, "expected an operand of rank {RANK}, found {}", shape.len());
    shape.clone().try_into().map_err(wrong)
}

fn check_combination(function: Binary, dtype: DType) -> Result<()> {
    let accepted = matches!(function, Binary::Add | Binary::Mul | Binary::Min | Binary::Max) && dtype != DType::Bool;
    ensure!(accepted, Unsupported, "{function:?} cannot combine elements of {dtype}");
    Ok(())
}
