//! Which weights suit digits, and at what scales.
//!
//! Folded norms leave channels of very different sizes. So each column is scaled by its largest weight, and then each step of
//! the depth by a power of two. Weights that are small even then are also kept whole, for the rows in doubt.
//!
//! A column that passes over many inputs is *plain*, and summed in f32: large inputs there would drown those that it reads.

use crate::ops::guard::DEAD;

/// Below this share of its scale a weight's digits have under 16 bits of it.
const SMALL: f32 = 1.0 / 128.0;

/// How many of a column's weights may lie below such a share of their scale: so many, and one more in so many. Chance explains that.
const FAINT: [(f32, [usize; 2]); 2] = [(SMALL / 16.0, [2, 16]), (SMALL / 256.0, [4, usize::MAX])];

/// The least scales of a column and of a step of depth, which keep their inverses finite.
const LEAST_SCALES: [f32; 2] = [1e-30, 1.0 / (1u64 << 60) as f32];

/// Weights as they are stored, a line for each column or for each step of depth.
pub(super) struct Stored<'a> {
    pub values: &'a [f32],
    pub depth: usize,
    pub columns: usize,
    pub are_columns: bool,
}

impl Stored<'_> {
    /// Turns a pair for the depth and the columns into one for the lines and the places within them, or back.
    fn turn<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        if self.are_columns { [second, first] } else { [first, second] }
    }

    /// Along the depth and the columns.
    pub fn strides(&self) -> [usize; 2] {
        if self.are_columns { [1, self.depth] } else { [self.columns, 1] }
    }

    /// The largest size in each step of depth and in each column, once the weights are multiplied by such factors.
    fn peaks(&self, factors: [&[f32]; 2]) -> [Vec<f32>; 2] {
        let [by_line, by_place] = self.turn(factors);
        let (mut of_lines, mut of_places) = (Vec::new(), vec![0; by_place.len()]);
        for (line, factor) in self.values.chunks_exact(by_place.len()).zip(by_line) {
            // The bits of sizes are in their order, with NaN above all.
            let sizes = line.iter().zip(by_place).map(|(weight, own)| (weight * factor * own).abs().to_bits() as i32);
            of_lines.push(sizes.zip(&mut of_places).fold(0, |most, (size, peak)| {
                *peak = size.max(*peak);
                size.max(most)
            }));
        }
        self.turn([of_lines, of_places])
            .map(|peaks| peaks.into_iter().map(|bits| f32::from_bits(bits as u32)).collect())
    }

    /// The step of depth, the column and the value of each weight that is small under such factors, unless over a quarter are.
    fn small(&self, factors: [&[f32]; 2]) -> Option<Vec<([u32; 2], f32)>> {
        let ([by_line, by_place], mut found) = (self.turn(factors), Vec::new());
        for (index, (line, factor)) in self.values.chunks_exact(by_place.len()).zip(by_line).enumerate() {
            for (run, (weights, factors)) in line.chunks(32).zip(by_place.chunks(32)).enumerate() {
                let are_small = weights.iter().zip(factors).map(|(weight, own)| (weight * factor * own).abs() < SMALL);
                let mut marks = are_small.enumerate().fold(0u32, |marks, (bit, is)| marks | u32::from(is) << bit);
                while marks != 0 {
                    let place = run * 32 + marks.trailing_zeros() as usize;
                    found.push((self.turn([index as u32, place as u32]), line[place]));
                    marks &= marks - 1;
                }
            }
            (found.len() <= self.values.len() / 4).then_some(())?;
        }
        Some(found)
    }
}

/// What is known of the weights before any memory is taken for them.
pub(super) struct Survey {
    /// By step of depth and by column.
    pub scales: [Vec<f32>; 2],
    pub small: Vec<([u32; 2], f32)>,
    /// Whether a step of depth has weights of the usual size in most columns.
    pub is_usual: Vec<bool>,
    pub plain: Vec<usize>,
}

impl Survey {
    /// `None` if too many weights are small, or too many columns plain.
    pub fn of(weights: &Stored) -> Option<Self> {
        let inverse = |scales: &[f32]| Vec::from_iter(scales.iter().map(|scale| scale.recip()));
        let ones = [weights.depth, weights.columns].map(|count| vec![1.0; count]);
        let [_, mut by_column] = weights.peaks([&ones[0], &ones[1]]);
        by_column.iter().all(|&peak| peak < 1e12).then_some(())?;
        let least_live = DEAD * by_column.iter().copied().fold(0.0, f32::max);
        by_column.iter_mut().for_each(|peak| *peak = peak.max(LEAST_SCALES[0]));
        let [mut by_depth, _] = weights.peaks([&ones[0], &inverse(&by_column)]);
        let power_above = |size: f32| f32::from_bits((size.to_bits() + 0x7f_ffff) & 0x7f80_0000);
        by_depth.iter_mut().for_each(|peak| *peak = power_above(peak.clamp(LEAST_SCALES[1], 1.0)));
        let small = weights.small([&inverse(&by_depth), &inverse(&by_column)])?;

        let live = small.iter().map(|&(place, weight)| (place.map(|index| index as usize), weight));
        let live = live.filter(|&([_, column], _)| by_column[column] > least_live);
        let (mut counts, live_columns) =
            (vec![0; weights.depth], by_column.iter().filter(|&&own| own > least_live).count());
        live.clone().for_each(|([k, _], _)| counts[k] += 1);
        let is_usual = Vec::from_iter(counts.into_iter().map(|count| 2 * count <= live_columns));
        let mut faint = vec![[0; FAINT.len()]; weights.columns];
        for ([k, column], weight) in live.filter(|&([k, _], _)| is_usual[k]) {
            let share = weight.abs() / by_column[column] / by_depth[k];
            faint[column].iter_mut().zip(FAINT).for_each(|(count, (limit, _))| *count += usize::from(share < limit));
        }
        let usual = is_usual.iter().filter(|&&is| is).count();
        let is_plain = |&column: &usize| {
            faint[column].iter().zip(FAINT).any(|(&count, (_, [most, each]))| count > most + usual / each)
        };
        let plain = Vec::from_iter((0..weights.columns).filter(is_plain));
        let suits = 2 * usual >= weights.depth && 8 * plain.len() <= weights.columns;
        suits.then_some(Self { scales: [by_depth, by_column], small, is_usual, plain })
    }
}
