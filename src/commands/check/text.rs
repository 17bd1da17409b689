//! A check for terminals and CI servers.

use std::fmt::{self, Display, Formatter};

use super::scores::{Check, Gate, LayerScore, SampleScore};
use crate::measure::{Accuracy, ChannelScore, Channels, Perplexity};
use crate::support::error::Printable;
use crate::support::table::{Table, shortened};

const CULPRITS_SHOWN: usize = 5;
const SAMPLES_SHOWN: usize = 3;

impl Check {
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
        let tests = self.gates.len().max(1);
        let failures = self.missed().count();
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"quantize \
             check\" tests=\"{tests}\" failures=\"{failures}\" errors=\"0\">\n{cases}  \
             </testsuite>\n</testsuites>\n"
        )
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
        write!(f, "{}", self.output_table())?;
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
        if !self.worst_samples.is_empty() {
            let mut table = Table::new(["Worst samples", ">SQNR"]);
            for SampleScore { source, sqnr_db, .. } in self.worst_samples.iter().take(SAMPLES_SHOWN)
            {
                table.row([source.clone(), decibels(*sqnr_db)]);
            }
            write!(f, "\n{table}")?;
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

impl Display for Gate {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { name, value, limit, unit, .. } = self;
        if *name == Self::SAME_ORDER {
            return write!(
                f,
                "the order of inputs and outputs: {} has moved",
                Printable(&self.subject)
            );
        }
        let decimals = if value.fract() == 0.0 { 0 } else { 2 };
        write!(f, "--{name} {limit}: {value:.decimals$} {unit} for {}", Printable(&self.subject))
    }
}
