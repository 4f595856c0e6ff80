//! Files of one picture, and arrays.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer, ImageDecoder, ImageFormat, ImageReader};
use scull::hosting::{bail, ensure};
use scull::{DType, Result, Tensor};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{Canvas, damaged};
use crate::Picture;

pub(super) fn upright(mut image: DynamicImage, orientation: Orientation) -> Result<Picture> {
    image.apply_orientation(orientation);
    Picture::of(image)
}

/// `image` has the same decoder, but would give the rest of a cut file as grey, and not in memory that a GPU can reach.
pub(super) fn jpeg(bytes: &[u8], canvas: &mut Canvas) -> Result<Picture> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let options = options.set_strict_mode(false).jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.set_incremental_mode(true);
    let explain = |cause: zune_jpeg::errors::DecodeErrors| match cause.is_recoverable_eof() {
        true => damaged("the JPEG file is cut short"),
        false => damaged(cause).at("the JPEG file is damaged"),
    };
    decoder.decode_headers().map_err(explain)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    canvas.admit([width, height])?;
    let mut picture = Picture(canvas.pool.take(DType::U8, &[1, height, width, 3])?);
    // What a damaged file leaves unwritten must not show an earlier page.
    picture.0.as_bytes_mut().fill(u8::MAX);
    decoder.decode_into(picture.0.as_bytes_mut()).map_err(explain)?;
    match decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif)) {
        None | Some(Orientation::NoTransforms) => Ok(picture),
        Some(orientation) => upright(image_of([width, height], 3, picture.pixels().to_vec())?, orientation),
    }
}

pub(super) fn other(bytes: &[u8], format: ImageFormat, canvas: &mut Canvas) -> Result<Picture> {
    let decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    canvas.admit([width as usize, height as usize])?;
    let (image, orientation) = decoded(decoder)?;
    upright(image, orientation)
}

pub(super) fn decoded(mut decoder: impl ImageDecoder) -> Result<(DynamicImage, Orientation)> {
    let orientation = decoder.orientation().map_err(damaged)?;
    Ok((DynamicImage::from_decoder(decoder).map_err(damaged)?, orientation))
}

pub(super) fn image_of([width, height]: [usize; 2], channels: usize, bytes: Vec<u8>) -> Result<DynamicImage> {
    let (width, height) = (width as u32, height as u32);
    let image = match channels {
        1 => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageLuma8),
        2 => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageLumaA8),
        3 => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageRgb8),
        _ => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageRgba8),
    };
    image.ok_or_else(|| damaged("some of its pixels are missing"))
}

pub(super) fn array(pixels: &Tensor, canvas: &mut Canvas) -> Result<Picture> {
    let (size, channels) = match *pixels.shape() {
        [height, width] => ([width, height], 1),
        [height, width, channels @ 1..=4] => ([width, height], channels),
        ref shape => {
            bail!(Input, "pixels must have the shape [height, width] or [height, width, 1 to 4], found {shape:?}")
        }
    };
    let dtype = pixels.dtype();
    ensure!(matches!(dtype, DType::U8 | DType::U16), Input, "pixels must be u8 or u16, found {dtype}");
    canvas.admit(size)?;
    let narrowed = |wide: &[u16]| wide.iter().map(|&value| ((u32::from(value) + 128) / 257) as u8).collect();
    Picture::of(image_of(size, channels, pixels.as_slice().map_or_else(|_| pixels.as_bytes().to_vec(), narrowed))?)
}
