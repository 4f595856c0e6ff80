//! `scull.ocr`'s native half.

use std::path::PathBuf;

use bytes::Bytes;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};
use scull::Tensor;
use scull::hosting::error;
use scull_ocr::{Models, Page, Settings, Source, Times};

use crate::arrays::to_tensor;
use crate::model::{self, options};
use crate::raised;
use crate::signals::interruptibly;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("OCR_MODELS", (Models::DET, Models::REC, Models::PAGE_ORIENTATION, Models::LINE_ORIENTATION))?;
    module.add_function(wrap_pyfunction!(check_ocr_settings, module)?)?;
    module.add_class::<Reader>()?;
    module.add_class::<Pages>()
}

fn settings(given: &Bound<'_, PyDict>) -> PyResult<Settings> {
    let mut settings = Settings::default();
    for (name, value) in given {
        let name: String = name.extract()?;
        let set = match &*name {
            "text_det_limit_side_len" => value.extract().map(|it| settings.text_det_limit_side_len = it),
            "text_det_limit_type" => {
                settings.text_det_limit_type = value.to_string().parse().map_err(raised)?;
                continue;
            }
            "text_det_max_side_limit" => value.extract().map(|it| settings.text_det_max_side_limit = it),
            "text_det_thresh" => value.extract().map(|it| settings.text_det_thresh = it),
            "text_det_box_thresh" => value.extract().map(|it| settings.text_det_box_thresh = it),
            "text_det_unclip_ratio" => value.extract().map(|it| settings.text_det_unclip_ratio = it),
            "text_rec_score_thresh" => value.extract().map(|it| settings.text_rec_score_thresh = it),
            "pdf_dpi" => value.extract().map(|it| settings.pdf_dpi = it),
            "max_pixels" => value.extract().map(|it| settings.max_pixels = it),
            "draw" => value.extract().map(|it| settings.keep_pictures = it),
            _ => return Err(PyTypeError::new_err(format!("there is no setting '{name}'"))),
        };
        set.map_err(|_: PyErr| raised(error!(Option, "{name} cannot be {value:?}")))?;
    }
    settings.check().map(|()| settings).map_err(raised)
}

#[pyfunction]
fn check_ocr_settings(given: &Bound<'_, PyDict>) -> PyResult<()> {
    settings(given).map(drop)
}

/// Bytes and pixels are copied, since other threads read them after the call.
fn source(given: Bound<'_, PyAny>) -> PyResult<Source> {
    if given.is_instance_of::<PyString>() {
        return given.extract().map(Source::Path);
    }
    if let Ok(bytes) = given.cast::<PyBytes>() {
        return Ok(Source::Bytes(Bytes::copy_from_slice(bytes.as_bytes())));
    }
    let pixels = to_tensor("pixels", &given, None)?;
    Tensor::from_bytes(pixels.dtype(), pixels.shape(), pixels.as_bytes()).map(Source::Pixels).map_err(raised)
}

#[pyclass(frozen, name = "OcrReader", module = "scull._native")]
struct Reader(scull_ocr::Reader);

type Paths = (PathBuf, PathBuf, Option<PathBuf>, Option<PathBuf>, Option<PathBuf>);

#[pymethods]
impl Reader {
    #[new]
    fn new(py: Python<'_>, paths: Paths, runtime: model::Settings) -> PyResult<Self> {
        let ((det, rec, alphabet, page_orientation, line_orientation), options) = (paths, options(runtime)?);
        let models = Models { det, rec, alphabet, page_orientation, line_orientation };
        interruptibly(py, || scull_ocr::Reader::new(&models, &options)).map(Self)
    }

    fn read(&self, sources: Vec<Bound<'_, PyAny>>, given: &Bound<'_, PyDict>) -> PyResult<Pages> {
        let (sources, settings) = (sources.into_iter().map(source).collect::<PyResult<_>>()?, settings(given)?);
        interruptibly(given.py(), || self.0.read(sources, &settings)).map(|pages| Pages(Some(pages).into()))
    }
}

/// The mutex only makes it `Sync`.
#[pyclass(name = "OcrPages", module = "scull._native")]
struct Pages(std::sync::Mutex<Option<scull_ocr::Pages>>);

/// The page as JSON, the seconds in each stage, and a PNG file of it.
type Found = (String, [(&'static str, f64); 6], Option<Vec<u8>>);

fn found(page: Page) -> scull::Result<Found> {
    let polygons = Vec::from_iter(page.lines.iter().map(|line| line.polygon));
    let drawing = page.picture.as_ref().map(|picture| picture.png_with_outlines(&polygons)).transpose()?;
    let Times { decoding, upload, orientation, detection, boxes, recognition, .. } = page.times;
    let times = [
        ("decoding", decoding),
        ("upload", upload),
        ("orientation", orientation),
        ("detection", detection),
        ("boxes", boxes),
        ("recognition", recognition),
    ];
    let record = serde_json::to_string(&page).expect("a page is plain data");
    Ok((record, times.map(|(stage, time)| (stage, time.as_secs_f64())), drawing))
}

#[pymethods]
impl Pages {
    /// A page, or its error as a value, or neither at the end. Only an interruption is raised.
    fn advance(&mut self, py: Python<'_>) -> PyResult<(Option<Found>, Option<Py<PyAny>>)> {
        let pages = self.0.get_mut().ok().and_then(Option::as_mut);
        let next = || Ok(pages.and_then(Iterator::next).map(|page| page.and_then(found)));
        Ok(match interruptibly(py, next)?.transpose() {
            Ok(page) => (page, None),
            Err(error) => (None, Some(raised(error).into_value(py).into_any())),
        })
    }

    /// Waits without the GIL for the pages that are under way.
    fn close(&mut self, py: Python<'_>) {
        let pages = self.0.get_mut().ok().and_then(Option::take);
        py.detach(|| drop(pages));
    }
}
