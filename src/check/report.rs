//! What a check found, for programs, terminals and CI servers.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::error::Printable;
use crate::size::ByteSize;
use crate::table::{Table, shortened};

const CULPRITS_SHOWN: usize = 5;
const SAMPLES_SHOWN: usize = 3;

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

/// What an output holds, judging by the reference's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum OutputKind {
    /// A language model's logits for each position.
    Tokens,
    /// Rows that sum to one.
    Probabilities,
    /// Indices, counts or booleans.
    Integers,
    /// Any other real numbers.
    Values,
}

/// The error of one output over all samples.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputScore {
    /// The name in the signature, as `SIGNATURE/OUTPUT` where the model has several.
    pub name: String,
    /// What the output holds.
    pub kind: OutputKind,
    /// The power of the reference over that of the error.
    pub sqnr_db: f64,
    /// The same with the reference's mean over the samples removed: a constant scores 0 at best.
    pub centered_sqnr_db: Option<f64>,
    /// The cosine of the angle between the two models' values.
    pub cosine: f64,
    /// The largest difference in any element.
    pub largest_error: f32,
    /// The percentage of rows with the same top-1 choice, or of equal integers.
    pub agreement: Option<f64>,
    /// The mean KL divergence of a row in nats, for probabilities and tokens.
    pub kl: Option<f64>,
    /// Top-1 accuracy, if there are labels and this output chooses among them.
    pub accuracy: Option<Accuracy>,
    /// Perplexity on the input tokens, for a language model.
    pub perplexity: Option<Perplexity>,
    /// The channels scored apart.
    pub channels: Option<Channels>,
}

/// Percentages of samples that were classified as labelled.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Accuracy {
    /// By the reference.
    pub reference: f64,
    /// By the candidate.
    pub candidate: f64,
}

/// The exponential of the mean loss in predicting each next token.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Perplexity {
    /// Of the reference.
    pub reference: f64,
    /// Of the candidate.
    pub candidate: f64,
}

/// The channels of one output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Channels {
    /// The axis that they lie along.
    pub axis: usize,
    /// How many there are.
    pub count: usize,
    /// Those with the lowest SQNR, the worst first.
    pub worst: Vec<ChannelScore>,
    /// Those in a far smaller unit than the rest, such as scores beside boxes in pixels.
    pub small: Option<SmallChannels>,
}

/// The error of one channel.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ChannelScore {
    /// Its position along the axis.
    pub index: usize,
    /// Its SQNR.
    pub sqnr_db: f64,
}

/// The error of some channels together. The SQNR gate applies to it too.
#[derive(Clone, Debug, Serialize)]
pub struct SmallChannels {
    /// Their positions along the axis, in order.
    pub indices: Vec<usize>,
    /// Their SQNR.
    pub sqnr_db: f64,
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
    /// The option that set it, such as `min-sqnr`.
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

    /// A JUnit XML report with a test case for each gate, or one that passes if there are none.
    pub fn to_junit(&self) -> String {
        let escaped = |text: &dyn Display| {
            let text = Printable(&text.to_string()).to_string().replace('&', "&amp;");
            let text = text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
            text.replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
        };
        let case = |name: &str, body: &str| {
            format!(
                "    <testcase classname=\"quantize.check\" name=\"{name}\">{body}</testcase>\n"
            )
        };
        let gate_case = |gate: &Gate| {
            let body = match gate.passed {
                true => format!("<system-out>{}</system-out>", escaped(gate)),
                false => format!("<failure message=\"{}\"/>", escaped(gate)),
            };
            case(&escaped(&format_args!("{} {}", gate.name, gate.subject)), &body)
        };
        let cases: String = match self.gates.len() {
            0 => case("both models run", ""),
            _ => self.gates.iter().map(gate_case).collect(),
        };
        let (tests, failures) = (self.gates.len().max(1), self.missed().count());
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"quantize \
             check\" tests=\"{tests}\" failures=\"{failures}\" errors=\"0\">\n{cases}  \
             </testsuite>\n</testsuites>\n"
        )
    }

    /// The gates that were not met.
    pub fn missed(&self) -> impl Iterator<Item = &Gate> {
        self.gates.iter().filter(|gate| !gate.passed)
    }

    fn output_table(&self) -> Table {
        let mut table = Table::new([
            "Output",
            ">SQNR",
            ">Centered",
            ">Cosine",
            ">Max error",
            ">Top-1 same",
            ">KL",
        ]);
        for output in &self.outputs {
            table.row([
                shortened(&output.name),
                decibels(output.sqnr_db),
                output.centered_sqnr_db.map(decibels).unwrap_or_default(),
                format!("{:.5}", output.cosine),
                format!("{:.2e}", output.largest_error),
                output.agreement.map(|share| format!("{share:.1}%")).unwrap_or_default(),
                output.kl.map(|kl| format!("{kl:.4}")).unwrap_or_default(),
            ]);
        }
        table
    }
}

fn decibels(figure: f64) -> String {
    format!("{figure:.1} dB")
}

fn layer_table<'a>(title: &str, layers: impl IntoIterator<Item = &'a LayerScore>) -> Table {
    let mut table = Table::new([title, "Operator", "Type", ">Own", ">Accumulated"]);
    for layer in layers {
        let [own, accumulated] = [layer.own_sqnr_db, layer.accumulated_sqnr_db].map(decibels);
        table.row([
            shortened(&layer.name),
            layer.operator.clone(),
            layer.dtype.clone(),
            own,
            accumulated,
        ]);
    }
    table
}

impl Display for Check {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { samples, reference_bytes, candidate_bytes, .. } = self;
        let plural = if *samples == 1 { "" } else { "s" };
        writeln!(f, "{reference_bytes} against {candidate_bytes}, on {samples} sample{plural}\n")?;
        writeln!(f, "{}", self.output_table())?;
        for output in &self.outputs {
            let name = Printable(&output.name);
            if let Some(Accuracy { reference, candidate }) = output.accuracy {
                writeln!(f, "Accuracy of {name}: {reference:.2}% before, {candidate:.2}% after")?;
            }
            if let Some(Perplexity { reference, candidate }) = output.perplexity {
                writeln!(f, "Perplexity of {name}: {reference:.2} before, {candidate:.2} after")?;
            }
            let Some(Channels { worst, small, count, .. }) = &output.channels else { continue };
            if let Some(ChannelScore { index, sqnr_db }) = worst.first() {
                writeln!(
                    f,
                    "Worst of the {count} channels of {name}: {index}, at {sqnr_db:.1} dB"
                )?;
            }
            if let Some(small) = small {
                writeln!(
                    f,
                    "In {name}, {small} are far smaller than the rest: {:.1} dB",
                    small.sqnr_db
                )?;
            }
        }
        for SampleScore { source, sqnr_db, .. } in self.worst_samples.iter().take(SAMPLES_SHOWN) {
            writeln!(f, "Among the worst: {}, at {sqnr_db:.1} dB", Printable(source))?;
        }
        if !self.layers.is_empty() {
            write!(f, "\n{}", layer_table("Layer", &self.layers))?;
        }
        if let culprits @ [_, ..] = &self.culprits()[..] {
            write!(
                f,
                "\n{}",
                layer_table("Most error", culprits.iter().copied().take(CULPRITS_SHOWN))
            )?;
        }
        if !self.gates.is_empty() {
            writeln!(f)?;
        }
        for gate in &self.gates {
            writeln!(f, "{} {gate}", if gate.passed { "pass" } else { "FAIL" })?;
        }
        Ok(())
    }
}

impl Display for SmallChannels {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.indices[..] {
            [only] => write!(f, "the values of channel {only}"),
            [first, .., last] if last - first < self.indices.len() => {
                write!(f, "channels {first} to {last}")
            }
            _ => write!(f, "{} channels", self.indices.len()),
        }
    }
}

impl Display for Gate {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { name, value, limit, unit, .. } = self;
        let decimals = if value.fract() == 0.0 { 0 } else { 2 };
        write!(f, "--{name} {limit}: {value:.decimals$} {unit} for {}", Printable(&self.subject))
    }
}
