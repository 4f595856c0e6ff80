//! Whether a light plan runs quicker on the caller's thread alone.
//!
//! Its steps take a few microseconds each, so that depends on how far apart the cores are, which a virtual machine hides and
//! changes. So the other way is tried now and then. Results are the same to the bit.

/// The runs before the first trial and, while trials change nothing, the most between two.
const PAUSES: [u32; 2] = [8, 8192];

/// The runs that each way is judged by. The first of a trial may find the workers asleep, and the caches cold.
const TRIAL_RUNS: u32 = 4;

/// The choice for plans of about one cost.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    prefers_solo: bool,
    pause: u32,
    /// Since the last trial.
    runs: u32,
    /// The least time for a unit of cost: just before the trial, and in it.
    best: [f32; 2],
}

impl Choice {
    pub const FIRST: Self = Self { prefers_solo: false, pause: PAUSES[0], runs: 0, best: [f32::INFINITY; 2] };

    /// For the next run.
    pub fn is_solo(&self) -> bool {
        self.prefers_solo != (self.runs >= self.pause)
    }

    /// Takes that run's time for a unit of cost.
    pub fn record(&mut self, time: f32) {
        if self.runs + TRIAL_RUNS >= self.pause {
            let best = &mut self.best[usize::from(self.runs >= self.pause)];
            *best = best.min(time);
        }
        self.runs += 1;
        let [usual, tried] = self.best;
        let is_hopeless = self.runs >= self.pause + 2 && tried > 1.5 * usual;
        if is_hopeless || self.runs == self.pause + TRIAL_RUNS {
            let pause = if tried < usual { 4 * PAUSES[0] } else { (4 * self.pause).min(PAUSES[1]) };
            *self = Self { prefers_solo: self.prefers_solo != (tried < usual), pause, ..Self::FIRST };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean time of 20,000 runs. The first after a change of ways takes three times as long.
    fn mean(choice: &mut Choice, [shared, solo]: [f32; 2]) -> f32 {
        let mut was_solo = choice.is_solo();
        let run = |_| {
            let time = if choice.is_solo() { solo } else { shared };
            let time = if std::mem::replace(&mut was_solo, choice.is_solo()) == was_solo { time } else { 3.0 * time };
            choice.record(time);
            time
        };
        (0..20_000).map(run).sum::<f32>() / 20_000.0
    }

    #[test]
    fn the_quicker_way_is_found_at_little_cost() {
        for times in [[1.0, 1.1], [1.0, 4.0], [1.1, 1.0], [4.0, 1.0]] {
            assert!(mean(&mut { Choice::FIRST }, times) < 1.01, "{times:?}");
        }
    }

    #[test]
    fn the_choice_follows_a_change() {
        let mut choice = Choice::FIRST;
        for times in [[1.2, 1.0], [1.0, 1.5], [1.2, 1.0]] {
            mean(&mut choice, times);
            assert!(mean(&mut choice, times) < 1.01, "{times:?}");
        }
    }
}
