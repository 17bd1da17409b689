//! What a check found.

use serde::Serialize;

use crate::measure::OutputScore;
use crate::support::size::ByteSize;

/// How a candidate model differs from a reference. Decibels are held within ±99.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// Whether every gate was met.
    pub passed: bool,
    /// The SQNR of the worst output. Integer outputs count only if there are no others.
    pub sqnr_db: f64,
    /// The number of samples, of the signature that has the most.
    pub samples: usize,
    /// The size of the reference file.
    pub reference_bytes: ByteSize,
    /// The size of the candidate file.
    pub candidate_bytes: ByteSize,
    /// Each output of each signature that the data covers.
    pub outputs: Vec<OutputScore>,
    /// The samples with the lowest SQNR, the worst first.
    pub worst_samples: Vec<SampleScore>,
    /// Each layer in execution order, if they were asked for.
    pub layers: Vec<LayerScore>,
    /// The verdict on each threshold.
    pub gates: Vec<Gate>,
    /// What the user should know about the data and the files.
    pub notices: Vec<String>,
}

/// The error of one sample, in its worst output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SampleScore {
    /// Its position in the data.
    pub index: usize,
    /// Its file, and its position in that.
    pub source: String,
    /// The name of the output.
    pub output: String,
    /// The SQNR of that output.
    pub sqnr_db: f64,
    /// The sample's label.
    pub label: Option<usize>,
    /// The classes that the reference and the candidate chose.
    pub picks: Option<[usize; 2]>,
}

/// The error at one layer of the candidate.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerScore {
    /// The name of its output in the reference.
    pub name: String,
    /// Its operator.
    pub operator: String,
    /// The type of its output.
    pub dtype: String,
    /// Its SQNR when it is given the reference's inputs.
    pub own_sqnr_db: f64,
    /// Its SQNR in an ordinary run.
    pub accumulated_sqnr_db: f64,
}

/// The verdict on one threshold.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Gate {
    /// The option that set it, such as `min-sqnr`, or `same-order` if inputs or outputs have moved.
    pub name: &'static str,
    /// What was measured: an output, some of its channels, or the file.
    pub subject: String,
    /// The measured figure.
    pub value: f64,
    /// The threshold.
    pub limit: f64,
    /// The unit of both.
    pub unit: &'static str,
    /// Whether the figure is within the threshold.
    pub passed: bool,
}

impl Check {
    /// The layers that add the most error, the worst first.
    pub fn culprits(&self) -> Vec<&LayerScore> {
        let mut layers: Vec<_> = self.layers.iter().filter(|l| l.own_sqnr_db < 99.0).collect();
        layers.sort_by(|a, b| a.own_sqnr_db.total_cmp(&b.own_sqnr_db));
        layers
    }

    /// The gates that were not met.
    pub fn missed(&self) -> impl Iterator<Item = &Gate> {
        self.gates.iter().filter(|gate| !gate.passed)
    }
}
