//! The pages of one file, under PaddleX's names.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use jpeg_encoder::{ColorType, Encoder};
use scull_ocr::{LimitType, Page, Picture, Settings};
use serde_json::{Value, json};

use crate::refusal::{Outcome, Refusal, refuse};

const JPEG_QUALITY: u8 = 85;

#[derive(Default)]
pub struct Document {
    results: Vec<Value>,
    sizes: Vec<Value>,
    is_paged: bool,
    /// The file itself, if it is a JPEG one that no tag turns.
    upright_jpeg: Option<Bytes>,
}

fn jpeg(picture: &Picture, polygons: &[[[i32; 2]; 4]]) -> Outcome<Value> {
    let [Ok(width), Ok(height)] = picture.size().map(u16::try_from) else {
        refuse!(BAD_REQUEST, "the picture is too long for a JPEG file: set visualize to false");
    };
    let mut file = Vec::new();
    let encoder = Encoder::new(&mut file, JPEG_QUALITY);
    encoder.encode(&picture.outlined(polygons), width, height, ColorType::Rgb).map_err(Refusal::lost)?;
    Ok(STANDARD.encode(file).into())
}

/// As the client wrote it: 0.3, and not the f64 that is nearest to its f32.
fn short(value: f32) -> Value {
    value.to_string().parse().unwrap_or_default()
}

fn pruned(page: &Page, detected: Value, settings: &Settings) -> Value {
    let limit_type = match settings.text_det_limit_type {
        LimitType::Min => "min",
        LimitType::Max => "max",
        LimitType::ResizeLong => "resize_long",
    };
    let mut own = json!(page);
    own.as_object_mut()
        .into_iter()
        .for_each(|own| own.retain(|name, _| !["input_path", "page_index"].contains(&&**name)));
    own["model_settings"] =
        json!({"use_doc_preprocessor": settings.turn_pages, "use_textline_orientation": settings.turn_lines});
    if settings.turn_pages {
        own["doc_preprocessor_res"]["model_settings"] =
            json!({"use_doc_orientation_classify": true, "use_doc_unwarping": false});
    }
    own["dt_polys"] = detected;
    own["text_det_params"] = json!({
        "limit_side_len": settings.text_det_limit_side_len,
        "limit_type": limit_type,
        "thresh": short(settings.text_det_thresh),
        "max_side_limit": settings.text_det_max_side_limit,
        "box_thresh": short(settings.text_det_box_thresh),
        "unclip_ratio": settings.text_det_unclip_ratio,
    });
    own["text_type"] = "general".into();
    own["text_rec_score_thresh"] = short(settings.text_rec_score_thresh);
    own["return_word_box"] = false.into();
    own
}

impl Document {
    pub fn of(file: &Bytes) -> Self {
        let is_upright_jpeg = file.starts_with(b"\xff\xd8\xff") && !file.windows(6).any(|bytes| bytes == b"Exif\0\0");
        Self { upright_jpeg: is_upright_jpeg.then(|| file.clone()), ..Self::default() }
    }

    pub fn pages(&self) -> usize {
        self.results.len()
    }

    pub fn add(&mut self, mut page: Page, settings: &Settings) -> Outcome<()> {
        let polygons = |page: &Page| Vec::from_iter(page.lines.iter().map(|line| line.polygon));
        let (detected, angles) =
            (polygons(&page), Value::from_iter(page.lines.iter().map(|it| it.is_upside_down.map_or(-1, i8::from))));
        page.lines.retain(|line| line.score >= settings.text_rec_score_thresh);
        let mut result = json!({"prunedResult": pruned(&page, json!(detected), settings)});
        result["prunedResult"]["textline_orientation_angles"] = angles;
        if let Some(picture) = &page.picture {
            result["ocrImage"] = jpeg(picture, &polygons(&page))?;
            result["inputImage"] = match &self.upright_jpeg {
                Some(file) => STANDARD.encode(file).into(),
                None => jpeg(&picture.turned(4 - page.angle.unwrap_or(0) / 90)?, &[])?,
            };
            if page.angle.is_some() {
                result["docPreprocessingImage"] = jpeg(picture, &[])?;
            }
        }
        self.results.push(result);
        self.sizes.push(json!({"width": page.size[0], "height": page.size[1]}));
        self.is_paged |= page.page_index.is_some();
        Ok(())
    }

    pub fn finish(mut self, is_tiff: bool) -> Value {
        let mut info = match self.sizes.pop_if(|_| !self.is_paged) {
            Some(size) => size,
            None => json!({"numPages": self.results.len(), "pages": self.sizes}),
        };
        info["type"] = [["image"; 2], ["pdf", "tiff"]][usize::from(self.is_paged)][usize::from(is_tiff)].into();
        Value::from_iter([("ocrResults", self.results.into()), ("dataInfo", info)])
    }
}
