//! One model's queue, and the threads that empty it.
//!
//! A thread that is free takes the oldest request at once, with all those behind it that can be joined to it. So batches
//! form only while the devices are busy, and nothing waits for company.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use bytes::Bytes;
use scull::hosting::{error, watching};
use scull::{Bindings, DType, Model, Tensor, TensorPool};
use tokio::sync::oneshot;

use crate::Limits;
use crate::metrics::ModelMetrics;
use crate::refusal::{Outcome, Refusal, refuse};

/// Of a joined run's inputs.
const MAX_JOINED_BYTES: usize = 64 << 20;
/// One copies while the other computes. More would only make the batches smaller.
const GPU_LANES: usize = 2;

/// A tensor as it travels: little-endian and row-major, with exactly the bytes of its shape.
#[derive(Clone)]
pub struct Array {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

struct Job {
    /// In the order of their names.
    inputs: Vec<Array>,
    /// The size of the first axis, if it may be joined with others.
    items: Option<usize>,
    arrival: Instant,
    reply: oneshot::Sender<Outcome<Vec<Array>>>,
}

struct Shared {
    /// `None` once the batcher is dropped.
    queue: Mutex<Option<VecDeque<Job>>>,
    arrived: Condvar,
    limits: Limits,
    metrics: ModelMetrics,
}

pub struct Batcher {
    shared: Arc<Shared>,
    may_join: bool,
}

thread_local! {
    /// The requests of this thread's run.
    static RUNNING: RefCell<Vec<Job>> = const { RefCell::new(Vec::new()) };
}

struct Elements(Tensor);

impl AsRef<[u8]> for Elements {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Job {
    fn bytes(&self) -> usize {
        self.inputs.iter().map(|input| input.bytes.len()).sum()
    }

    fn is_like(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Array, &Array)| (&a.name, a.dtype, &a.shape[1..]) == (&b.name, b.dtype, &b.shape[1..]);
        self.items.and(other.items).is_some()
            && self.inputs.len() == other.inputs.len()
            && self.inputs.iter().zip(&other.inputs).all(is_same)
    }
}

impl Batcher {
    /// `copies` are one model, on different devices.
    pub fn start(copies: &[Model], limits: Limits, metrics: ModelMetrics) -> scull::Result<Self> {
        let shared = Shared { queue: Mutex::new(Some(VecDeque::new())), arrived: Condvar::new(), limits, metrics };
        let batcher = Self { shared: Arc::new(shared), may_join: copies.iter().all(Model::has_independent_items) };
        for model in copies {
            for _ in 0..if model.gpu().is_some() { GPU_LANES } else { 1 } {
                let (shared, model) = (batcher.shared.clone(), model.clone());
                let builder = std::thread::Builder::new().name("scull-serve".into()).stack_size(16 << 20);
                let started = builder.spawn(move || shared.work(&model));
                started.map_err(|cause| error!(Memory, "cannot start a thread: {cause}"))?;
            }
        }
        Ok(batcher)
    }

    pub fn may_join(&self) -> bool {
        self.may_join
    }

    /// All the model's outputs. Dropping the future abandons the request.
    pub async fn run(&self, mut inputs: Vec<Array>) -> Outcome<Vec<Array>> {
        inputs.sort_by(|a, b| a.name.cmp(&b.name));
        let first = inputs.first().and_then(|input| input.shape.first());
        let is_batch = self.may_join && inputs.iter().all(|input| input.shape.first() == first);
        let (items, (reply, answer)) = (first.copied().filter(|&items| is_batch && items > 0), oneshot::channel());
        if let Some(queue) = &mut *self.shared.lock() {
            let most = self.shared.limits.queue;
            if queue.len() >= most {
                self.shared.sweep(queue);
            }
            if queue.len() >= most {
                refuse!(SERVICE_UNAVAILABLE, "{most} requests are waiting for this model: try again later");
            }
            queue.push_back(Job { inputs, items, arrival: Instant::now(), reply });
            self.shared.metrics.queued.inc();
        }
        self.shared.arrived.notify_one();
        let _sweeping = Sweeping(&self.shared);
        let outcome = answer.await;
        std::mem::forget(_sweeping);
        outcome.map_err(Refusal::lost)?
    }
}

/// Frees an abandoned request at once, since the budget no longer counts it.
struct Sweeping<'a>(&'a Shared);

impl Drop for Sweeping<'_> {
    fn drop(&mut self) {
        self.0.lock().iter_mut().for_each(|queue| self.0.sweep(queue));
    }
}

impl Drop for Batcher {
    fn drop(&mut self) {
        self.shared.lock().take();
        self.shared.arrived.notify_all();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Option<VecDeque<Job>>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn sweep(&self, queue: &mut VecDeque<Job>) {
        let before = queue.len();
        queue.retain(|job| !job.reply.is_closed());
        self.metrics.abandoned.inc_by((before - queue.len()) as u64);
        self.metrics.queued.dec_by((before - queue.len()) as i64);
    }

    fn next_batch(&self) -> Option<Vec<Job>> {
        let waited = self.arrived.wait_while(self.lock(), |queue| queue.as_ref().is_some_and(VecDeque::is_empty));
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        let queue = state.as_mut()?;
        let mut batch = vec![queue.pop_front()?];
        let (mut items, mut bytes) = (batch[0].items.unwrap_or(usize::MAX), batch[0].bytes());
        for job in if items < self.limits.batch { std::mem::take(queue) } else { VecDeque::new() } {
            let joined = (items.saturating_add(job.items.unwrap_or(0)), bytes + job.bytes());
            if joined.0 <= self.limits.batch && joined.1 <= MAX_JOINED_BYTES && job.is_like(&batch[0]) {
                (items, bytes) = joined;
                batch.push(job);
            } else {
                queue.push_back(job);
            }
        }
        self.metrics.queued.dec_by(batch.len() as i64);
        Some(batch)
    }

    fn work(&self, model: &Model) {
        let pools = Vec::from_iter(model.inputs().iter().map(|_| model.input_pool()));
        while let Some(batch) = self.next_batch() {
            batch.iter().for_each(|job| self.metrics.queue_seconds.observe(job.arrival.elapsed().as_secs_f64()));
            self.answer(model, &pools, batch);
        }
    }

    fn answer(&self, model: &Model, pools: &[TensorPool], mut batch: Vec<Job>) {
        let (start, count) = (Instant::now(), batch.len());
        batch.retain(|job| !job.reply.is_closed());
        self.metrics.abandoned.inc_by((count - batch.len()) as u64);
        if batch.is_empty() {
            return;
        }
        RUNNING.set(batch);
        let all_have_gone = || RUNNING.with_borrow(|batch| batch.iter().all(|job| job.reply.is_closed()));
        let run = || watching(all_have_gone, || RUNNING.with_borrow(|batch| run_joined(model, pools, batch)));
        let outcome = catch_unwind(AssertUnwindSafe(run));
        let mut batch = RUNNING.take();
        self.metrics.run_seconds.observe(start.elapsed().as_secs_f64());
        self.metrics.run_requests.observe(batch.len() as f64);
        let outcomes = match outcome {
            Ok(Ok(outputs)) => outputs.into_iter().map(Ok).collect(),
            Ok(Err(error)) if batch.len() == 1 => vec![Err(error.into())],
            Err(_) if batch.len() == 1 => return,
            // Halving finds the one at fault in a few runs.
            _ => {
                let later = batch.split_off(batch.len() / 2);
                return [batch, later].into_iter().for_each(|half| self.answer(model, pools, half));
            }
        };
        for (job, outcome) in batch.into_iter().zip(outcomes) {
            self.metrics.abandoned.inc_by(job.reply.send(outcome).is_err().into());
        }
    }
}

/// Each request's outputs.
fn run_joined(model: &Model, pools: &[TensorPool], batch: &[Job]) -> scull::Result<Vec<Vec<Array>>> {
    let total: usize = batch.iter().filter_map(|job| job.items).sum();
    let mut bindings = Bindings::new();
    for (index, Array { name, dtype, shape, bytes }) in batch[0].inputs.iter().enumerate() {
        if batch.len() == 1 {
            bindings = bindings.input(name, Tensor::from_owner(*dtype, shape, bytes.clone())?);
            continue;
        }
        let mut joined = pools[index % pools.len()].take(*dtype, &[&[total], &shape[1..]].concat())?;
        let mut rest = joined.as_bytes_mut();
        for part in batch.iter().map(|job| &job.inputs[index].bytes) {
            rest.split_off_mut(..part.len()).expect("the parts have one shape").copy_from_slice(part);
        }
        bindings = bindings.input(name, joined);
    }
    let mut results = vec![Vec::new(); batch.len()];
    // The other lane's run hides the copies of a joined one.
    let outputs = model.run_with(if batch.len() > 1 { bindings.whole() } else { bindings })?;
    for (info, output) in model.outputs().iter().zip(outputs) {
        let output = output.into_host()?;
        let (dtype, whole) = (output.dtype(), output.shape().to_vec());
        let mut rest = Bytes::from_owner(Elements(output));
        let item_bytes = rest.len() / total.max(1);
        for (job, own) in batch.iter().zip(&mut results) {
            let (shape, length) = match job.items.filter(|_| batch.len() > 1) {
                Some(items) => ([&[items], &whole[1..]].concat(), items * item_bytes),
                None => (whole.clone(), rest.len()),
            };
            own.push(Array { name: info.name.clone(), dtype, shape, bytes: rest.split_to(length) });
        }
    }
    Ok(results)
}
