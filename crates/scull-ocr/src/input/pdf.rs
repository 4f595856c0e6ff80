//! Draws the pages of a PDF file.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use hayro::hayro_interpret::{InterpreterSettings, InterpreterWarning};
use hayro::hayro_syntax::object::Object;
use hayro::hayro_syntax::object::dict::keys::{HEIGHT, WIDTH};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{LoadPdfError, Pdf};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache, RenderSettings};
use scull::hosting::ensure;
use scull::{DType, Result};

use super::{Canvas, check_size, damaged};
use crate::{Picture, Settings};

/// The renderer counts in 16 bits.
const MOST_SIDE: f32 = 65_000.0;

pub(super) fn open(bytes: Bytes, settings: &Settings) -> Result<Pdf> {
    let pdf = Pdf::new(Arc::new(bytes)).map_err(|cause| match cause {
        LoadPdfError::Decryption(_) => damaged("the PDF file is locked with a password"),
        LoadPdfError::Invalid => damaged("the PDF file is damaged"),
    })?;
    // The renderer decodes a picture whole, however small it is drawn.
    for object in pdf.objects() {
        if let Object::Stream(stream) = object
            && let [Some(width @ 1..), Some(height @ 1..)] = [WIDTH, HEIGHT].map(|key| stream.dict().get::<usize>(key))
        {
            check_size([width, height], settings)?;
        }
    }
    Ok(pdf)
}

pub(super) fn draw<'a>(page: &'a Page<'a>, canvas: &mut Canvas) -> Result<Picture> {
    let ((width, height), wanted) = (page.render_dimensions(), canvas.settings.pdf_dpi / 72.0);
    // A page has no pixels of its own, so a huge one is drawn coarser, though never below a tenth of the resolution.
    let fitting =
        (0.999 * (canvas.settings.max_pixels as f32 / (width * height)).sqrt()).min(MOST_SIDE / width.max(height));
    ensure!(
        fitting >= wanted / 10.0,
        Input,
        "a page of {width} x {height} points is too large for the limit max_pixels"
    );
    let scale = wanted.min(fitting);
    canvas.admit([width, height].map(|side| (side * scale) as usize))?;
    let lack = Arc::new(OnceLock::new());
    let noted = lack.clone();
    let warning_sink = Arc::new(move |warning| match warning {
        InterpreterWarning::ImageDecodeFailure => _ = noted.set("a picture on it cannot be decoded"),
        InterpreterWarning::UnsupportedFont => _ = noted.set("a font on it is not supported"),
        _ => {}
    });
    let interpreting = InterpreterSettings { warning_sink, ..Default::default() };
    let rendering = RenderSettings { force_image_interpolation: true, hinting: false, ..Default::default() };
    let target = PixmapSettings { x_scale: scale, y_scale: scale, bg_color: WHITE };
    let drawn = hayro::render(page, &RenderCache::new(), &interpreting, &rendering, &target);
    lack.get().map_or(Ok(()), |cause| Err(damaged(cause)))?;
    let mut pixels = canvas.pool.take(DType::U8, &[1, drawn.height().into(), drawn.width().into(), 3])?;
    let targets = pixels.as_bytes_mut().as_chunks_mut::<3>().0.iter_mut();
    targets.zip(drawn.data()).for_each(|(target, pixel)| *target = [pixel.r, pixel.g, pixel.b]);
    Ok(Picture(pixels))
}
