//! Settles close contests by the time of the whole run.
//!
//! Repeated alone, a kernel finds its weights in the cache, and has only itself for a neighbour. In a run it shares the chip with the
//! kernels before and after it, which can change the order of candidates that were close.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use scull_compile::tuning::{Entry, Key, Store};
use scull_device::Graph;
use scull_ir::Result;

use super::search::Search;
use crate::OnDevice;
use crate::launch::{Binder, Launch, Named, Pick, capture, queue_all};

/// A challenger took at most this many times as long as the winner did alone, and is among so many.
const CLOSE: f32 = 1.4;
const CHALLENGERS: usize = 6;
const SAMPLES: usize = 5;
/// For all of a shape's trials. Runs that are long enough to use it up gain least from their neighbours.
const MOST_TIME: Duration = Duration::from_millis(1500);

/// A problem that this search has timed.
pub struct Contest<'a> {
    pub store: &'a Store,
    pub key: Key,
    /// The winner, and then the others from the fastest.
    pub field: Vec<Entry>,
    /// Those that have this problem.
    pub tasks: Vec<usize>,
}

impl Contest<'_> {
    fn microseconds(&self) -> f32 {
        self.field[0].microseconds * self.tasks.len() as f32
    }

    fn challengers(&self) -> impl Iterator<Item = &Entry> {
        let limit = CLOSE * self.field[0].microseconds;
        self.field[1..].iter().take(CHALLENGERS).filter(move |entry| entry.microseconds <= limit)
    }
}

/// The graph of a run, with the library plans that it needs.
struct Run {
    graph: Graph,
    _launches: Vec<Launch>,
}

/// Times in rising order.
type Samples = [f32; SAMPLES];

/// Other work on the device scatters the times, and then nothing wins.
fn is_clearly_faster(challenger: &Samples, holder: &Samples) -> bool {
    challenger[SAMPLES / 2] < holder[0]
}

impl Search<'_> {
    /// Takes the weightiest problems first, and changes their picks and stored choices.
    pub(super) fn settle_in_whole_runs(
        &mut self,
        mut contests: Vec<Contest>,
        picks: &mut HashMap<usize, Named>,
    ) -> Result<()> {
        let (tasks, start) = (&self.binder.resident.plan.tasks, Instant::now());
        contests.retain(|contest| contest.challengers().next().is_some());
        contests.sort_by(|a, b| b.microseconds().total_cmp(&a.microseconds()));
        if contests.is_empty() || tasks.len() == 1 || tasks.iter().any(|task| task.needs_handle()) {
            return Ok(());
        }
        for contest in &contests {
            for entry in contest.challengers() {
                if (self.cancelled)() || start.elapsed() > MOST_TIME {
                    return Ok(());
                }
                let restore =
                    |&task: &usize| Some((task, self.restore(&tasks[task], entry.choice.clone(), &contest.key)?));
                let Some(changes) = contest.tasks.iter().map(restore).collect::<Option<Vec<_>>>() else { continue };
                let mut tried = picks.clone();
                tried.extend(changes);
                let needs = picks.values().chain(tried.values()).map(|(_, pick)| pick.workspace_bytes());
                let workspace = self.workspace_of(needs.max().unwrap_or(0))?;
                let (holder, challenger) = (self.whole_run(picks, workspace)?, self.whole_run(&tried, workspace)?);
                // A card is quickest after a pause, so each goes first once.
                let (first, second) = (self.sample(&challenger)?, self.sample(&holder)?);
                if is_clearly_faster(&first, &second) && self.wins_after(&holder, &challenger)? {
                    tracing::debug!("{}: {} wins in the whole run", contest.key.problem, entry.choice);
                    contest.store.insert(contest.key.clone(), entry.clone());
                    *picks = tried;
                }
            }
        }
        Ok(())
    }

    fn whole_run(&self, picks: &HashMap<usize, Named>, workspace: u64) -> Result<Run> {
        let is_in_order = picks.values().all(|(_, pick)| matches!(pick, Pick::Own(_)));
        let (binder, mut launches) = (Binder { is_in_order, ..self.binder }, Vec::new());
        for (index, task) in binder.tasks() {
            let pick = picks.get(&index).map_or_else(|| Pick::Own(binder.first_choice(task)), |(_, pick)| pick.clone());
            launches.extend(pick.launches(&binder, task, workspace)?);
        }
        // SAFETY: a capture runs nothing.
        let graph = capture(&self.stream, || unsafe { queue_all(&launches, &self.stream) })?;
        Ok(Run { graph, _launches: launches })
    }

    fn wins_after(&self, holder: &Run, challenger: &Run) -> Result<bool> {
        let first = self.sample(holder)?;
        Ok(is_clearly_faster(&self.sample(challenger)?, &first))
    }

    /// The runs are queued together, which leaves the host's part out of their times.
    fn sample(&self, run: &Run) -> Result<Samples> {
        let events = (0..=SAMPLES).map(|_| self.stream.device().event()).collect::<Result<Vec<_>, _>>().on_device()?;
        // SAFETY: the arena, the counters and the workspace are the search's own, and the wait follows at once.
        let queued = events
            .iter()
            .try_for_each(|event| unsafe { run.graph.launch(&self.stream) }.and(self.stream.record(event)));
        queued.and(self.stream.synchronize()).on_device()?;
        let mut samples = [0.0; SAMPLES];
        for (sample, pair) in samples.iter_mut().zip(events.windows(2)) {
            *sample = pair[1].milliseconds_since(&pair[0]).on_device()?;
        }
        samples.sort_by(f32::total_cmp);
        Ok(samples)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lead_within_the_scatter_does_not_count() {
        let holder = [10.0, 10.1, 10.1, 10.2, 30.0];
        assert!(is_clearly_faster(&[9.8, 9.8, 9.9, 12.0, 40.0], &holder));
        assert!(!is_clearly_faster(&[7.0, 9.0, 10.0, 10.0, 10.0], &holder));
    }
}
