//! Reads several pages at once, and gives them in order.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use scull::Result;
use scull::hosting::{error, generation, poll, watching};

use crate::input::{Document, Entry, list};
use crate::{Page, Reader, Settings, Source};

/// For each lane. The rest wait as files, so that one slow page does not idle the other lanes.
const PAGES_AHEAD: usize = 2;

thread_local! {
    static CANCELLED: OnceCell<Arc<AtomicBool>> = const { OnceCell::new() };
}

struct Job {
    document: Arc<Document>,
    index: usize,
    result: Sender<Result<Page>>,
}

/// The pages that [`Reader::read`] gives. Dropping it stops the reading.
pub struct Pages {
    reader: Reader,
    settings: Arc<Settings>,
    entries: std::vec::IntoIter<Entry>,
    file_count: usize,
    /// The document that has pages left to start, and the next of them.
    open: Option<(Arc<Document>, usize)>,
    /// Each with the number of files that are done once it is.
    started: VecDeque<(Receiver<Result<Page>>, f64)>,
    files_done: f64,
    /// `None` once it is dropped.
    jobs: Option<Sender<Job>>,
    queue: Arc<Mutex<Receiver<Job>>>,
    lanes: Vec<JoinHandle<()>>,
    cancelled: Arc<AtomicBool>,
    generation: u64,
}

/// A decoder's panic on a damaged file fails that file alone.
fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(error!(Input, "reading it failed unexpectedly")))
}

impl Pages {
    pub(crate) fn new(reader: Reader, sources: Vec<Source>, settings: Settings) -> Result<Self> {
        let (entries, (jobs, queue)) = (list(sources)?, mpsc::channel());
        Ok(Self {
            reader,
            settings: Arc::new(settings),
            file_count: entries.len(),
            entries: entries.into_iter(),
            open: None,
            started: VecDeque::new(),
            files_done: 0.0,
            jobs: Some(jobs),
            queue: Arc::new(Mutex::new(queue)),
            lanes: Vec::new(),
            cancelled: Arc::default(),
            generation: generation(),
        })
    }

    /// The files in all, with those in folders.
    pub fn file_count(&self) -> usize {
        self.file_count
    }

    /// The files whose pages have been given. The fraction counts the pages of the next.
    pub fn files_done(&self) -> f64 {
        self.files_done
    }

    fn add_lane(&mut self) -> Result<()> {
        let (reader, settings) = (self.reader.clone(), self.settings.clone());
        let (queue, cancelled) = (self.queue.clone(), self.cancelled.clone());
        let serve = move || {
            CANCELLED.with(|own| _ = own.set(cancelled));
            let is_cancelled = || CANCELLED.with(|own| own.get().is_some_and(|flag| flag.load(Relaxed)));
            let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            while let Some(Job { document, index, result }) = next().filter(|_| !is_cancelled()) {
                let page = watching(is_cancelled, || caught(|| reader.0.read_page(&document, index, &settings)));
                _ = result.send(page.map_err(|error| error.at(document.place(index))));
            }
        };
        // Decoders recurse over what a file nests.
        let lane = thread::Builder::new().name("scull-ocr".into()).stack_size(16 << 20).spawn(serve);
        lane.map(|lane| self.lanes.push(lane)).map_err(|cause| error!(Memory, "no thread could be started: {cause}"))
    }

    /// False if no page is left to start.
    fn start_next(&mut self) -> bool {
        let opened = self.open.take().map(Ok).or_else(|| {
            let Entry { label, source } = self.entries.next()?;
            let document = caught(|| Document::open(source?, &label, &self.settings));
            Some(document.map(|document| (Arc::new(document), 0)).map_err(|error| error.at(label)))
        });
        let (Some(opened), (result, receiver)) = (opened, mpsc::channel()) else { return false };
        let lane = if self.lanes.len() < self.reader.0.lanes { self.add_lane() } else { Ok(()) };
        let mut done = (self.file_count - self.entries.len()) as f64;
        match lane.or_else(|error| if self.lanes.is_empty() { Err(error) } else { Ok(()) }).and(opened) {
            Ok((document, index)) => {
                done -= 1.0 - (index + 1) as f64 / document.page_count() as f64;
                self.open = (index + 1 < document.page_count()).then(|| (document.clone(), index + 1));
                _ = self.jobs.as_ref().map(|jobs| jobs.send(Job { document, index, result }));
            }
            Err(error) => _ = result.send(Err(error)),
        }
        self.started.push_back((receiver, done));
        true
    }
}

impl Iterator for Pages {
    type Item = Result<Page>;

    /// After an interruption, the next call goes on with the same page.
    fn next(&mut self) -> Option<Result<Page>> {
        if self.generation != generation() {
            let unfinished = self.jobs.take().map(std::mem::forget);
            return unfinished.map(|()| Err(error!(Input, "these pages are being read by the parent of this process")));
        }
        while self.started.len() < PAGES_AHEAD * self.reader.0.lanes && self.start_next() {}
        let (receiver, done) = self.started.front()?;
        let page = loop {
            if let Err(interruption) = poll() {
                return Some(Err(interruption));
            }
            match receiver.recv_timeout(Duration::from_millis(50)) {
                Ok(page) => break page,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break Err(error!(Input, "a page's thread has ended")),
            }
        };
        self.files_done = *done;
        self.started.pop_front();
        Some(page)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.cancelled.store(true, Relaxed);
        let own = (self.jobs.take(), std::mem::take(&mut self.started), std::mem::take(&mut self.lanes));
        if self.generation != generation() {
            // The threads are the parent's, and one may have held a channel's lock.
            return std::mem::forget(own);
        }
        drop((own.0, own.1));
        own.2.into_iter().for_each(|lane| _ = lane.join());
    }
}
