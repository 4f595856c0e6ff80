//! Runs cases on a backend, and says what went wrong.

use std::any::Any;
use std::fmt::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use scull_compile::{Backend, Program, passes};
use scull_ir::{Graph, Op, Precision, Tensor};

use crate::{Case, cases};

/// Later failures are listed without their graphs, which keeps the report readable when everything fails.
const FAILURES_IN_FULL: usize = 5;

/// Optimises and loads a case, runs its feeds in order on one execution, and compares each output with what the
/// reference gives for the graph as it was built. A panic is a failure, and so is a node that falls back to the
/// reference. The error's first line says what failed; the optimised graph follows.
pub fn check_case(case: &Case, backend: &dyn Backend, precision: Precision) -> Result<(), String> {
    check(case, backend, precision, &[])
}

/// Checks a family's cases for each seed as [`check_case`] does, and panics with a list of all that fail.
///
/// A node may fall back if its operator's name or the backend's reason contains an entry of `may_fall_back`, so `""`
/// allows them all.
#[track_caller]
pub fn check_family(
    family: &str,
    seeds: Range<u64>,
    backend: &dyn Backend,
    precision: Precision,
    may_fall_back: &[&str],
) {
    let results =
        seeds.flat_map(|seed| cases(family, seed)).map(|case| check(&case, backend, precision, may_fall_back));
    let results: Vec<_> = results.collect();
    assert!(!results.is_empty(), "the range of seeds is empty");
    let failures = results.iter().filter_map(|result| result.as_ref().err()).enumerate();
    let failures: Vec<&str> = failures
        .map(|(index, text)| if index < FAILURES_IN_FULL { text } else { text.lines().next().unwrap_or(text) })
        .collect();
    let (failed, total, device) = (failures.len(), results.len(), backend.description());
    assert!(failures.is_empty(), "{failed} of {total} cases fail on {device} in {precision}:\n{}", failures.join("\n"));
}

/// Checks the families of random graphs. `SCULL_RANDOM_SEEDS=FIRST..END` replaces `seeds` for a longer search.
#[track_caller]
pub fn check_random_graphs(seeds: Range<u64>, backend: &dyn Backend, precision: Precision) {
    let parse = |text: String| {
        let (first, end) = text.split_once("..")?;
        Some(first.parse().ok()?..end.parse().ok()?)
    };
    let given = std::env::var("SCULL_RANDOM_SEEDS").map(|text| parse(text).expect("SCULL_RANDOM_SEEDS is FIRST..END"));
    let seeds = given.unwrap_or(seeds);
    for family in ["random", "exact", "outliers"] {
        check_family(family, seeds.clone(), backend, precision, &[]);
    }
}

fn check(case: &Case, backend: &dyn Backend, precision: Precision, may_fall_back: &[&str]) -> Result<(), String> {
    let mut listing = String::new();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let graph =
            passes::optimise_for(case.graph.clone(), backend).map_err(|error| format!("optimising: {error}"))?;
        for graph in [&graph.usual].into_iter().chain(&graph.general) {
            listing += &describe(graph);
            graph.verify().map_err(|error| format!("the optimised graph is invalid: {error}"))?;
        }
        let program = Program::load(graph, backend).map_err(|error| format!("loading: {error}"))?;
        run_feeds(case, &program, precision)?;
        let fallbacks = program.summary().fallbacks.iter().map(|node| format!("{} ({})", node.origin, node.reason));
        let refused: Vec<_> = fallbacks.filter(|text| !may_fall_back.iter().any(|part| text.contains(part))).collect();
        if refused.is_empty() { Ok(()) } else { Err(format!("fell back to the reference: {}", refused.join(", "))) }
    }));
    let outcome = outcome.unwrap_or_else(|payload| Err(format!("panicked: {}", panic_message(&*payload))));
    outcome.map_err(|failure| format!("{}: {failure}\n{listing}", case.name))
}

fn run_feeds(case: &Case, program: &Program, precision: Precision) -> Result<(), String> {
    let mut execution = program.start().map_err(|error| format!("starting: {error}"))?;
    let mut answers: Vec<Vec<Tensor>> = Vec::new();
    for (index, feed) in case.feeds.iter().enumerate() {
        let inputs: Vec<&Tensor> = feed.iter().collect();
        let shapes: Vec<&[usize]> = feed.iter().map(Tensor::shape).collect();
        let place = format!("feed {index} {shapes:?}");
        let expected = match case.feeds[..index].iter().position(|earlier| earlier == feed) {
            Some(earlier) => answers[earlier].clone(),
            None => {
                scull_reference::run(&case.graph, &inputs).map_err(|error| format!("{place}: reference: {error}"))?
            }
        };
        let mut actual = execution.run(&inputs).map_err(|error| format!("{place}: {error}"))?;
        if actual.len() != expected.len() {
            return Err(format!("{place}: expected {} outputs, found {}", expected.len(), actual.len()));
        }
        for (output, (expected, actual)) in expected.iter().zip(&actual).enumerate() {
            let outcome = case.strictness.compare(expected, actual, precision);
            outcome.map_err(|error| format!("{place}, output {output}: {error}"))?;
        }
        // The next run gets this memory back, and must not pass on what it finds there.
        actual.iter_mut().for_each(|tensor| tensor.bytes_mut().fill(0xff));
        answers.push(expected);
    }
    Ok(())
}

/// The printed graph, and the attributes that printing leaves out.
fn describe(graph: &Graph) -> String {
    let mut text: String = graph.to_string().lines().flat_map(|line| ["    ", line, "\n"]).collect();
    for op in graph.nodes().iter().map(|node| &node.op) {
        if !op.parameters().is_empty() || matches!(op, Op::Resize(_) | Op::Attention(_)) {
            writeln!(text, "    where {op:?}").expect("writing to a string cannot fail");
        }
    }
    text
}

fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use scull_compile::backend::{Call, Executable, Offer, Peaks, Remote, Runner, StepTime, Usage, Workspace};
    use scull_compile::schedule::Schedule;
    use scull_ir::{Node, Result, error};

    use super::*;

    #[derive(Clone, Copy, PartialEq)]
    enum Faulty {
        RefusesAll,
        WritesNothing,
        Panics,
    }

    impl Backend for Faulty {
        fn description(&self) -> String {
            "a faulty device".into()
        }

        fn offer(&self) -> Offer {
            Offer::PLAIN
        }

        fn refusal(&self, _: &Graph, _: &Node) -> Option<String> {
            (*self == Self::RefusesAll).then(|| "no kernel".into())
        }

        fn load(&self, _: Vec<Schedule>) -> Result<Box<dyn Executable>> {
            Ok(Box::new(*self))
        }

        fn peaks(&self) -> Result<Peaks> {
            Err(error!(Unsupported, "nothing to measure"))
        }
    }

    impl Executable for Faulty {
        fn weight_bytes(&self) -> usize {
            0
        }

        fn workspace(&self) -> Result<Arc<dyn Workspace>> {
            Ok(Arc::new(*self))
        }

        fn runner(&self, _: usize, _: &Arc<dyn Workspace>) -> Result<Box<dyn Runner>> {
            Ok(Box::new(*self))
        }
    }

    impl Workspace for Faulty {
        fn bytes(&self) -> usize {
            0
        }

        fn remote(&self) -> Option<&dyn Remote> {
            None
        }
    }

    impl Runner for Faulty {
        fn run(&mut self, _: Call<'_>) -> Result<()> {
            assert!(*self != Self::Panics, "out of bounds");
            Ok(())
        }

        fn profile(&mut self, _: Call<'_>, _: usize) -> Result<Vec<StepTime>> {
            Ok(Vec::new())
        }

        fn repeat_resident(&mut self) -> Result<bool> {
            Ok(false)
        }

        fn usage(&self) -> Usage {
            Usage::default()
        }
    }

    #[test]
    fn each_kind_of_fault_is_reported_with_the_graph() {
        let case = &cases("softmax", 0)[0];
        for (backend, expected) in [
            (Faulty::RefusesAll, "fell back to the reference: Softmax '0' (no kernel)"),
            (Faulty::WritesNothing, "feed 0 [["),
            (Faulty::Panics, "panicked: out of bounds"),
        ] {
            let report = check_case(case, &backend, Precision::F32).unwrap_err();
            assert!(report.starts_with(&format!("softmax/rows/0 seed 0: {expected}")), "{report}");
            assert!(report.contains("= Softmax(x0)"), "{report}");
        }
    }

    #[test]
    fn a_fallback_is_allowed_by_operator_or_reason() {
        for allowed in ["Softmax", "no kernel"] {
            assert_eq!(check(&cases("softmax", 0)[0], &Faulty::RefusesAll, Precision::F32, &[allowed]), Ok(()));
        }
    }

    #[test]
    #[should_panic(expected = "40 of 40 cases fail on a faulty device in f32")]
    fn a_family_goes_on_after_a_failure() {
        check_family("softmax", 0..2, &Faulty::WritesNothing, Precision::F32, &[]);
    }
}
