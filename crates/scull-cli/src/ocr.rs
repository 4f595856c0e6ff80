//! `scull ocr`.

use std::collections::HashSet;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use scull::hosting::{ensure, error};
use scull::{Options, Result};
use scull_ocr::{LimitType, Models, Page, Pages, Reader, Settings, Source};

use crate::{RuntimeArgs, printable};

/// A shorter job shows no bar.
const PATIENCE: Duration = Duration::from_secs(1);
/// Between lines of progress, where standard error is no terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The bar's steps in a file.
const STEPS: f64 = 1000.0;

#[derive(Args)]
pub struct Ocr {
    /// JPEG, PNG, WebP, BMP, TIFF and PDF files, and folders of them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    models: OcrModels,
    /// Print one line of JSON for each page, with PaddleOCR's fields
    #[arg(long)]
    jsonl: bool,
    /// Write each page to this folder as NAME.boxes.png, with its boxes drawn
    #[arg(long, value_name = "DIR")]
    draw: Option<PathBuf>,
    /// Show no progress
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    runtime: RuntimeArgs,
    #[command(flatten, next_help_heading = "Thresholds and limits")]
    limits: Limits,
}

#[derive(Args)]
pub struct OcrModels {
    /// The detector: a file, a folder, hf://OWNER/REPO/PATH or the name of one of PaddleOCR's models
    #[arg(long, value_name = "MODEL", default_value = Models::DET)]
    det: PathBuf,
    /// The recogniser, likewise
    #[arg(long, value_name = "MODEL", default_value = Models::REC)]
    rec: PathBuf,
    /// The recogniser's characters, one on each line, if neither inference.yml nor its metadata has them
    #[arg(long, value_name = "FILE")]
    alphabet: Option<PathBuf>,
    /// Turn pages upright first, with PaddleOCR's model or this one
    #[arg(long, value_name = "MODEL", num_args = 0..=1, require_equals = true, default_missing_value = Models::PAGE_ORIENTATION)]
    page_orientation: Option<PathBuf>,
    /// Turn lines that are upside down, with PaddleOCR's model or this one
    #[arg(long, value_name = "MODEL", num_args = 0..=1, require_equals = true, default_missing_value = Models::LINE_ORIENTATION)]
    line_orientation: Option<PathBuf>,
}

impl From<OcrModels> for Models {
    fn from(OcrModels { det, rec, alphabet, page_orientation, line_orientation }: OcrModels) -> Self {
        Self { det, rec, alphabet, page_orientation, line_orientation }
    }
}

#[derive(Args)]
pub struct Limits {
    /// A side of the page as the detector sees it
    #[arg(long, alias = "text_det_limit_side_len", value_name = "PIXELS", default_value_t = Settings::default().text_det_limit_side_len)]
    text_det_limit_side_len: usize,
    /// min: the short side is at least that; max: the long side is at most that; resize_long: it is that
    #[arg(long, alias = "text_det_limit_type", value_name = "TYPE", default_value = "min")]
    text_det_limit_type: LimitType,
    /// The longest side that the detector sees at once
    #[arg(long, alias = "text_det_max_side_limit", value_name = "PIXELS", default_value_t = Settings::default().text_det_max_side_limit)]
    text_det_max_side_limit: usize,
    /// A pixel is text if its score is above this
    #[arg(long, alias = "text_det_thresh", value_name = "SCORE", default_value_t = Settings::default().text_det_thresh)]
    text_det_thresh: f32,
    /// A box is dropped if its mean score is below this
    #[arg(long, alias = "text_det_box_thresh", value_name = "SCORE", default_value_t = Settings::default().text_det_box_thresh)]
    text_det_box_thresh: f32,
    /// A box is widened by this times its area over its perimeter
    #[arg(long, alias = "text_det_unclip_ratio", value_name = "RATIO", default_value_t = Settings::default().text_det_unclip_ratio)]
    text_det_unclip_ratio: f64,
    /// A line is dropped if its score is below this
    #[arg(long, alias = "text_rec_score_thresh", value_name = "SCORE", default_value_t = Settings::default().text_rec_score_thresh)]
    text_rec_score_thresh: f32,
    /// The resolution at which a PDF is drawn
    #[arg(long, value_name = "DPI", default_value_t = Settings::default().pdf_dpi)]
    pdf_dpi: f32,
    /// A picture with more is refused before it is decoded
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_pixels)]
    max_pixels: usize,
}

impl Limits {
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.text_det_limit_side_len = self.text_det_limit_side_len;
        settings.text_det_limit_type = self.text_det_limit_type;
        settings.text_det_max_side_limit = self.text_det_max_side_limit;
        settings.text_det_thresh = self.text_det_thresh;
        settings.text_det_box_thresh = self.text_det_box_thresh;
        settings.text_det_unclip_ratio = self.text_det_unclip_ratio;
        settings.text_rec_score_thresh = self.text_rec_score_thresh;
        (settings.pdf_dpi, settings.max_pixels) = (self.pdf_dpi, self.max_pixels);
        settings
    }
}

impl Ocr {
    pub fn execute(self) -> Result<()> {
        let Self { paths, models, jsonl, draw, quiet, runtime, limits } = self;
        let mut settings = limits.settings();
        settings.keep_pictures = draw.is_some();
        settings.check()?;
        let mut drawings = draw.map(Drawings::new).transpose()?;
        let reader = Reader::new(&models.into(), &runtime.applied_to(Options::new()))?;
        let mut pages = reader.read(paths.into_iter().map(Source::Path).collect(), &settings)?;
        let (mut progress, mut failures) = (Progress::new(&pages, quiet), 0);
        while let Some(page) = pages.next() {
            let printed = progress.bar.suspend(|| match &page {
                Ok(page) if jsonl => writeln!(std::io::stdout(), "{}", serde_json::to_string(page)?),
                Ok(page) => print_text(page, pages.file_count() > 1 || pages.files_done() < 1.0 || progress.pages > 0),
                Err(error) => writeln!(std::io::stderr(), "error: {error}").or(Ok(())),
            });
            match printed {
                // A reader that has seen enough, such as `head`, is no failure.
                Err(cause) if cause.kind() == ErrorKind::BrokenPipe => break,
                printed => printed.map_err(|cause| error!(Option, "cannot print: {cause}"))?,
            }
            failures += usize::from(page.is_err());
            drawings.iter_mut().zip(&page).try_for_each(|(drawings, page)| drawings.add(page))?;
            progress.advance(&pages, page.is_ok());
        }
        progress.bar.finish_and_clear();
        ensure!(failures == 0, Input, "{failures} could not be read, beside {} pages that were", progress.pages);
        Ok(())
    }
}

fn print_text(page: &Page, has_heading: bool) -> std::io::Result<()> {
    let mut text = String::new();
    if has_heading {
        let number = page.page_index.map_or(String::new(), |index| format!(", page {}", index + 1));
        text = format!("==> {}{number} <==\n", printable(page.input_path.as_deref().unwrap_or_default()));
    }
    text.extend(page.text().lines().map(|line| printable(line) + "\n"));
    std::io::stdout().write_all(text.as_bytes())
}

struct Drawings {
    folder: PathBuf,
    /// In lower case, since some file systems do not tell cases apart.
    taken: HashSet<String>,
}

impl Drawings {
    fn new(folder: PathBuf) -> Result<Self> {
        std::fs::create_dir_all(&folder)
            .map_err(|cause| error!(Option, "cannot create {}: {cause}", folder.display()))?;
        Ok(Self { folder, taken: HashSet::new() })
    }

    /// Files of one name in different folders are numbered.
    fn add(&mut self, page: &Page) -> Result<()> {
        let Some(picture) = &page.picture else { return Ok(()) };
        let stem = Path::new(page.input_path.as_deref().unwrap_or_default()).file_stem().unwrap_or_default().display();
        let stem = page.page_index.map_or(stem.to_string(), |index| format!("{stem}.page{}", index + 1));
        let mut names = (1..).map(|count| if count == 1 { stem.clone() } else { format!("{stem}-{count}") });
        let name = names.find(|name| self.taken.insert(name.to_lowercase())).unwrap_or_default();
        let file = picture.png_with_outlines(&Vec::from_iter(page.lines.iter().map(|line| line.polygon)))?;
        let path = self.folder.join(name + ".boxes.png");
        std::fs::write(&path, file).map_err(|cause| error!(Option, "cannot write {}: {cause}", path.display()))
    }
}

struct Progress {
    bar: ProgressBar,
    is_quiet: bool,
    pages: usize,
    start: Instant,
    logged: Instant,
}

impl Progress {
    fn new(pages: &Pages, is_quiet: bool) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is valid");
        let bar =
            if is_quiet { ProgressBar::hidden() } else { ProgressBar::new((pages.file_count() as f64 * STEPS) as u64) };
        Self { bar: bar.with_style(style), is_quiet, pages: 0, start: Instant::now(), logged: Instant::now() }
    }

    fn advance(&mut self, pages: &Pages, is_read: bool) {
        self.pages += usize::from(is_read);
        let (elapsed, done, all) = (self.start.elapsed(), pages.files_done(), pages.file_count());
        if self.is_quiet || elapsed < PATIENCE {
            return;
        }
        let left = HumanDuration(elapsed.mul_f64((all as f64 - done) / done));
        let (count, rate) = (self.pages, self.pages as f64 / elapsed.as_secs_f64());
        let message = format!("{} of {all} files, {count} pages, {rate:.1} a second, {left} left", done.floor());
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            _ = writeln!(std::io::stderr(), "{message}");
        }
        self.bar.set_message(message);
        self.bar.set_position((done * STEPS) as u64);
    }
}
