//! The loaded models, and the way of one page through them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use scull::{Options, Result, TensorPool};

use crate::boxes::Map;
use crate::detect::Detector;
use crate::gate::Gate;
use crate::geometry::{Point, Quad};
use crate::input::{Canvas, Document};
use crate::orient::Classifier;
use crate::picture::Placed;
use crate::recognise::Recogniser;
use crate::{Line, Models, Page, Pages, Picture, Settings, Source, Times};

/// The pixels of all the pages that are decoded at one time. A larger page goes alone.
const PIXELS_IN_FLIGHT: usize = 100_000_000;
/// More threads would only wait for the GPU.
const MOST_LANES: usize = 16;
/// So many pages fill a GPU. Each holds an arena for every model.
const GPU_TURNS: usize = 4;

/// Loaded models. Any number of threads may share it, and clones share it too.
#[derive(Clone)]
pub struct Reader(pub(crate) Arc<Stages>);

pub(crate) struct Stages {
    detector: Detector,
    recogniser: Recogniser,
    page_classifier: Option<Classifier>,
    line_classifier: Option<Classifier>,
    pool: TensorPool,
    pixels: Gate,
    /// The pages that are in the models. On a CPU that is one, which has all the threads.
    turns: Gate,
    /// The pages that one reading has under way.
    pub lanes: usize,
}

impl Reader {
    /// Loads the models. On a GPU, the options' threads are those that decode pages and feed it.
    pub fn new(models: &Models, options: &Options) -> Result<Self> {
        // A missing GPU is reported before any download.
        options.device_description()?;
        let mut options = options.clone().sharing_threads()?;
        // Tuning would make the last bits of a page's scores depend on the pages before it.
        if options.flag_value("cudnn_exhaustive_search")? == "false" {
            options = options.flag_default("cudnn_deterministic", true);
        }
        let detector = Detector::load(&models.det, &options)?;
        let recogniser = Recogniser::load(&models.rec, models.alphabet.as_deref(), &options)?;
        let page_classifier =
            models.page_orientation.as_ref().map(|it| Classifier::of_pages(it, &options)).transpose()?;
        let line_classifier =
            models.line_orientation.as_ref().map(|it| Classifier::of_lines(it, &options)).transpose()?;
        let threads = options.thread_count();
        let (lanes, turns) = match detector.model.gpu() {
            Some(_) => (threads.min(MOST_LANES), GPU_TURNS),
            None => (threads.min(3), 1),
        };
        let (pool, pixels, turns) = (detector.model.input_pool(), Gate::new(PIXELS_IN_FLIGHT), Gate::new(turns));
        Ok(Self(Arc::new(Stages {
            detector,
            recogniser,
            page_classifier,
            line_classifier,
            pool,
            pixels,
            turns,
            lanes,
        })))
    }

    /// The pages that it takes to keep its device busy.
    pub fn pages_at_once(&self) -> usize {
        self.0.lanes
    }

    /// The pages of these sources, in order. A few are read ahead, on other threads. A file or a page that cannot be read
    /// gives an error that names it, and the rest follow.
    pub fn read(&self, sources: Vec<Source>, settings: &Settings) -> Result<Pages> {
        settings.check()?;
        Pages::new(self.clone(), sources, settings.clone())
    }
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}

/// What is cropped for a box. Text that runs down the page is turned. `None` if it has no pixels.
fn crop_of(polygon: &[Point; 4]) -> Option<Quad> {
    let (quad, _) = Quad::around(polygon.to_vec())?;
    let [width, height] = Some(quad.size()).filter(|size| !size.contains(&0))?;
    // The turned crop starts at the last column, which is one short of the corner.
    let upright = Quad(quad.0.map(|[x, y]| [x - 1.0, y])).turned(1);
    Some(if 2 * height >= 3 * width { upright } else { quad }).filter(|quad| !quad.size().contains(&0))
}

impl Stages {
    pub fn read_page(&self, document: &Document, index: usize, settings: &Settings) -> Result<Page> {
        let (mut times, mut canvas) = (Times::default(), Canvas::new(settings, &self.pixels, &self.pool));
        let picture = timed(&mut times.decoding, || document.decode(index, &mut canvas))?;
        times.decoding = times.decoding.saturating_sub(canvas.waited);
        let size = picture.size();
        let (page, angle, lines) = self.read_picture(picture, settings, &mut times)?;
        let picture = settings.keep_pictures.then_some(page);
        Ok(Page {
            input_path: document.path.clone(),
            page_index: document.page_index(index),
            size,
            angle,
            lines,
            picture,
            times,
        })
    }

    fn read_picture(
        &self,
        picture: Picture,
        settings: &Settings,
        times: &mut Times,
    ) -> Result<(Picture, Option<usize>, Vec<Line>)> {
        let mut page = timed(&mut times.upload, || Placed::new(picture, &self.detector.model))?;
        let _turn = self.turns.enter(1)?;
        let page_turns = self
            .page_classifier
            .as_ref()
            .filter(|_| settings.turn_pages)
            .map(|it| timed(&mut times.orientation, || it.page_turns(&page)));
        let page_turns = page_turns.transpose()?;
        if let Some(quarters @ 1..) = page_turns {
            page = timed(&mut times.orientation, || Placed::new(page.picture.turned(quarters)?, &self.detector.model))?;
        }

        let scores = timed(&mut times.detection, || self.detector.map(&page, settings))?;
        let map = Map { scores: scores.as_slice()?, width: scores.shape()[3] };
        let polygons = timed(&mut times.boxes, || map.boxes(page.picture.size(), settings));
        drop(scores);
        let (polygons, mut crops): (Vec<_>, Vec<_>) =
            polygons.iter().filter_map(|it| Some((*it, crop_of(it)?))).unzip();

        let line_turns = self
            .line_classifier
            .as_ref()
            .filter(|_| settings.turn_lines)
            .map(|it| timed(&mut times.orientation, || it.turns(&page, &crops)));
        let line_turns = line_turns.transpose()?.unwrap_or_default();
        crops.iter_mut().zip(&line_turns).for_each(|(crop, &quarters)| *crop = crop.turned(quarters));
        let texts = timed(&mut times.recognition, || self.recogniser.read(&page, &crops))?;
        let lines = polygons.into_iter().zip(texts).enumerate().map(|(index, (polygon, (text, score)))| Line {
            text,
            score,
            polygon,
            is_upside_down: line_turns.get(index).map(|&quarters| quarters != 0),
        });
        let lines = lines.filter(|line| line.score >= settings.text_rec_score_thresh).collect();
        Ok((page.picture, page_turns.map(|quarters| 90 * quarters), lines))
    }
}
