//! Attention with what the IR's operator lacks: shared heads, masks made from positions, capped scores, and scores as
//! a result. Operands are `[B, S, H, D]`.

use scull_ir::Binary::{Add, Div, Equal, Less, LessOrEqual, Mul, Sub};
use scull_ir::{
    Attention, DType, Dim, Op, Range, ReduceKind, Relation, Result, Unary, ValueId, ZeroedRows, bail, ensure,
};

use super::Builder;

/// How far the scores `[B, H, Sq, Sk]` have come.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Scaled,
    Capped,
    Masked,
    Weights,
}

#[derive(Clone, Copy, Default)]
pub struct Scoring {
    /// By default, one over the root of the head size.
    pub scale: Option<f64>,
    /// Unless it is 0, scores become `cap * tanh(score / cap)`.
    pub cap: f64,
    /// Added to the scores.
    pub mask: Option<ValueId>,
    /// Query `i` sees only keys `0..=i`.
    pub causal: bool,
}

/// The keys that a query sees: from this many before its own position to this many after it.
#[derive(Clone, Copy)]
pub struct Reach {
    pub before: Option<i64>,
    pub after: Option<i64>,
}

/// Changes the scores at one stage.
type Visitor<'a> = &'a mut dyn FnMut(&mut Builder, Stage, ValueId) -> Result<ValueId>;

impl Builder {
    /// Brings `[B, H, S, D]` or `[B, S, H * D]` to `[B, S, H, D]`.
    pub fn by_head(&mut self, x: ValueId, heads: Option<i64>) -> Result<ValueId> {
        match (&self.shape(x)[..], heads) {
            ([_, _, _, _], _) => self.heads_first(x),
            (&[batch, length, width], Some(heads @ 1..)) => {
                let size = self.graph.dims.floor_div(width, Dim::Fixed(heads));
                self.reshape(x, vec![batch, length, Dim::Fixed(heads), size])
            }
            _ => bail!(Model, "expected operands of rank 4, or of rank 3 with head counts"),
        }
    }

    /// Swaps `[B, S, H, D]` and `[B, H, S, D]`.
    pub fn heads_first(&mut self, x: ValueId) -> Result<ValueId> {
        self.transpose(x, &[0, 2, 1, 3])
    }

    /// The inverse of [`Builder::by_head`], for an input of this rank.
    pub fn join_heads(&mut self, x: ValueId, rank: usize) -> Result<ValueId> {
        if rank == 3 { self.flatten(x, 2, 4) } else { self.heads_first(x) }
    }

    /// Repeats each element of an axis, of heads, until there are `count`.
    pub fn share_heads(&mut self, x: ValueId, axis: usize, count: Dim) -> Result<ValueId> {
        let own = self.shape(x)[axis];
        self.graph.require(own, Relation::AtLeast, Dim::ONE, "the number of heads")?;
        let sharing = self.graph.dims.floor_div(count, own);
        let shared = self.repeat_each(x, axis, sharing)?;
        let mut shape = self.shape(shared);
        self.graph.require(shape[axis], Relation::Equal, count, "the counts of heads and of the heads they share")?;
        shape[axis] = count;
        self.reshape(shared, shape)
    }

    /// Adds to a mask, if there is one. Booleans hide what is false, and anything else is added.
    pub fn with_mask(&mut self, mask: Option<ValueId>, mut more: ValueId, dtype: DType) -> Result<Option<ValueId>> {
        if self.dtype(more) == DType::Bool {
            let (seen, hidden) = (self.scalar(dtype, 0.0)?, self.scalar(dtype, f64::NEG_INFINITY)?);
            more = self.select(more, seen, hidden)?;
        }
        let more = self.cast(more, dtype)?;
        mask.map_or(Ok(more), |mask| self.binary(Add, mask, more)).map(Some)
    }

    /// Hides the keys that are out of reach. `first`, an i64 scalar or one per batch, is the first query's position.
    pub fn with_reach(
        &mut self,
        mut mask: Option<ValueId>,
        [query, key]: [ValueId; 2],
        first: ValueId,
        reach: Reach,
    ) -> Result<Option<ValueId>> {
        let (ahead, first) = (self.diagonals(self.shape(query)[1], self.shape(key)[1])?, self.align(first, 0, 4)?);
        let ahead = self.binary(Sub, ahead, first)?;
        for (limit, sign) in [(reach.before, -1.0), (reach.after, 1.0)] {
            if let Some(limit) = limit {
                let distance = self.affine(ahead, sign, 0.0)?;
                let seen = self.binary_with(LessOrEqual, distance, limit as f64)?;
                mask = self.with_mask(mask, seen, self.dtype(query))?;
            }
        }
        Ok(mask)
    }

    /// Booleans `[B, 1, 1, keys]`, true below each batch's count.
    pub fn keys_below(&mut self, counts: ValueId, keys: Dim) -> Result<ValueId> {
        let (positions, counts) = (self.counting(DType::I64, keys)?, self.cast(counts, DType::I64)?);
        let counts = self.align(counts, 0, 4)?;
        self.binary(Less, positions, counts)
    }

    /// The operands with a key and a value head for every query head, and the scale that is still to apply.
    fn scoring_operands(
        &mut self,
        [query, key, value]: [ValueId; 3],
        scale: Option<f64>,
    ) -> Result<([ValueId; 3], f64)> {
        let [_, _, heads, size] = self.image_sizes(query)?;
        let (key, value) = (self.share_heads(key, 2, heads)?, self.share_heads(value, 2, heads)?);
        if let Some(scale) = scale.or(size.fixed().map(|size| 1.0 / (size as f64).sqrt())) {
            return Ok(([query, key, value], scale));
        }
        Ok(([self.over_root_of(query, size)?, key, value], 1.0))
    }

    pub fn over_root_of(&mut self, x: ValueId, size: Dim) -> Result<ValueId> {
        let size = self.number(self.dtype(x), size)?;
        let root = self.unary(Unary::Sqrt, size)?;
        self.binary(Div, x, root)
    }

    /// A query that sees no key gives zeros.
    pub fn attend(&mut self, operands: [ValueId; 3], scoring: Scoring) -> Result<ValueId> {
        if scoring.cap != 0.0 {
            return self.attend_in_stages(operands, scoring, &mut |_, _, scores| Ok(scores));
        }
        let ([query, key, value], scale) = self.scoring_operands(operands, scoring.scale)?;
        let mut operands = vec![query, key, value];
        operands.extend(scoring.mask.map(|mask| self.attention_mask(mask, query, key)).transpose()?);
        let attention = Attention::new(scale as f32, scoring.causal, ZeroedRows::Masked);
        self.add(Op::Attention(attention), &operands)
    }

    /// Makes an additive mask fit the scores of `[B, S, H, D]` queries and keys.
    fn attention_mask(&mut self, mask: ValueId, query: ValueId, key: ValueId) -> Result<ValueId> {
        let ([batch, queries, heads, _], [_, keys, _, _]) = (self.image_sizes(query)?, self.image_sizes(key)?);
        let mask = self.raise_rank(mask, 4)?;
        let own = self.shape(mask);
        let sizes =
            own.iter().zip([batch, heads, queries, keys]).map(|(&own, full)| if own == Dim::ONE { own } else { full });
        let sizes: Vec<Dim> = sizes.collect();
        own.iter().zip(&sizes).for_each(|(&own, &full)| self.graph.dims.expect_equal(own, full));
        self.expand(mask, sizes)
    }

    /// [`Builder::attend`], with the scores held whole and shown to `visit` after each stage.
    pub fn attend_in_stages(&mut self, operands: [ValueId; 3], scoring: Scoring, visit: Visitor) -> Result<ValueId> {
        let ([query, key, value], scale) = self.scoring_operands(operands, scoring.scale)?;
        let (rows, columns) = (self.heads_first(query)?, self.transpose(key, &[0, 2, 3, 1])?);
        let scores = self.matmul(rows, columns)?;
        let scores = self.affine(scores, scale, 0.0)?;
        let mut scores = visit(self, Stage::Scaled, scores)?;
        if scoring.cap != 0.0 {
            let scaled = self.affine(scores, 1.0 / scoring.cap, 0.0)?;
            let squashed = self.unary(Unary::Tanh, scaled)?;
            scores = self.affine(squashed, scoring.cap, 0.0)?;
        }
        let (scores, start) = (visit(self, Stage::Capped, scores)?, self.scalar(DType::I64, 0.0)?);
        let reach = Reach { before: None, after: scoring.causal.then_some(0) };
        let mask = self.with_reach(scoring.mask, [query, key], start, reach)?;
        let scores = mask.map_or(Ok(scores), |mask| self.binary(Add, scores, mask))?;
        let scores = visit(self, Stage::Masked, scores)?;
        let mut weights = self.softmax(scores, 3)?;
        if mask.is_some() {
            let (peaks, zero) =
                (self.reduce(ReduceKind::Max, scores, &[3], true)?, self.scalar(self.dtype(query), 0.0)?);
            let blind = self.binary_with(Equal, peaks, f64::NEG_INFINITY)?;
            weights = self.select(blind, zero, weights)?;
        }
        let (weights, value) = (visit(self, Stage::Weights, weights)?, self.heads_first(value)?);
        let result = self.matmul(weights, value)?;
        self.heads_first(result)
    }

    /// Rotates the first `2 * half` elements of every head, in pairs, by angles whose cosines and sines are
    /// `[B or 1, S, half]`. A pair is two neighbours if `interleaved`, and otherwise `half` apart.
    pub fn rotate_pairs(&mut self, x: ValueId, angles: [ValueId; 2], interleaved: bool) -> Result<ValueId> {
        ensure!(angles.iter().all(|&table| self.rank(table) == 3), Model, "expected cosines and sines of rank 3");
        let (sizes, half) = (self.image_sizes(x)?, self.shape(angles[0])[2]);
        let (cosines, sines) = (self.unsqueeze(angles[0], &[2])?, self.unsqueeze(angles[1], &[2])?);
        let turned = self.graph.dims.mul(half, Dim::Fixed(2));
        let mut part = |start, step, length| {
            let ranges = sizes[..3].iter().map(|&size| Range::all(size)).chain([Range { start, step, length }]);
            self.take_ranges(x, ranges.collect())
        };
        let (step, partner) = if interleaved { (2, Dim::ONE) } else { (1, half) };
        let (real, imaginary) = (part(Dim::ZERO, step, half)?, part(partner, step, half)?);
        let mut halves = Vec::new();
        for (along, function, across) in [(real, Sub, imaginary), (imaginary, Add, real)] {
            let (along, across) = (self.binary(Mul, along, cosines)?, self.binary(Mul, across, sines)?);
            let turned = self.binary(function, along, across)?;
            halves.push(self.unsqueeze(turned, &[if interleaved { 4 } else { 3 }])?);
        }
        let pairs = self.concat(&halves, if interleaved { 4 } else { 3 })?;
        let (rotated, spare) = (self.flatten(pairs, 3, 5)?, self.graph.dims.sub(sizes[3], turned));
        let rest = self.take_range(x, 3, turned, spare)?;
        self.concat(&[rotated, rest], 3)
    }
}
