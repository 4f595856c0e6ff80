//! Tells by how much a page or a line is turned.

use std::path::Path;

use scull::hosting::{ensure, error};
use scull::{Model, Options, Reduction, Result};

use crate::geometry::Quad;
use crate::package::{Order, Package};
use crate::picture::{Placed, quads_input, widths_input};

const BATCH: usize = 32;
/// The width and the height of PP-OCRv2's classifier of lines, which PaddleOCR 2 and RapidOCR use, and its threshold.
const PADDED: [usize; 2] = [192, 48];
const PADDED_THRESHOLD: f64 = 0.9;

pub(crate) struct Classifier {
    model: Model,
    /// By class: the quarter turns, anticlockwise, that put it upright.
    turns: Vec<usize>,
    /// The share of a page's shorter side that it sees.
    share: f32,
    is_padded: bool,
}

impl Classifier {
    pub fn of_pages(model: &Path, options: &Options) -> Result<Self> {
        let package = Package::open("the page classifier", model, None)?;
        let shorter = package.step(|step| &step.resize_image).and_then(|resize| resize.resize_short).unwrap_or(256);
        let side = package.step(|step| &step.crop_image).map_or(224, |crop| crop.size);
        let preparation = package.normalized(Order::Rgb)?.crop().size(side, side);
        let model = package.load(options.clone().reduce(0, Reduction::ArgMax(-1)), preparation)?;
        Ok(Self { share: side as f32 / shorter.max(side) as f32, ..Self::new(&package, model, &[0, 1, 2, 3])? })
    }

    pub fn of_lines(model: &Path, options: &Options) -> Result<Self> {
        let package = Package::open("the line classifier", model, None)?;
        let options = options.clone().reduce(0, Reduction::ArgMax(-1));
        let [width, height] =
            package.step(|step| &step.resize_image).and_then(|resize| resize.size).unwrap_or([160, 80]);
        let newer = package.load(options.clone(), package.normalized(Order::Rgb)?.crop().size(height, width))?;
        // Without a description, the newer models are known by their fixed size.
        if package.described.is_some() || newer.unprepared_inputs()[0].shape.iter().skip(1).all(Option::is_some) {
            return Self::new(&package, newer, &[0, 2]);
        }
        let preparation = package.ordered(Order::Bgr).normalize(&[127.5], &[127.5]).crop_and_pad();
        let model = package.load(options, preparation.size(PADDED[1], PADDED[0]))?;
        Ok(Self { is_padded: true, ..Self::new(&package, model, &[0, 2])? })
    }

    fn new(package: &Package, model: Model, usual: &[usize]) -> Result<Self> {
        let labels = package.described.iter().find_map(|it| it.post_process.top_k.as_ref()?.label_list.as_ref());
        let turn = |label: &String| {
            let found = ["0", "90", "180", "270"].iter().position(|&angle| angle == label.trim_end_matches("_degree"));
            found.ok_or_else(|| error!(Model, "{}: its label '{label}' is no angle", package.label))
        };
        let turns = labels.map_or(Ok(usual.to_vec()), |labels| labels.iter().map(turn).collect())?;
        let has_classes = matches!(model.unreduced_outputs()[0].shape[..], [_, Some(count)] if count == usual.len());
        ensure!(
            has_classes && turns.len() == usual.len(),
            Model,
            "{}: it does not tell {} angles",
            package.label,
            usual.len()
        );
        Ok(Self { model, turns, share: 1.0, is_padded: false })
    }

    pub fn page_turns(&self, page: &Placed) -> Result<usize> {
        let [width, height] = page.picture.size().map(|side| side as f32);
        let side = (width.min(height) * self.share).ceil();
        let middle = Quad::upright(((width - side) / 2.0).floor(), ((height - side) / 2.0).floor(), side, side);
        Ok(self.turns(page, &[middle])?[0])
    }

    pub fn turns(&self, page: &Placed, quads: &[Quad]) -> Result<Vec<usize>> {
        let mut turns = Vec::new();
        for batch in quads.chunks(BATCH) {
            let mut inputs = vec![quads_input(batch)?];
            if self.is_padded {
                inputs.push(widths_input(
                    batch.iter().map(|quad| (PADDED[1] * quad.size()[0]).div_ceil(quad.size()[1])),
                )?);
            }
            let outputs = page.run(&self.model, inputs)?;
            let classes = outputs[0].as_slice::<i64>()?.iter().zip(outputs[1].to_f64());
            let is_sure = |score| !self.is_padded || score > PADDED_THRESHOLD;
            turns.extend(classes.map(|(&class, score)| if is_sure(score) { self.turns[class as usize] } else { 0 }));
        }
        Ok(turns)
    }
}
