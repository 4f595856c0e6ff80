//! PaddleX's `POST /ocr`, and the page that tries it.

mod result;

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;
use bytes::Bytes;
use scull::Options;
use scull::hosting::watching;
use scull_ocr::{Reader, Settings, Source};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::fetch::Fetcher;
use crate::gate::{Received, converting};
use crate::http::{reply, with_status};
use crate::refusal::{Outcome, Refusal, refuse};
use crate::{Limits, OcrSettings, Server};

pub const ROUTE: &str = "/ocr";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub struct Ocr {
    settings: OcrSettings,
    /// One for each device, with the requests that it is reading.
    readers: Vec<(Reader, AtomicUsize)>,
    /// For the requests that are being read, and for those and the waiting ones.
    turns: Arc<Semaphore>,
    places: Semaphore,
    fetcher: Fetcher,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    #[serde(borrow)]
    file: Cow<'a, str>,
    /// The content tells, whatever this says.
    file_type: Option<u8>,
    use_doc_orientation_classify: Option<bool>,
    use_doc_unwarping: Option<bool>,
    use_textline_orientation: Option<bool>,
    text_det_limit_side_len: Option<usize>,
    text_det_limit_type: Option<String>,
    text_det_thresh: Option<f32>,
    text_det_box_thresh: Option<f32>,
    text_det_unclip_ratio: Option<f64>,
    text_rec_score_thresh: Option<f32>,
    return_word_box: Option<bool>,
    visualize: Option<bool>,
    log_id: Option<String>,
}

enum File {
    Sent(Bytes),
    Remote(Uri),
}

thread_local! {
    /// It lives as long as the client of this thread's request waits.
    static WAITING: RefCell<Weak<()>> = const { RefCell::new(Weak::new()) };
}

fn asset(kind: &'static str, text: &'static str) -> MethodRouter<Arc<Server>> {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    get(async move |State(server): State<Arc<Server>>| ocr_of(&server).map(|_| (headers, text)).into_response())
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route(ROUTE, post(answer))
        .route("/health", get(async || reply(&json!({"logId": log_id(None), "errorCode": 0, "errorMsg": "Healthy"}))))
        .route("/", asset("text/html; charset=utf-8", include_str!("page.html")))
        .route("/page.js", asset("text/javascript; charset=utf-8", include_str!("page.js")))
        .route("/page.css", asset("text/css; charset=utf-8", include_str!("page.css")))
}

fn ocr_of(server: &Server) -> Outcome<&Ocr> {
    server.ocr.as_ref().ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, "this server was started without --ocr"))
}

fn log_id(given: Option<String>) -> String {
    given.filter(|id| !id.is_empty()).unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)))
}

pub fn refused(Refusal { status, message }: Refusal, id: Option<String>) -> Response {
    let status = if status == StatusCode::BAD_REQUEST { StatusCode::UNPROCESSABLE_ENTITY } else { status };
    with_status(status, reply(&json!({"logId": log_id(id), "errorCode": status.as_u16(), "errorMsg": message})))
}

impl Ocr {
    pub fn new(settings: OcrSettings, devices: &[Options], limits: Limits) -> scull::Result<Self> {
        settings.defaults.check()?;
        let reader = |options| Reader::new(&settings.models, options).map(|reader| (reader, AtomicUsize::new(0)));
        let readers = devices.iter().map(reader).collect::<scull::Result<Vec<_>>>()?;
        // As many again may be encoding their answers.
        let turns = readers.iter().map(|(reader, _)| 2 * reader.pages_at_once()).sum();
        let fetcher = Fetcher::new(settings.allowed_hosts.clone(), limits);
        let places = Semaphore::new(limits.queue.saturating_add(turns).min(Semaphore::MAX_PERMITS));
        Ok(Self { settings, readers, turns: Arc::new(Semaphore::new(turns)), places, fetcher })
    }

    fn settings_for(&self, request: &Request) -> Outcome<Settings> {
        let (mut own, models) = (self.settings.defaults.clone(), &self.settings.models);
        let (turns_pages, turns_lines) = (models.page_orientation.is_some(), models.line_orientation.is_some());
        for (name, asked, is_offered, advice) in [
            (
                "useDocOrientationClassify",
                request.use_doc_orientation_classify,
                turns_pages,
                "needs --page-orientation",
            ),
            ("useTextlineOrientation", request.use_textline_orientation, turns_lines, "needs --line-orientation"),
            ("useDocUnwarping", request.use_doc_unwarping, false, "is not supported"),
            ("returnWordBox", request.return_word_box, false, "is not supported"),
        ] {
            if asked == Some(true) && !is_offered {
                refuse!(BAD_REQUEST, "{name} {advice}");
            }
        }
        if request.file_type > Some(1) {
            refuse!(BAD_REQUEST, "fileType is 0 for a PDF and 1 for a picture");
        }
        own.turn_pages = request.use_doc_orientation_classify.unwrap_or(turns_pages);
        own.turn_lines = request.use_textline_orientation.unwrap_or(turns_lines);
        own.keep_pictures = request.visualize.unwrap_or(self.settings.visualize);
        own.text_det_limit_type =
            request.text_det_limit_type.as_ref().map_or(Ok(own.text_det_limit_type), |it| it.parse())?;
        own.text_det_limit_side_len = request.text_det_limit_side_len.unwrap_or(own.text_det_limit_side_len);
        own.text_det_thresh = request.text_det_thresh.unwrap_or(own.text_det_thresh);
        own.text_det_box_thresh = request.text_det_box_thresh.unwrap_or(own.text_det_box_thresh);
        own.text_det_unclip_ratio = request.text_det_unclip_ratio.unwrap_or(own.text_det_unclip_ratio);
        own.text_rec_score_thresh = request.text_rec_score_thresh.unwrap_or(own.text_rec_score_thresh);
        Ok(own.check().map(|()| own)?)
    }

    fn file(&self, text: &str) -> Outcome<File> {
        if text.bytes().take(12).any(|byte| byte == b':') && !text.starts_with("data:") {
            return self.fetcher.permitted(text).map(File::Remote);
        }
        let text = text.strip_prefix("data:").and_then(|rest| rest.split_once(',')).map_or(text, |(_, rest)| rest);
        // The command `base64` breaks its lines.
        let joined = if text.contains('\n') { Cow::from(text.replace(['\r', '\n'], "")) } else { text.into() };
        match BASE64.decode(&*joined) {
            Ok(bytes) => Ok(File::Sent(bytes.into())),
            Err(_) => refuse!(BAD_REQUEST, "file is neither Base64 nor a URL"),
        }
    }

    fn read(&self, server: &Server, reader: &Reader, file: File, settings: &Settings) -> Outcome<Value> {
        let bytes = match file {
            File::Sent(bytes) => bytes,
            File::Remote(url) => self.fetcher.fetch(&url)?,
        };
        let (is_tiff, most) = (bytes.starts_with(b"II") || bytes.starts_with(b"MM"), self.settings.max_pages);
        // The answer has the boxes of weak lines too.
        let mut every_line = settings.clone();
        every_line.text_rec_score_thresh = 0.0;
        let mut result = result::Document::of(&bytes);
        let mut pages = reader.read(vec![Source::Bytes(bytes)], &every_line)?;
        while let Some(page) = pages.next() {
            result.add(page?, settings)?;
            if (result.pages() as f64 / pages.files_done()).round() > most as f64 {
                refuse!(PAYLOAD_TOO_LARGE, "the file has more than {most} pages");
            }
            server.metrics.pages.inc();
        }
        Ok(result.finish(is_tiff))
    }
}

async fn read(server: Arc<Server>, body: Bytes, id: &mut Option<String>) -> Outcome<Response> {
    let ocr = ocr_of(&server)?;
    let Ok(_place) = ocr.places.try_acquire() else {
        refuse!(SERVICE_UNAVAILABLE, "{} requests are waiting to be read: try again later", server.limits.queue);
    };
    let (file, settings) = converting(body.len(), || -> Outcome<_> {
        let json = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&body);
        let mut request: Request =
            serde_json::from_slice(json).map_err(|cause| Refusal::bad(format!("bad request: {cause}")))?;
        *id = request.log_id.take();
        Ok((ocr.file(&request.file)?, ocr.settings_for(&request)?))
    })?;
    drop(body);
    let (turn, waiting) = (ocr.turns.clone().acquire_owned().await, Arc::new(()));
    let (server, client, id) = (server.clone(), Arc::downgrade(&waiting), log_id(id.clone()));
    let work = move || {
        let (_turn, ocr) = (turn, ocr_of(&server)?);
        let (reader, load) = ocr.readers.iter().min_by_key(|(_, load)| load.load(Relaxed)).expect("there is a device");
        WAITING.set(client);
        load.fetch_add(1, Relaxed);
        let has_gone = || WAITING.with_borrow(|client| client.strong_count() == 0);
        let result = watching(has_gone, || ocr.read(&server, reader, file, &settings));
        load.fetch_sub(1, Relaxed);
        let mut answer = json!({"logId": id, "errorCode": 0, "errorMsg": "Success"});
        answer["result"] = result?;
        Ok(reply(&answer))
    };
    tokio::task::spawn_blocking(work).await.map_err(Refusal::lost)?
}

async fn answer(State(server): State<Arc<Server>>, request: axum::extract::Request) -> Response {
    let (mut id, body) = (None, request.into_parts().0.extensions.remove::<Received>());
    let outcome = read(server, body.map(|own| own.0).unwrap_or_default(), &mut id).await;
    outcome.unwrap_or_else(|refusal| refused(refusal, id))
}
