//! `scull bench`.

use std::time::{Duration, Instant};

use clap::Args;
use scull::hosting::ensure;
use scull::{Bindings, Context, Device, Model, Result};
use serde_json::{Map, Value};

use crate::inputs::{Feed, InputArgs};
use crate::{ModelArgs, megabytes, printable};

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
    /// Timed runs [default: as many as fit in two seconds, from 10 to 1000]. With ranges, the number of shapes
    /// [default: 100]
    #[arg(long, value_name = "N")]
    runs: Option<std::num::NonZeroUsize>,
    /// Untimed runs before a shape is timed as warm
    #[arg(long, value_name = "N", default_value_t = 5)]
    warmup: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

type Figures = Vec<(&'static str, f64)>;

impl Bench {
    pub fn execute(self, lines: &mut Vec<String>) -> Result<()> {
        let resident = |name| peak_resident_bytes().map(|bytes| (name, megabytes(bytes)));
        let idle = resident("idle_mb");
        let (model, load_ms) = timed(|| self.model.load())?;
        let mut figures = vec![("load_ms", load_ms)];
        let mut context = if self.inputs.has_ranges() {
            self.unseen(&model, &mut figures)?
        } else {
            self.warm(&model, &mut figures)?
        };
        figures.extend(context.packing()?.map(|_| ("arena_mb", megabytes(context.arena_bytes()))));
        figures.extend(idle.into_iter().chain(resident("peak_mb")));

        let mut report = vec![
            ("device", model.device_description().into()),
            ("precision", self.model.runtime.precision.to_string().into()),
            ("made_up", self.inputs.made_up(&model).into()),
        ];
        let number = |name, value: f64| match name {
            "shapes" => Value::from(value as u64),
            _ => Value::from((value * 1e4).round() / 1e4),
        };
        report.extend(figures.into_iter().map(|(name, value)| (name, number(name, value))));
        if self.json {
            let object: Map<_, _> = report.into_iter().map(|(name, value)| (name.to_string(), value)).collect();
            lines.push(Value::Object(object).to_string());
        } else {
            let plain = |value: &Value| printable(&value.as_str().map_or_else(|| value.to_string(), String::from));
            lines.extend(report.iter().map(|(name, value)| format!("{name:<17} {}", plain(value))));
        }
        Ok(())
    }

    /// One shape, repeated.
    fn warm(&self, model: &Model, figures: &mut Figures) -> Result<Context> {
        let feed = self.inputs.feed(model)?;
        let inputs = feed.named();
        let (mut context, first_ms) = first_run(model, &feed)?;
        context.tune(&inputs)?;
        (0..self.warmup).try_for_each(|_| context.run(&inputs).map(drop))?;
        let times = self.repeat(|| context.run(&inputs).map(drop))?;
        figures.extend([("first_ms", first_ms), ("min_ms", quantile(&times, 0.0))]);
        figures.extend([("median_ms", quantile(&times, 0.5)), ("p99_ms", quantile(&times, 0.99))]);
        if model.gpu().is_some() {
            context.run_with(Bindings::from_iter(inputs).whole().tuned())?;
        }
        if context.repeat_resident()? {
            figures.push(("resident_ms", quantile(&self.repeat(|| context.repeat_resident().map(drop))?, 0.5)));
        }
        Ok(context)
    }

    /// Shapes that never repeat, and the same shapes warm. On a GPU, a shape that repeats starts tuning in the
    /// background, so the warm runs come in a later pass. Elsewhere each follows its first run, which cancels drift.
    fn unseen(&self, model: &Model, figures: &mut Figures) -> Result<Context> {
        let draws = self.inputs.draws(self.runs.map_or(100, |runs| runs.get()).saturating_add(1));
        ensure!(draws.len() > 1, Input, "the ranges hold only one shape");
        let (mut context, first_ms) = first_run(model, &self.inputs.feed_for(model, &draws[0])?)?;
        let mut time = |draw, untimed: usize| -> Result<f64> {
            let feed = self.inputs.feed_for(model, draw)?;
            let inputs = feed.named();
            (0..untimed).try_for_each(|_| context.run(&inputs).map(drop))?;
            Ok(timed(|| context.run(&inputs))?.1)
        };
        let (mut unseen, mut warm) = (Vec::new(), Vec::new());
        let pass = if matches!(self.model.runtime.device, Some(Device::Gpu(_))) { draws.len() } else { 1 };
        for draws in draws[1..].chunks(pass) {
            for (times, untimed) in [(&mut unseen, 0), (&mut warm, self.warmup.max(1))] {
                draws.iter().try_for_each(|draw| time(draw, untimed).map(|ms| times.push(ms)))?;
            }
        }
        let ratios: Vec<f64> = unseen.iter().zip(&warm).map(|(unseen, warm)| unseen / warm).collect();
        figures.extend([("first_ms", first_ms), ("shapes", unseen.len() as f64)]);
        figures.extend([("median_ms", quantile(&unseen, 0.5)), ("p99_ms", quantile(&unseen, 0.99))]);
        figures.extend([("warm_median_ms", quantile(&warm, 0.5)), ("warm_p99_ms", quantile(&warm, 0.99))]);
        figures.extend([("median_over_warm", quantile(&ratios, 0.5)), ("p99_over_warm", quantile(&ratios, 0.99))]);
        Ok(context)
    }

    fn repeat(&self, mut run: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
        let (start, mut times) = (Instant::now(), Vec::new());
        let wants_more = |done: usize| match self.runs {
            Some(runs) => done < runs.get(),
            None => done < 10 || (done < 1000 && start.elapsed() < Duration::from_secs(2)),
        };
        while wants_more(times.len()) {
            times.push(timed(&mut run)?.1);
        }
        Ok(times)
    }
}

fn first_run(model: &Model, feed: &Feed) -> Result<(Context, f64)> {
    timed(|| {
        let mut context = model.context()?;
        context.run(&feed.named())?;
        Ok(context)
    })
}

/// A call's result, and its time in milliseconds.
fn timed<T>(call: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    let result = call()?;
    Ok((result, start.elapsed().as_secs_f64() * 1e3))
}

/// The nearest-rank quantile of some values, of which there is at least one.
fn quantile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * fraction).ceil() as usize).saturating_sub(1)]
}

/// `None` where there is no `/proc`. `getrusage` would not do: it counts the parent's peak too.
fn peak_resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes: usize = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kilobytes * 1024)
}
