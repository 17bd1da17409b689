//! Runs a model on the reference kernels, and hands on its outputs as they come.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::io::Write;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::data::feed::qualified_name;
use crate::data::{Data, Spool, npy};
use crate::model::schema::TensorType;
use crate::model::tensor::{Shape, Tensor};
use crate::runtime::interpreter::Program;
use crate::runtime::target::Rounding;
use crate::support::error::{Context, Printable, Result};
use crate::support::output::{check_output_path, write_atomically};
use crate::support::progress::Progress;
use crate::tflite::ModelFile;

/// How to run a model.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
pub struct RunOptions {
    /// Whose integer rounding to reproduce, bit for bit
    #[cfg_attr(feature = "cli", arg(long, value_enum, default_value_t))]
    pub kernels: Rounding,
}

/// What a run produced.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RunSummary {
    /// Each output of each signature that the data covers.
    pub outputs: Vec<RunOutput>,
    /// What the user should know about how the data was read.
    pub notices: Vec<String>,
}

/// One output, over all samples.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunOutput {
    /// The name in the signature, as `SIGNATURE/OUTPUT` where the model has several.
    pub name: String,
    /// The type of the elements. Quantized outputs stay codes.
    pub dtype: String,
    /// The number of samples.
    pub samples: usize,
    /// The shape of one sample's output; none if it differs between samples.
    pub shape: Option<Vec<usize>>,
}

/// Runs every sample, and calls `each` with the name and the contents of each output, in order.
///
/// # Errors
///
/// If the model or the data cannot be read, they do not match, or an operator has no kernel.
pub fn run(
    file: &ModelFile,
    data: &Data,
    options: &RunOptions,
    progress: &dyn Progress,
    mut each: impl FnMut(&str, Tensor) -> Result<()> + Send,
) -> Result<RunSummary> {
    let (model, chosen) = file.import_chosen()?;
    let feeds = data.feeds(&model)?;
    let program = Program::new(&model, options.kernels);
    let mut summary =
        RunSummary { outputs: Vec::new(), notices: chosen.notice.into_iter().collect() };
    progress.begin("Running", feeds.iter().map(|feed| feed.len()).sum());
    for feed in &feeds {
        let entry = &feed.entry;
        let first = summary.outputs.len();
        program.prepare(entry.graph).map_err(|error| file.blame(error))?;
        summary.notices.extend_from_slice(feed.notices());
        summary.notices.extend(feed.outliers().into_iter().map(|found| found.finding));
        summary.outputs.extend(entry.outputs.iter().map(|port| RunOutput {
            name: qualified_name(&model, entry, port),
            dtype: model[entry.graph][port.value].dtype.to_string().to_lowercase(),
            samples: feed.len(),
            shape: None,
        }));
        program.for_each_sample(
            entry.graph,
            feed.len(),
            |worker, index| {
                let inputs = feed.sample(index)?;
                program.run(worker, entry.graph, inputs, &mut ()).at(|| feed.describe(index))
            },
            |index, tensors| {
                for (output, tensor) in summary.outputs[first..].iter_mut().zip(tensors) {
                    let is_regular = index == 0 || output.shape.as_deref() == Some(tensor.shape());
                    output.shape = is_regular.then(|| tensor.shape().to_vec());
                    each(&output.name, tensor)?;
                }
                progress.step()
            },
        )?;
    }
    Ok(summary)
}

/// Runs every sample, and writes an `.npz` file with one array for each output, of shape
/// `[samples, *output shape]`. An output whose shape varies gets one array for each sample,
/// `NAME/0`, `NAME/1` and so on.
///
/// # Errors
///
/// As [`run`], or if the file cannot be written. It is then left as it was.
pub fn run_to_npz(
    file: &ModelFile,
    data: &Data,
    options: &RunOptions,
    progress: &dyn Progress,
    path: impl AsRef<Path>,
) -> Result<RunSummary> {
    check_output_path(&path, data.files()?.iter().map(PathBuf::as_path).chain(file.path()))?;
    let mut stacks = HashMap::<String, Stack>::new();
    let summary = run(file, data, options, progress, |name, tensor| {
        stacks.entry(name.to_owned()).or_default().push(&tensor)
    })?;
    let mut arrays = Vec::new();
    for RunOutput { name, .. } in &summary.outputs {
        if let Some(stack) = stacks.remove(name) {
            arrays.extend(stack.into_arrays(name).at(|| format!("the output `{name}`"))?);
        }
    }
    write_atomically(path, |file| npy::write_archive(file, &arrays))?;
    Ok(summary)
}

/// One output's samples. An archive is written an array at a time, so they wait in a spool.
#[derive(Default)]
struct Stack {
    dtype: TensorType,
    /// Runs of samples with equal shapes.
    shapes: Vec<(usize, Shape)>,
    elements: Spool,
}

impl Stack {
    fn push(&mut self, tensor: &Tensor) -> Result<()> {
        self.dtype = tensor.dtype();
        match self.shapes.last_mut() {
            Some((count, shape)) if shape[..] == *tensor.shape() => *count += 1,
            _ => self.shapes.push((1, tensor.shape().into())),
        }
        Ok(self.elements.write_all(tensor.bytes())?)
    }

    fn into_arrays(self, name: &str) -> Result<Vec<(String, Vec<u8>, Bytes)>> {
        let dtype = self.dtype;
        let mut elements = self.elements.into_bytes()?;
        let mut array = |name: String, shape: &[usize]| {
            Ok((name, npy::header(dtype, shape)?, elements.split_to(dtype.bytes_for(shape)?)))
        };
        if let [(count, shape)] = &self.shapes[..] {
            return Ok(vec![array(name.to_owned(), &[&[*count], &shape[..]].concat())?]);
        }
        let shapes =
            self.shapes.iter().flat_map(|(count, shape)| std::iter::repeat_n(shape, *count));
        shapes.enumerate().map(|(index, shape)| array(format!("{name}/{index}"), shape)).collect()
    }
}

impl Display for RunSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for RunOutput { name, dtype, samples, shape } in &self.outputs {
            let name = Printable(name);
            match shape {
                Some(shape) => {
                    writeln!(f, "{name}: {dtype} {:?}", [&[*samples], &shape[..]].concat())?
                }
                None => writeln!(f, "{name}: {samples} {dtype} arrays of different shapes")?,
            }
        }
        Ok(())
    }
}
