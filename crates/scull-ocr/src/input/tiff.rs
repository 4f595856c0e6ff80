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
use tiff::ColorType;
use tiff::decoder::ifd::Value;
use tiff::decoder::{Decoder, DecodingResult};
use tiff::tags::Tag;

use super::raster::{decoded, image_of, upright};
use super::{Canvas, check_size, damaged, fax};
use crate::Picture;

const BLACK_IS_ZERO: usize = 1;
const PALETTE: usize = 3;
const YCBCR: usize = 6;
const JPEG: usize = 7;

pub(super) struct Tiff {
    bytes: Bytes,
    /// Where each page's directory lies.
    pages: Vec<u64>,
}

/// The file with some of its bytes replaced.
pub(super) struct Patched<'a> {
    file: Cursor<&'a [u8]>,
    /// Each byte after its offset.
    patches: Vec<(usize, u8)>,
}

impl Read for Patched<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let (start, count) = (self.file.position() as usize, self.file.read(target)?);
        for &(offset, byte) in self.patches.iter().filter(|patch| (start..start + count).contains(&patch.0)) {
            target[offset - start] = byte;
        }
        Ok(count)
    }
}

impl Seek for Patched<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

pub(super) type Tags<'a> = Decoder<Patched<'a>>;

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

    /// The bytes of an offset, which BigTIFF doubles.
    fn offset_width(&self) -> usize {
        if self.bytes[2..4].contains(&b'+') { 8 } else { 4 }
    }

    fn spelled(&self, number: u64, width: usize) -> Vec<u8> {
        if self.bytes[0] == b'I' {
            number.to_le_bytes()[..width].into()
        } else {
            number.to_be_bytes()[8 - width..].into()
        }
    }

    /// With this page as its first, which is the only one that `image` reads.
    fn starting_at(&self, page: usize) -> Patched<'_> {
        let width = self.offset_width();
        Patched {
            file: Cursor::new(&self.bytes),
            patches: (width..).zip(self.spelled(self.pages[page], width)).collect(),
        }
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
            (Some(JPEG), Some(YCBCR)) => image_of(size, 3, rgb_of(samples(self.starting_at(page), size)?))?,
            (_, Some(PALETTE)) => image_of(size, 3, self.through_palette(page, &mut tags, size)?)?,
            _ if matches!(tags.colortype(), Ok(ColorType::Multiband { bit_depth: 8, num_samples: 2 })) => {
                image_of(size, 2, samples(self.starting_at(page), size)?)?
            }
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

    /// The `tiff` crate refuses a palette, so it is told that the indices are grey.
    fn through_palette(&self, page: usize, tags: &mut Tags, size: [usize; 2]) -> Result<Vec<u8>> {
        let (width, mut file) = (self.offset_width(), self.starting_at(page));
        let tag = self.spelled(Tag::PhotometricInterpretation.to_u16().into(), 2);
        let mut entries =
            (self.pages[page] as usize + if width == 8 { 8 } else { 2 }..self.bytes.len()).step_by(4 + 2 * width);
        let entry = entries.find(|&at| self.bytes[at..].starts_with(&tag)).unwrap_or(0);
        file.patches.extend((entry + 4 + width..).zip(self.spelled(BLACK_IS_ZERO as u64, 2)));
        let (palette, bits) =
            (tags.get_tag_u16_vec(Tag::ColorMap).map_err(damaged)?, number(tags, Tag::BitsPerSample)?.unwrap_or(1));
        ensure!([1, 2, 4, 8].contains(&bits) && palette.len() >= 3 << bits, Input, "its palette is damaged");
        let (indices, mut rgb) = (samples(file, size)?, Vec::with_capacity(3 * size[0] * size[1]));
        for row in indices.chunks_exact((size[0] * bits).div_ceil(8)) {
            for bit in (0..size[0]).map(|column| column * bits) {
                let index = usize::from(row[bit / 8] << (bit % 8) >> (8 - bits));
                rgb.extend([0, 1, 2].map(|colour| (palette[(colour << bits) + index] >> 8) as u8));
            }
        }
        Ok(rgb)
    }
}

/// For the kinds of colour that `image` does not convert.
fn samples(file: Patched, size: [usize; 2]) -> Result<Vec<u8>> {
    let mut limits = tiff::decoder::Limits::default();
    limits.decoding_buffer_size = 3 * size[0] * size[1] + (64 << 20);
    match Decoder::new(file).and_then(|decoder| decoder.with_limits(limits).read_image()).map_err(damaged)? {
        DecodingResult::U8(bytes) => Ok(bytes),
        _ => Err(damaged("its samples are not bytes")),
    }
}

fn rgb_of(mut ycbcr: Vec<u8>) -> Vec<u8> {
    for pixel in ycbcr.as_chunks_mut::<3>().0 {
        let (luma, blue, red) = (f32::from(pixel[0]) + 0.5, f32::from(pixel[1]) - 128.0, f32::from(pixel[2]) - 128.0);
        *pixel = [1.402 * red, -0.344_136 * blue - 0.714_136 * red, 1.772 * blue].map(|it| (luma + it) as u8);
    }
    ycbcr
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
