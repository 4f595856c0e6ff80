//! Reads the lines of a page.

use std::path::Path;

use scull::hosting::{ensure, error};
use scull::{Model, Options, Reduction, Result};
use unicode_bidi::ParagraphBidiInfo;

use crate::geometry::Quad;
use crate::package::{Order, Package};
use crate::picture::{Placed, quads_input, size_input, widths_input};

/// PaddleOCR's. A line is padded to the widest of its batch, and that moves spaces in one line of 25 under PP-OCRv4. So a
/// page's lines are batched just as there, and never with another page's.
const BATCH: usize = 6;
const MOST_WIDTH: usize = 3200;

pub(crate) struct Recogniser {
    model: Model,
    height: usize,
    least_width: usize,
    /// By class, after the blank.
    alphabet: Vec<String>,
    is_right_to_left: bool,
}

/// Blanks around a character or after the last are none of the alphabet.
fn lines_of(text: &str) -> Vec<String> {
    let character = |line: &str| if line.trim_ascii().is_empty() { " " } else { line.trim_ascii() }.into();
    text.trim_start_matches('\u{feff}').trim_ascii_end().lines().map(character).collect()
}

fn aspect(quad: &Quad) -> f64 {
    quad.size()[0] as f64 / quad.size()[1] as f64
}

impl Recogniser {
    pub fn load(model: &Path, alphabet: Option<&Path>, options: &Options) -> Result<Self> {
        let package = Package::open("the recogniser", model, Some("CTCLabelDecode"))?;
        let read = |path: &Path| {
            std::fs::read_to_string(path).map_err(|cause| error!(Option, "cannot read {}: {cause}", path.display()))
        };
        let given = alphabet.map(read).transpose()?;
        let [_, height, least_width] =
            package.step(|step| &step.rec_resize_img).map_or([3, 48, 320], |it| it.image_shape);
        let preparation = package.ordered(Order::Bgr).normalize(&[127.5], &[127.5]).crop_and_pad().size_per_run();
        let model = package.load(options.clone().reduce(0, Reduction::ArgMax(-1)), preparation)?;
        let (label, described) = (package.label, package.described.unwrap_or_default());
        let is_sequence = model.outputs()[0].shape.len() == 2 && model.inputs().len() == 4;
        ensure!(is_sequence, Model, "{label}: it does not make scores for each position of a line");
        let own = || described.post_process.character_dict.or(model.metadata().get("character").map(|it| lines_of(it)));
        let missing = || error!(Model, "{label}: no inference.yml or metadata lists its characters: give its alphabet");
        let mut alphabet = given.as_deref().map(lines_of).or_else(own).ok_or_else(missing)?;
        // A wrong alphabet would give wrong text. The classes are the blank, the characters and perhaps a space.
        if let Some(classes) = model.unreduced_outputs()[0].shape[2] {
            let (count, has_space) = (alphabet.len(), classes == alphabet.len() + 2);
            let expected = classes.saturating_sub(2);
            ensure!(
                has_space || classes == count + 1,
                Model,
                "{label}: it has {expected} characters, and its alphabet {count}"
            );
        }
        alphabet.push(" ".into());
        Ok(Self {
            model,
            height,
            least_width,
            alphabet,
            is_right_to_left: described.global.model_name.starts_with("arabic"),
        })
    }

    /// The columns that a line fills, and those that it is padded to at least.
    fn widths(&self, quad: &Quad) -> (usize, usize) {
        let height = self.height as f64;
        let padded = ((height * aspect(quad).max(self.least_width as f64 / height)) as usize).min(MOST_WIDTH);
        (((height * aspect(quad)).ceil() as usize).min(padded), padded)
    }

    /// The text and the score of each line.
    pub fn read(&self, page: &Placed, lines: &[Quad]) -> Result<Vec<(String, f32)>> {
        let mut order = Vec::from_iter(0..lines.len());
        order.sort_by(|&a, &b| aspect(&lines[a]).total_cmp(&aspect(&lines[b])));
        let mut results = vec![Default::default(); lines.len()];
        for batch in order.chunks(BATCH) {
            let quads = Vec::from_iter(batch.iter().map(|&line| lines[line]));
            let (filled, padded): (Vec<_>, Vec<_>) = quads.iter().map(|quad| self.widths(quad)).unzip();
            let size = size_input([padded.into_iter().fold(1, usize::max), self.height])?;
            let outputs = page.run(&self.model, vec![quads_input(&quads)?, widths_input(filled.into_iter())?, size])?;
            let (classes, scores, length) =
                (outputs[0].as_slice::<i64>()?, outputs[1].to_f64(), outputs[0].shape()[1].max(1));
            for (&line, (classes, scores)) in batch.iter().zip(classes.chunks(length).zip(scores.chunks(length))) {
                results[line] = self.decode(classes, scores)?;
            }
        }
        Ok(results)
    }

    /// Greedy CTC: repeats are merged, and blanks dropped.
    fn decode(&self, classes: &[i64], scores: &[f64]) -> Result<(String, f32)> {
        let (mut text, mut sum, mut count) = (String::new(), 0.0, 0);
        for at in (0..classes.len()).filter(|&at| classes[at] != 0 && (at == 0 || classes[at - 1] != classes[at])) {
            let character = self.alphabet.get(classes[at] as usize - 1);
            text +=
                character.ok_or_else(|| error!(Model, "the alphabet lacks the recogniser's class {}", classes[at]))?;
            (sum, count) = (sum + scores[at], count + 1);
        }
        Ok((if self.is_right_to_left { in_logical_order(&text) } else { text }, (sum / f64::from(count.max(1))) as f32))
    }
}

/// A recogniser reads from the left whatever the script. The reordering for display undoes that.
fn in_logical_order(text: &str) -> String {
    if text.is_empty() { String::new() } else { ParagraphBidiInfo::new(text, None).reorder_line(0..text.len()).into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arabic_is_reversed_and_its_numbers_are_not() {
        assert_eq!(["\u{645}\u{627}\u{639} 2024", ""].map(in_logical_order), ["2024 \u{639}\u{627}\u{645}", ""]);
    }

    #[test]
    fn an_alphabet_from_any_editor_is_the_same() {
        assert_eq!(lines_of("\u{feff}a \r\n \r\n\u{3000}\r\n  \r\n\r\n"), ["a", " ", "\u{3000}"]);
    }
}
