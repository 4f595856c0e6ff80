//! A page's pixels, and where the models read them.

use image::codecs::png::PngEncoder;
use image::{DynamicImage, ExtendedColorType, ImageBuffer, ImageEncoder, Rgb, RgbImage, RgbaImage};
use scull::gpu::{self, Memory};
use scull::hosting::error;
use scull::{Bindings, DType, Model, Result, Tensor, Value};

use crate::geometry::Quad;

/// On white, a picture with no pixel darker than this has nothing to read.
const FAINT: u8 = 200;

/// RGB, with eight bits for each.
#[derive(Clone, Debug)]
pub struct Picture(pub(crate) Tensor);

impl Picture {
    /// As it looks on white, or on black if nothing shows on white.
    pub(crate) fn of(image: DynamicImage) -> Result<Self> {
        let image = if image.color().has_alpha() { flattened(&image.into_rgba8()) } else { image.into_rgb8() };
        let shape = [1, image.height() as usize, image.width() as usize, 3];
        Tensor::from_owner(DType::U8, &shape, image.into_raw()).map(Self)
    }

    /// The width and the height.
    pub fn size(&self) -> [usize; 2] {
        [self.0.shape()[2], self.0.shape()[1]]
    }

    /// Row by row.
    pub fn pixels(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub(crate) fn view(&self) -> ImageBuffer<Rgb<u8>, &[u8]> {
        let [width, height] = self.size().map(|side| side as u32);
        ImageBuffer::from_raw(width, height, self.pixels()).expect("a tensor holds its shape")
    }

    /// The part between two columns, or for axis 1 two rows.
    pub(crate) fn strip(&self, axis: usize, start: usize, length: usize) -> Result<Self> {
        let ([width, height], pixels) = (self.size(), self.pixels());
        let (shape, bytes) = match axis {
            0 => {
                let rows = pixels.chunks_exact(3 * width).map(|row| &row[3 * start..][..3 * length]);
                ([1, height, length, 3], Vec::from_iter(rows).concat())
            }
            _ => ([1, length, width, 3], pixels[3 * width * start..][..3 * width * length].to_vec()),
        };
        Tensor::from_owner(DType::U8, &shape, bytes).map(Self)
    }

    /// Anticlockwise, by so many quarters.
    pub fn turned(&self, quarters: usize) -> Result<Self> {
        use image::imageops::{rotate90, rotate180, rotate270};
        let Some(index) = (quarters % 4).checked_sub(1) else { return Ok(self.clone()) };
        Self::of([rotate270, rotate180, rotate90][index](&self.view()).into())
    }

    /// Its pixels, with the outlines of these polygons.
    pub fn outlined(&self, polygons: &[[[i32; 2]; 4]]) -> Vec<u8> {
        let ([width, height], mut pixels) = (self.size().map(|side| side as i64), self.pixels().to_vec());
        let pen = (width.min(height) / 600).max(2);
        for (from, to) in polygons.iter().flat_map(|corners| corners.iter().zip(corners.iter().cycle().skip(1))) {
            let [from, to] = [from, to].map(|point| point.map(i64::from));
            let steps = (to[0] - from[0]).abs().max((to[1] - from[1]).abs()).max(1);
            for (step, dot) in (0..=steps).flat_map(|step| (0..pen * pen).map(move |dot| (step, dot))) {
                let [x, y] = [0, 1].map(|axis| from[axis] + (to[axis] - from[axis]) * step / steps - pen / 2);
                let (x, y) = ((x + dot % pen).clamp(0, width - 1), (y + dot / pen).clamp(0, height - 1));
                pixels[3 * (y * width + x) as usize..][..3].copy_from_slice(&[230, 30, 60]);
            }
        }
        pixels
    }

    /// A PNG file of it, with the outlines of these polygons.
    pub fn png_with_outlines(&self, polygons: &[[[i32; 2]; 4]]) -> Result<Vec<u8>> {
        let ([width, height], pixels, mut file) = (self.size(), self.outlined(polygons), Vec::new());
        let written =
            PngEncoder::new(&mut file).write_image(&pixels, width as u32, height as u32, ExtendedColorType::Rgb8);
        written.map(|()| file).map_err(|cause| error!(Input, "cannot make a PNG file: {cause}"))
    }
}

fn flattened(image: &RgbaImage) -> RgbImage {
    let over = |background: u32| {
        RgbImage::from_fn(image.width(), image.height(), |x, y| {
            let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
            Rgb([red, green, blue].map(|value| ((value * alpha + background * (255 - alpha) + 127) / 255) as u8))
        })
    };
    Some(over(255)).filter(|image| image.iter().any(|&value| value < FAINT)).unwrap_or_else(|| over(0))
}

/// A picture on the models' device, to which it is copied once.
pub(crate) struct Placed {
    pub picture: Picture,
    value: Value,
}

impl Placed {
    pub fn new(picture: Picture, model: &Model) -> Result<Self> {
        let upload = |gpu| gpu::Tensor::from_host(gpu, Memory::Device, &picture.0).map(Value::from);
        Ok(Self { value: model.gpu().map_or_else(|| Ok((&picture.0).into()), upload)?, picture })
    }

    /// Runs a prepared model, whose further inputs are `others`.
    pub fn run(&self, model: &Model, others: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let values = [self.value.clone()].into_iter().chain(others.into_iter().map(Value::from));
        let bindings: Bindings = model.inputs().iter().map(|input| &*input.name).zip(values).collect();
        model.run_with(bindings.outputs_on_host())?.into_iter().map(Value::into_host).collect()
    }
}

pub(crate) fn quads_input(quads: &[Quad]) -> Result<Tensor> {
    Tensor::new(&[quads.len(), 4, 2], &Vec::from_iter(quads.iter().flat_map(|quad| quad.0).flatten()))
}

pub(crate) fn widths_input(widths: impl Iterator<Item = usize>) -> Result<Tensor> {
    let widths = Vec::from_iter(widths.map(|width| width as i32));
    Tensor::new(&[widths.len()], &widths)
}

pub(crate) fn size_input([width, height]: [usize; 2]) -> Result<Tensor> {
    Tensor::new(&[2], &[height as i64, width as i64])
}
