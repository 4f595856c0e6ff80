//! From what a user names to the pictures of its pages.

mod fax;
mod pdf;
mod raster;
mod tiff;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use image::ImageFormat;
use scull::hosting::{bail, ensure, error, poll};
use scull::{Error, Result, Tensor, TensorPool};
use walkdir::WalkDir;

use crate::gate::{Gate, Permit};
use crate::{Picture, Settings};

/// A file is read whole, and refused if it is larger than this.
pub const MAX_FILE_BYTES: u64 = 2 << 30;
const MAX_SIDE: usize = 500_000;
/// What counts in a folder. The last kinds cannot be read, and are reported rather than passed over.
const ENDINGS: [&str; 17] = [
    "bmp", "dib", "jfif", "jpe", "jpeg", "jpg", "pdf", "png", "tif", "tiff", "webp", "avif", "gif", "heic", "heif",
    "jp2", "jxl",
];

/// Something to read.
#[derive(Clone, Debug)]
pub enum Source {
    /// A JPEG, PNG, WebP, BMP, TIFF or PDF file, whatever its name, or a folder. Of a folder and those inside it, the files
    /// with such endings are read, in the order of their names. Hidden ones are not.
    Path(PathBuf),
    /// The bytes of such a file.
    Bytes(Bytes),
    /// u8 or u16, `[height, width]` or `[height, width, channels]`: grey or RGB, and then perhaps alpha.
    Pixels(Tensor),
}

/// One file, or why it could not be listed.
pub(crate) struct Entry {
    pub label: String,
    pub source: Result<Source>,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Input, "{}", cause.to_string().trim())
}

/// Fails only if it is interrupted.
pub(crate) fn list(sources: Vec<Source>) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for (index, source) in sources.into_iter().enumerate() {
        match source {
            Source::Path(path) if path.is_dir() => list_folder(&path, &mut entries)?,
            Source::Path(ref path) => entries.push(Entry { label: path.display().to_string(), source: Ok(source) }),
            _ => entries.push(Entry { label: format!("input {index}"), source: Ok(source) }),
        }
    }
    Ok(entries)
}

fn list_folder(folder: &Path, entries: &mut Vec<Entry>) -> Result<()> {
    let (before, walk) = (entries.len(), WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter());
    let is_page =
        |path: &Path| path.extension().is_some_and(|it| ENDINGS.iter().any(|ending| it.eq_ignore_ascii_case(ending)));
    for found in walk.filter_entry(|it| it.depth() == 0 || !it.file_name().as_encoded_bytes().starts_with(b".")) {
        poll()?;
        let (path, source) = match &found {
            Ok(file) if file.file_type().is_file() && is_page(file.path()) => {
                (file.path(), Ok(Source::Path(file.path().into())))
            }
            Ok(_) => continue,
            Err(cause) => (cause.path().unwrap_or(folder), Err(cause.io_error().map_or(damaged(cause), damaged))),
        };
        entries.push(Entry { label: path.display().to_string(), source });
    }
    if entries.len() == before {
        entries
            .push(Entry { label: folder.display().to_string(), source: Err(damaged("it holds no pictures or PDFs")) });
    }
    Ok(())
}

/// A file that is open, with none of its pages decoded.
pub(crate) struct Document {
    pub path: Option<String>,
    label: String,
    content: Content,
}

enum Content {
    Jpeg(Bytes),
    Raster(Bytes, ImageFormat),
    Tiff(tiff::Tiff),
    Pdf(Box<hayro::hayro_syntax::Pdf>),
    Pixels(Tensor),
}

fn read_file(path: &Path) -> Result<Bytes> {
    let (file, mut bytes) = (File::open(path).map_err(damaged)?, Vec::new());
    let length = file.metadata().map_err(damaged)?.len();
    if length <= MAX_FILE_BYTES {
        bytes.reserve_exact(length as usize + 1);
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(damaged)?;
    }
    ensure!(length.max(bytes.len() as u64) <= MAX_FILE_BYTES, Input, "it has more than {MAX_FILE_BYTES} bytes");
    Ok(bytes.into())
}

impl Content {
    fn of(bytes: Bytes, settings: &Settings) -> Result<Self> {
        let is_pdf = bytes[..bytes.len().min(1024)].windows(5).any(|start| start == b"%PDF-");
        Ok(match image::guess_format(&bytes).ok() {
            _ if [b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"].iter().any(|start| bytes.starts_with(*start)) => {
                Self::Tiff(tiff::Tiff::open(bytes)?)
            }
            Some(ImageFormat::Jpeg) => Self::Jpeg(bytes),
            Some(format @ (ImageFormat::Png | ImageFormat::WebP | ImageFormat::Bmp)) => Self::Raster(bytes, format),
            _ if is_pdf => Self::Pdf(pdf::open(bytes, settings)?.into()),
            _ if bytes.is_empty() => bail!(Input, "it is empty"),
            _ => bail!(Input, "it is no JPEG, PNG, WebP, BMP, TIFF or PDF file"),
        })
    }
}

impl Document {
    pub fn open(source: Source, label: &str, settings: &Settings) -> Result<Self> {
        let (path, content) = match source {
            Source::Path(path) => (Some(label.into()), Content::of(read_file(&path)?, settings)?),
            Source::Bytes(bytes) => (None, Content::of(bytes, settings)?),
            Source::Pixels(pixels) => (None, Content::Pixels(pixels)),
        };
        let document = Self { path, label: label.into(), content };
        ensure!(document.page_count() > 0, Input, "it has no pages");
        Ok(document)
    }

    pub fn page_count(&self) -> usize {
        match &self.content {
            Content::Tiff(tiff) => tiff.page_count(),
            Content::Pdf(pdf) => pdf.pages().len(),
            _ => 1,
        }
    }

    pub fn page_index(&self, index: usize) -> Option<usize> {
        (matches!(self.content, Content::Pdf(_)) || self.page_count() > 1).then_some(index)
    }

    /// For a message.
    pub fn place(&self, index: usize) -> String {
        self.page_index(index).map_or(self.label.clone(), |index| format!("{}, page {}", self.label, index + 1))
    }

    pub fn decode(&self, index: usize, canvas: &mut Canvas) -> Result<Picture> {
        match &self.content {
            Content::Jpeg(bytes) => raster::jpeg(bytes, canvas),
            Content::Raster(bytes, format) => raster::other(bytes, *format, canvas),
            Content::Tiff(tiff) => tiff.decode(index, canvas),
            Content::Pdf(pdf) => pdf::draw(&pdf.pages()[index], canvas),
            Content::Pixels(pixels) => raster::array(pixels, canvas),
        }
    }
}

/// The room for one page's pixels, which a decoder asks for before it allocates.
pub(crate) struct Canvas<'a> {
    settings: &'a Settings,
    gate: &'a Gate,
    pool: &'a TensorPool,
    permit: Option<Permit<'a>>,
    pub waited: Duration,
}

fn check_size([width, height]: [usize; 2], settings: &Settings) -> Result<()> {
    let (most, size) = (settings.max_pixels, format_args!("a picture of {width} x {height}"));
    ensure!(width > 0 && height > 0, Input, "{size} has no pixels");
    ensure!(width.saturating_mul(height) <= most, Input, "{size} has more than {most} pixels, the limit max_pixels");
    ensure!(width.max(height) <= MAX_SIDE, Input, "{size} is longer than {MAX_SIDE} pixels");
    Ok(())
}

impl<'a> Canvas<'a> {
    pub fn new(settings: &'a Settings, gate: &'a Gate, pool: &'a TensorPool) -> Self {
        Self { settings, gate, pool, permit: None, waited: Duration::ZERO }
    }

    /// Refuses a size past the limits, and otherwise waits until other pages leave room for it.
    fn admit(&mut self, size: [usize; 2]) -> Result<()> {
        check_size(size, self.settings)?;
        let start = Instant::now();
        self.permit = Some(self.gate.enter(size[0] * size[1])?);
        self.waited = start.elapsed();
        Ok(())
    }
}
