//! Pages of a TIFF file in the codes of fax machines. The `tiff` crate has only Group 4, and only in one order of bits.

use hayro_ccitt::{DecodeSettings, EncodingMode};
use scull::Result;
use scull::hosting::ensure;
use tiff::tags::Tag;

use super::damaged;
use super::tiff::{Tags, number};

const T4_OPTIONS: Tag = Tag::Unknown(292);

struct Rows {
    grey: Vec<u8>,
    width: usize,
    /// What the code calls white.
    first: u8,
}

impl hayro_ccitt::Decoder for Rows {
    fn push_row(&mut self, changes: &[u32]) {
        let (start, mut shade) = (self.grey.len(), self.first);
        for end in changes.iter().map(|&column| self.width.min(column as usize)).chain([self.width]) {
            self.grey.resize(self.grey.len().max(start + end), shade);
            shade = !shade;
        }
    }
}

/// A byte for each pixel.
pub(super) fn decode(file: &[u8], tags: &mut Tags, compression: usize, [width, height]: [usize; 2]) -> Result<Vec<u8>> {
    let encoding = match compression {
        4 => EncodingMode::Group4,
        3 if number(tags, T4_OPTIONS)?.unwrap_or(0) & 1 == 1 => EncodingMode::Group3_2D,
        _ => EncodingMode::Group3_1D,
    };
    let first = if number(tags, Tag::PhotometricInterpretation)? == Some(1) { 0 } else { u8::MAX };
    let (is_reversed, each) =
        (number(tags, Tag::FillOrder)? == Some(2), number(tags, Tag::RowsPerStrip)?.unwrap_or(height));
    let [starts, lengths] =
        [Tag::StripOffsets, Tag::StripByteCounts].map(|tag| tags.get_tag_u64_vec(tag).map_err(damaged));
    let mut rows = Rows { grey: Vec::with_capacity(width * height), width, first };
    for ((start, length), top) in starts?.into_iter().zip(lengths?).zip((0..height).step_by(each.max(1))) {
        let strip = file.get(start as usize..).and_then(|rest| rest.get(..length as usize));
        let strip = strip.ok_or_else(|| damaged("the TIFF file is cut short"))?;
        let code = Vec::from_iter(strip.iter().map(|&byte| if is_reversed { byte.reverse_bits() } else { byte }));
        let count = each.min(height - top);
        let settings = DecodeSettings {
            columns: width as u32,
            rows: count as u32,
            end_of_block: compression != 2,
            end_of_line: compression == 3,
            rows_are_byte_aligned: compression == 2,
            encoding,
            strict: false,
            cancel: None,
        };
        hayro_ccitt::decode(&code, &mut rows, &settings)
            .map_err(|cause| damaged(cause).at("its fax code is damaged"))?;
        ensure!(rows.grey.len() >= (top + count) * width, Input, "its fax code lacks some rows");
        rows.grey.truncate((top + count) * width);
    }
    Ok(rows.grey)
}
