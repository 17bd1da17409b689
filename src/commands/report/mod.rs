//! One self-contained web page about a quantized model.
//!
//! The page is a fixed template and its data as JSON. Its script puts data into the document only as
//! text, and its security policy forbids every request.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::commands::check::Check;
use crate::commands::inspect::{self, Breach, LayerCost};
use crate::quantizer::methods::MethodReport;
use crate::runtime::target::Backends;
use crate::support::error::Result;
use crate::support::size::ByteSize;
use crate::support::table::concise;
use crate::tflite::ModelFile;

/// As many bars as a small chart can show.
const MOST_BINS: usize = 64;

/// What a page shows. Sections without data are left out.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The heading, such as the model's name.
    pub title: String,
    /// The size of the original file.
    pub reference_bytes: ByteSize,
    /// The size of the quantized file.
    pub candidate_bytes: ByteSize,
    /// The measured error. Without it the page says that nothing was measured.
    pub check: Option<Check>,
    /// What casts doubt on the result. Shown with the verdict.
    pub warnings: Vec<String>,
    /// The operators of the quantized file.
    pub layers: Vec<LayerCost>,
    /// What the quantized file breaks on LiteRT.
    pub breaches: Vec<Breach>,
    /// The calibrated tensors, in execution order.
    pub histograms: Vec<TensorHistogram>,
    /// What became of each method.
    pub methods: Vec<MethodReport>,
    /// The operators that stayed in float.
    pub float_operators: Vec<FloatOperator>,
}

/// The values that calibration saw in one tensor, and the range that its codes cover.
#[derive(Clone, Debug, Serialize)]
pub struct TensorHistogram {
    name: String,
    span: [f32; 2],
    counts: Vec<f64>,
    chosen: [f32; 2],
}

impl TensorHistogram {
    /// `counts` are any number of equal bins over `span`. Both intervals are `[min, max]`.
    pub fn new(name: impl Into<String>, span: [f32; 2], counts: &[f64], chosen: [f32; 2]) -> Self {
        let group = counts.len().div_ceil(MOST_BINS).max(1);
        // The last group may be short, but is drawn as wide as the others.
        let stretch = counts.len().next_multiple_of(group) as f32 / counts.len().max(1) as f32;
        let span = [span[0], span[0] + stretch * (span[1] - span[0])];
        let counts = counts.chunks(group).map(|bins| bins.iter().sum()).collect();
        Self { name: name.into(), span, counts, chosen }
    }
}

/// An operator that stayed in float.
#[derive(Clone, Debug, Serialize)]
pub struct FloatOperator {
    /// The name of its first output.
    pub name: String,
    /// Its type.
    pub operator: String,
    /// Why it was not quantized.
    pub reason: String,
}

impl Report {
    /// A report of what the two files alone tell. Set the other fields to show more.
    ///
    /// # Errors
    ///
    /// If either file is not a valid model.
    pub fn new(reference: &ModelFile, candidate: &ModelFile) -> Result<Self> {
        let (model, _) = candidate.or_section(reference.import_chosen()?.1.name).import_chosen()?;
        let name = candidate.path().or(reference.path()).and_then(|path| path.file_name());
        let mut breaches = inspect::breaches(&model);
        breaches.retain(|breach| breach.hurts.intersects(Backends::LITERT));
        Ok(Self {
            title: name.map_or("Quantized model".into(), |name| name.to_string_lossy().into()),
            reference_bytes: reference.bytes().len().into(),
            candidate_bytes: candidate.bytes().len().into(),
            layers: inspect::layers(&model),
            breaches,
            ..Self::default()
        })
    }

    /// The page.
    pub fn to_html(&self) -> String {
        let scores = self.check.iter().flat_map(|check| &check.layers).map(|layer| &layer.name);
        let names = scores
            .chain(self.layers.iter().map(|layer| &layer.name))
            .chain(self.histograms.iter().map(|histogram| &histogram.name))
            .chain(self.float_operators.iter().map(|operator| &operator.name));
        let mut labels: BTreeSet<_> = names.map(|name| (name, concise(name))).collect();
        labels.retain(|(name, label)| *name != label);
        // Without `<`, no string can end the element that holds it.
        let data = serde_json::to_string(&(self, labels))
            .expect("plain structs serialize")
            .replace('<', "\\u003c");
        format!(
            include_str!("page.html"),
            style = include_str!("page.css"),
            widgets = include_str!("widgets.js"),
            page = include_str!("page.js"),
            data = data,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_leave_the_data() {
        let html = Report { title: "</script><b>".into(), ..Report::default() }.to_html();
        assert!(html.contains(r"\u003c/script>\u003cb>") && !html.contains("</script><b>"));
    }

    #[test]
    fn merged_bins_keep_their_counts_and_places() {
        let histogram = TensorHistogram::new("x", [0.0, 65.0], &[1.0; 65], [0.0, 1.0]);
        assert_eq!((histogram.counts.len(), histogram.counts.iter().sum()), (33, 65.0));
        assert!((histogram.span[1] - 66.0).abs() < 1e-4);
    }
}
