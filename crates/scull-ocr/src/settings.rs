//! Which models read, and with what thresholds and limits.

use std::path::PathBuf;
use std::str::FromStr;

use scull::hosting::{ensure, error};
use scull::{Error, Result};

/// Each model is a file, a folder, `hf://OWNER/REPO/PATH`, or the name of one of PaddleOCR's own.
#[derive(Clone, Debug)]
pub struct Models {
    /// Finds the lines.
    pub det: PathBuf,
    /// Reads them.
    pub rec: PathBuf,
    /// The recogniser's characters, one on each line, in place of those that come with it.
    pub alphabet: Option<PathBuf>,
    /// Turns pages upright, such as [`Models::PAGE_ORIENTATION`].
    pub page_orientation: Option<PathBuf>,
    /// Turns lines that are upside down, such as [`Models::LINE_ORIENTATION`].
    pub line_orientation: Option<PathBuf>,
}

impl Models {
    /// The default detector.
    pub const DET: &str = "PP-OCRv6_small_det";
    /// The default recogniser.
    pub const REC: &str = "PP-OCRv6_small_rec";
    /// PaddleOCR's model for the orientation of pages.
    pub const PAGE_ORIENTATION: &str = "PP-LCNet_x1_0_doc_ori";
    /// PaddleOCR's model for the orientation of lines.
    pub const LINE_ORIENTATION: &str = "PP-LCNet_x1_0_textline_ori";
}

impl Default for Models {
    fn default() -> Self {
        Self {
            det: Self::DET.into(),
            rec: Self::REC.into(),
            alphabet: None,
            page_orientation: None,
            line_orientation: None,
        }
    }
}

/// What [`Settings::text_det_limit_side_len`] means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitType {
    /// `min`: a page whose short side is less is enlarged.
    Min,
    /// `max`: a page whose long side is more is reduced.
    Max,
    /// `resize_long`: the long side becomes that.
    ResizeLong,
}

impl FromStr for LimitType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "min" => Ok(Self::Min),
            "max" => Ok(Self::Max),
            "resize_long" => Ok(Self::ResizeLong),
            _ => Err(error!(Option, "text_det_limit_type must be min, max or resize_long, found '{text}'")),
        }
    }
}

/// Those that begin with `text_` have the names and defaults of PaddleOCR's pipeline.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// A side of the page as the detector sees it. The default is 64.
    pub text_det_limit_side_len: usize,
    /// Which side. The default is `Min`.
    pub text_det_limit_type: LimitType,
    /// The longest side that the detector sees at once. The default is 4000.
    pub text_det_max_side_limit: usize,
    /// A pixel is text if its score is above this. The default is 0.3.
    pub text_det_thresh: f32,
    /// A box is dropped if its mean score is below this. The default is 0.6.
    pub text_det_box_thresh: f32,
    /// A box is widened by this times its area over its perimeter. The default is 1.5.
    pub text_det_unclip_ratio: f64,
    /// A line is dropped if its score is below this. The default is 0.
    pub text_rec_score_thresh: f32,
    /// The resolution at which a PDF is drawn. The default is 144, as in PaddleOCR.
    pub pdf_dpi: f32,
    /// A picture with more is refused before it is decoded. The default is 180 million.
    pub max_pixels: usize,
    /// Whether each [`Page`](crate::Page) comes with its picture. The default is false.
    pub keep_pictures: bool,
    /// Whether [`Models::page_orientation`] is used, if it was loaded. The default is true.
    pub turn_pages: bool,
    /// The same for [`Models::line_orientation`].
    pub turn_lines: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            text_det_limit_side_len: 64,
            text_det_limit_type: LimitType::Min,
            text_det_max_side_limit: 4000,
            text_det_thresh: 0.3,
            text_det_box_thresh: 0.6,
            text_det_unclip_ratio: 1.5,
            text_rec_score_thresh: 0.0,
            pdf_dpi: 144.0,
            max_pixels: 180_000_000,
            keep_pictures: false,
            turn_pages: true,
            turn_lines: true,
        }
    }
}

impl Settings {
    /// Fails if a setting is out of its range.
    pub fn check(&self) -> Result<()> {
        for (name, value, least, most) in [
            ("text_det_limit_side_len", self.text_det_limit_side_len as f64, 1.0, 16_000.0),
            ("text_det_max_side_limit", self.text_det_max_side_limit as f64, 32.0, 16_000.0),
            ("text_det_thresh", self.text_det_thresh.into(), 0.0, 1.0),
            ("text_det_box_thresh", self.text_det_box_thresh.into(), 0.0, 1.0),
            ("text_det_unclip_ratio", self.text_det_unclip_ratio, 0.0, 20.0),
            ("text_rec_score_thresh", self.text_rec_score_thresh.into(), 0.0, 1.0),
            ("pdf_dpi", self.pdf_dpi.into(), 10.0, 2400.0),
            ("max_pixels", self.max_pixels as f64, 1.0, 700e6),
        ] {
            let found = value as f32;
            ensure!((least..=most).contains(&value), Option, "{name} must be from {least} to {most}, found {found}");
        }
        Ok(())
    }
}
