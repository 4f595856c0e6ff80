//! What was read on a page.

use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::Picture;

/// One page. As JSON it has PaddleOCR's fields: `input_path`, `page_index`, `rec_texts`, `rec_scores`, `rec_polys`,
/// `rec_boxes`, `textline_orientation_angles`, and `doc_preprocessor_res` if pages are turned.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// `None` for bytes and pixels.
    pub input_path: Option<String>,
    /// From 0, in a PDF or a TIFF file of several pages.
    pub page_index: Option<usize>,
    /// Its width and height in pixels, before it was turned.
    pub size: [usize; 2],
    /// The degrees by which it was turned anticlockwise, if there is a model for that. Polygons lie on the turned page.
    pub angle: Option<usize>,
    /// In reading order.
    pub lines: Vec<Line>,
    /// As it was read, under [`Settings::keep_pictures`](crate::Settings::keep_pictures).
    pub picture: Option<Picture>,
    /// Where its time went.
    pub times: Times,
}

/// One line, or a part of one that stands apart.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Line {
    /// It may be empty.
    pub text: String,
    /// The mean probability of its characters.
    pub score: f32,
    /// The `x, y` of its top left, top right, bottom right and bottom left.
    pub polygon: [[i32; 2]; 4],
    /// `None` without a model for that.
    pub is_upside_down: Option<bool>,
}

/// The time in each stage, without the waits for a turn.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Times {
    /// From the file's bytes to pixels.
    pub decoding: Duration,
    /// The copy to a GPU.
    pub upload: Duration,
    /// Of the page and of its lines.
    pub orientation: Duration,
    /// The detector.
    pub detection: Duration,
    /// From its map to polygons.
    pub boxes: Duration,
    /// The recogniser.
    pub recognition: Duration,
}

impl Page {
    /// Its lines that are not empty, with a line feed between them.
    pub fn text(&self) -> String {
        Vec::from_iter(self.lines.iter().map(|line| &*line.text).filter(|text| !text.is_empty())).join("\n")
    }
}

impl Line {
    /// The left, top, right and bottom of its polygon.
    pub fn bounds(&self) -> [i32; 4] {
        let [xs, ys] = [0, 1].map(|axis| self.polygon.map(|point| point[axis]));
        let [least, most] =
            [i32::min, i32::max].map(|pick| move |values: [i32; 4]| values.into_iter().fold(values[0], pick));
        [least(xs), least(ys), most(xs), most(ys)]
    }
}

#[derive(Serialize)]
struct Record<'a> {
    input_path: &'a Option<String>,
    page_index: Option<usize>,
    rec_texts: Vec<&'a str>,
    rec_scores: Vec<f64>,
    rec_polys: Vec<[[i32; 2]; 4]>,
    rec_boxes: Vec<[i32; 4]>,
    textline_orientation_angles: Vec<i8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    doc_preprocessor_res: Option<Turned>,
}

#[derive(Serialize)]
struct Turned {
    angle: usize,
}

impl Serialize for Page {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let lines = || self.lines.iter();
        let record = Record {
            input_path: &self.input_path,
            page_index: self.page_index,
            rec_texts: lines().map(|line| &*line.text).collect(),
            rec_scores: lines().map(|line| line.score.into()).collect(),
            rec_polys: lines().map(|line| line.polygon).collect(),
            rec_boxes: lines().map(Line::bounds).collect(),
            textline_orientation_angles: lines().map(|line| line.is_upside_down.map_or(-1, i8::from)).collect(),
            doc_preprocessor_res: self.angle.map(|angle| Turned { angle }),
        };
        record.serialize(serializer)
    }
}
