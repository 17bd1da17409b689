//! Replays what LiteRT and TFLite Micro computed for the cases in `tests/oracle`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use bytes::Bytes;
use serde::Deserialize;

use crate::model::ir::{GraphId, Model, ValueId};
use crate::model::schema::TensorType;
use crate::model::tensor::Tensor;
use crate::runtime::interpreter::{Program, Worker};
use crate::runtime::target::Rounding;
use crate::support::error::{Context, Result, ensure};
use crate::tflite;

/// Where something starts and ends in the archive's data.
type Place = (usize, usize);
/// The shapes and contents of the inputs, or of the outputs, of one run.
type Run = Vec<(Vec<usize>, Place)>;

#[derive(Deserialize)]
struct Entry {
    name: String,
    model: Place,
    tolerance: f32,
    steps: u64,
    inputs: Vec<Run>,
    expected: BTreeMap<String, Vec<Run>>,
}

struct Case {
    entry: Entry,
    data: Bytes,
}

impl Case {
    fn bytes(&self, (start, end): Place) -> Bytes {
        self.data.slice(start..end)
    }

    /// A copy, as the archive does not keep alignment.
    fn file(&self) -> Bytes {
        Bytes::copy_from_slice(&self.bytes(self.entry.model))
    }

    fn model(&self) -> Result<Model> {
        tflite::import(&self.file())
    }

    fn tensors(&self, model: &Model, ids: &[ValueId], run: &Run) -> Result<Vec<Tensor>> {
        let tensor = |(&id, (shape, place)): (&ValueId, &(Vec<usize>, Place))| {
            Tensor::shared(model.graphs[0][id].dtype, shape, &self.bytes(*place))
        };
        ids.iter().zip(run).map(tensor).collect()
    }

    fn replay(&self, rounding: Rounding, expected: &[Run]) -> Result<()> {
        let model = self.model()?;
        let program = Program::new(&model, rounding);
        let graph = &model.graphs[0];
        let mut worker = Worker::default();
        for (inputs, outputs) in self.entry.inputs.iter().zip(expected) {
            let inputs = self.tensors(&model, &graph.inputs, inputs)?;
            let found = program.run(&mut worker, GraphId::new(0), inputs, &mut ())?;
            let expected = self.tensors(&model, &graph.outputs, outputs)?;
            for (position, (found, expected)) in found.iter().zip(&expected).enumerate() {
                self.compare(found, expected).at(|| format!("output {position}"))?;
            }
        }
        Ok(())
    }

    fn compare(&self, found: &Tensor, expected: &Tensor) -> Result<()> {
        ensure!(found.shape() == expected.shape(), "expected {expected:?}, found {found:?}");
        if let (Ok(found), Ok(expected)) = (found.to_i64(), expected.to_i64()) {
            return agree(&found, &expected, |a, b| a.abs_diff(b) <= self.entry.steps);
        }
        let [found, expected] = [found, expected].map(|tensor| match tensor.dtype() {
            TensorType::COMPLEX64 => Ok(tensor.cast().into()),
            _ => tensor.to_f32(),
        });
        let found = found?;
        let expected = expected?;
        // Masks would swamp the mean.
        let ordinary: Vec<_> = expected.iter().map(|x| x.abs()).filter(|&x| x < 1e30).collect();
        let mean = ordinary.iter().sum::<f32>() / ordinary.len().max(1) as f32;
        agree(&found, &expected, |a, b| {
            let close = (a - b).abs() / (b.abs() + mean) <= self.entry.tolerance;
            close || a == b || (a.is_nan() && b.is_nan())
        })
    }
}

fn agree<T: Copy + std::fmt::Debug>(
    found: &[T],
    expected: &[T],
    close: impl Fn(T, T) -> bool,
) -> Result<()> {
    let wrong: Vec<_> = (0..found.len()).filter(|&i| !close(found[i], expected[i])).collect();
    ensure!(
        wrong.is_empty(),
        "{} of {} values differ; at {} it is {:?}, not {:?}",
        wrong.len(),
        found.len(),
        wrong[0],
        found[wrong[0]],
        expected[wrong[0]]
    );
    Ok(())
}

fn read_archive(path: &Path) -> Vec<Case> {
    let mut archive = zip::ZipArchive::new(File::open(path).unwrap()).unwrap();
    let [index, data] = ["index.json", "data"].map(|name| {
        let mut content = Vec::new();
        archive.by_name(name).unwrap().read_to_end(&mut content).unwrap();
        Bytes::from(content)
    });
    let entries: Vec<Entry> = serde_json::from_slice(&index).unwrap();
    entries.into_iter().map(|entry| Case { entry, data: data.clone() }).collect()
}

fn cases() -> Vec<Case> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/oracle/recorded");
    let archives = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    archives.collect::<BTreeSet<_>>().iter().flat_map(|path| read_archive(path)).collect()
}

/// The name and the file of every case.
pub fn models() -> impl Iterator<Item = (String, Bytes)> {
    cases().into_iter().map(|case| (case.entry.name.clone(), case.file()))
}

/// Applies `check` to every recorded case, and fails with the names of all that do not pass.
fn for_all_cases(check: impl Fn(&Case) -> Result<()> + std::panic::RefUnwindSafe) {
    let cases = cases();
    assert!(!cases.is_empty());
    let failure = |case: &Case| match std::panic::catch_unwind(|| check(case)) {
        Ok(result) => result.err().map(|error| format!("{}: {error}", case.entry.name)),
        Err(_) => Some(format!("{}: it panicked", case.entry.name)),
    };
    let failures: Vec<_> = cases.iter().filter_map(failure).collect();
    let failed = failures.len();
    let all = cases.len();
    assert!(failures.is_empty(), "{failed} of {all} cases fail:\n{}", failures.join("\n"));
}

fn replay_all(name: &str, rounding: Rounding) {
    for_all_cases(|case| {
        case.entry.expected.get(name).map_or(Ok(()), |expected| case.replay(rounding, expected))
    });
}

#[test]
fn kernels_match_litert() {
    replay_all("reference", Rounding::Reference);
}

#[test]
fn kernels_match_micro() {
    replay_all("micro", Rounding::Micro);
}

#[test]
fn export_loses_nothing() {
    // The exporter raises versions to what each form needs.
    let unversioned = |mut model: Model| {
        for graph in &mut model.graphs {
            graph.order.clone().into_iter().for_each(|node| graph[node].version = 0);
        }
        model.graphs
    };
    for_all_cases(|case| {
        let model = case.model()?;
        let again = tflite::import(&tflite::export(&model)?)?;
        ensure!(unversioned(model) == unversioned(again), "the graph changed");
        Ok(())
    });
}
