//! TIFF files, of any number of pages.

use std::collections::HashSet;
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};

use bytes::Bytes;
use image::DynamicImage;
use image::codecs::tiff::TiffDecoder;
use image::imageops::FilterType;
use image::metadata::Orientation;
use image::{ImageDecoder, Limits};
use scull::Result;
use scull::hosting::ensure;
use tiff::decoder::ifd::Value;
use tiff::decoder::{Decoder, DecodingResult};
use tiff::tags::Tag;

use super::raster::{decoded, image_of, upright};
use super::{Canvas, check_size, damaged, fax};
use crate::Picture;

const YCBCR: usize = 6;
const JPEG: usize = 7;

pub(super) struct Tiff {
    bytes: Bytes,
    /// Where each page's directory lies.
    pages: Vec<u64>,
}

/// The file with another page as its first, which is the only one that `image` reads.
pub(super) struct StartingAt<'a> {
    file: Cursor<&'a [u8]>,
    header: Vec<u8>,
}

impl Read for StartingAt<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let (start, count) = (self.file.position() as usize, self.file.read(target)?);
        target[..count].iter_mut().zip(self.header.iter().skip(start)).for_each(|(byte, own)| *byte = *own);
        Ok(count)
    }
}

impl Seek for StartingAt<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

pub(super) type Tags<'a> = Decoder<StartingAt<'a>>;

pub(super) fn number(tags: &mut Tags, tag: Tag) -> Result<Option<usize>> {
    tags.find_tag_unsigned(tag).map_err(damaged)
}

impl Tiff {
    pub fn open(bytes: Bytes) -> Result<Self> {
        let mut decoder = Decoder::new(Cursor::new(&bytes[..])).map_err(damaged)?;
        let (mut next, mut seen, mut pages) = (decoder.ifd_pointer(), HashSet::new(), Vec::new());
        while let Some(pointer) = next {
            ensure!(seen.insert(pointer.0), Input, "its pages go round in a circle");
            let directory = decoder.read_directory(pointer).map_err(damaged)?;
            let kind = decoder.read_directory_tags(&directory).find_tag_unsigned::<u32>(Tag::NewSubfileType);
            // Thumbnails and masks are no pages.
            pages.extend((kind.map_err(damaged)?.unwrap_or(0) & 0b101 == 0).then_some(pointer.0));
            next = directory.next();
        }
        Ok(Self { bytes, pages })
    }

    pub fn page_count(&self) -> usize {
        self.pages.len()
    }

    fn starting_at(&self, page: usize) -> StartingAt<'_> {
        let (width, offset) = (if self.bytes[2..4].contains(&b'+') { 8 } else { 4 }, self.pages[page]);
        let (little, big) = (offset.to_le_bytes(), offset.to_be_bytes());
        let pointer = if self.bytes[0] == b'I' { &little[..width] } else { &big[8 - width..] };
        StartingAt { file: Cursor::new(&self.bytes), header: [&self.bytes[..width], pointer].concat() }
    }

    pub fn decode(&self, page: usize, canvas: &mut Canvas) -> Result<Picture> {
        let mut tags = Decoder::new(self.starting_at(page)).map_err(damaged)?;
        let (width, height) = tags.dimensions().map_err(damaged)?;
        let size = [width as usize, height as usize];
        canvas.admit(size)?;
        let kind = (number(&mut tags, Tag::Compression)?, number(&mut tags, Tag::PhotometricInterpretation)?);
        let image = match kind {
            (Some(compression @ 2..=4), _) => {
                image_of(size, 1, fax::decode(&self.bytes, &mut tags, compression, size)?)?
            }
            (Some(JPEG), Some(YCBCR)) => image_of(size, 3, self.ycbcr(page, size)?)?,
            _ => {
                let mut decoder = TiffDecoder::new(BufReader::new(self.starting_at(page))).map_err(damaged)?;
                let mut limits = Limits::default();
                limits.max_alloc = Some(3 * decoder.total_bytes() + (64 << 20));
                decoder.set_limits(limits).map_err(damaged)?;
                decoded(decoder)?.0
            }
        };
        let orientation = number(&mut tags, Tag::Orientation)?.and_then(|code| Orientation::from_exif(code as u8));
        upright(with_square_pixels(image, &mut tags, canvas)?, orientation.unwrap_or(Orientation::NoTransforms))
    }

    /// As scanners store colour, which `image` does not convert.
    fn ycbcr(&self, page: usize, size: [usize; 2]) -> Result<Vec<u8>> {
        let mut limits = tiff::decoder::Limits::default();
        limits.decoding_buffer_size = 3 * size[0] * size[1] + (64 << 20);
        let decoded = Decoder::new(self.starting_at(page)).and_then(|decoder| decoder.with_limits(limits).read_image());
        let DecodingResult::U8(mut bytes) = decoded.map_err(damaged)? else {
            return Err(damaged("its samples are not bytes"));
        };
        for pixel in bytes.as_chunks_mut::<3>().0 {
            let (luma, blue, red) =
                (f32::from(pixel[0]) + 0.5, f32::from(pixel[1]) - 128.0, f32::from(pixel[2]) - 128.0);
            *pixel = [1.402 * red, -0.344_136 * blue - 0.714_136 * red, 1.772 * blue].map(|it| (luma + it) as u8);
        }
        Ok(bytes)
    }
}

/// A fax's pixels are often twice as tall as they are wide.
fn with_square_pixels(image: DynamicImage, tags: &mut Tags, canvas: &Canvas) -> Result<DynamicImage> {
    let [Some(across), Some(down)] = [Tag::XResolution, Tag::YResolution].map(|tag| match tags.find_tag(tag) {
        Ok(Some(Value::Rational(dots, length))) if dots > 0 && length > 0 => Some(f64::from(dots) / f64::from(length)),
        _ => None,
    }) else {
        return Ok(image);
    };
    if !(1.2..=4.5).contains(&(across / down).max(down / across)) {
        return Ok(image);
    }
    let size =
        [(image.width(), across), (image.height(), down)].map(|(side, dots)| f64::from(side) * across.max(down) / dots);
    check_size(size.map(|side| side as usize), canvas.settings)?;
    Ok(image.resize_exact(size[0] as u32, size[1] as u32, FilterType::Triangle))
}
