//! An inspection for the terminal.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::{Border, Breach, Inspection, LayerCost, Signature};
use crate::support::error::Printable;
use crate::support::size::{ByteSize, three_digits};
use crate::support::table::{Table, shortened};

const LARGEST_SHOWN: usize = 10;

impl Display for Inspection {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { bytes, peak_activation_bytes: peak, .. } = self;
        let macs = three_digits(self.macs);
        writeln!(f, "{bytes}, {} MACs, {peak} of activations at the peak", macs.trim_end())?;
        for signature in &self.signatures {
            write!(f, "\n{signature}")?;
        }
        let mut table =
            Table::new(["Operator", ">Count", "Activations", "Weights", ">Size", ">MACs"]);
        for all in &self.operators {
            let [weights, bytes, macs] = cost_cells(&all.weights, all.bytes, all.macs);
            let operator = all.operator.clone();
            let activations = all.activations.clone();
            table.row([operator, all.count.to_string(), activations, weights, bytes, macs]);
        }
        write!(f, "\n{table}")?;
        self.write_layers(f)?;
        self.write_violations(f)
    }
}

impl Inspection {
    fn write_layers(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut layers: Vec<_> = self.layers.iter().collect();
        if !f.alternate() {
            layers.retain(|layer| layer.weights.is_some());
            layers.sort_by_key(|layer| std::cmp::Reverse(layer.bytes));
            layers.truncate(LARGEST_SHOWN);
        }
        let title = if f.alternate() { "Layer" } else { "Largest layers" };
        let mut table = Table::new([title, "Operator", "Activations", "Weights", ">Size", ">MACs"]);
        for LayerCost { name, operator, activations, weights, bytes, macs } in &layers {
            let [weights, bytes, macs] = cost_cells(weights, *bytes, *macs);
            table.row([
                shortened(name),
                operator.clone(),
                activations.clone(),
                weights,
                bytes,
                macs,
            ]);
        }
        if layers.is_empty() { Ok(()) } else { write!(f, "\n{table}") }
    }

    fn write_violations(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.runs_on[..] {
            [] => writeln!(f, "\nNo back end runs all of it correctly")?,
            names => writeln!(f, "\nRuns on: {}", names.join(", "))?,
        }
        if let Some(version) = &self.min_runtime_version {
            writeln!(f, "Oldest runtime, by its metadata: {}", Printable(version))?;
        }
        if !self.unknown_operators.is_empty() {
            writeln!(f, "Not judged: {}", Printable(&self.unknown_operators.join(", ")))?;
        }
        let mut groups = BTreeMap::<_, Vec<&Breach>>::new();
        for breach in &self.breaches {
            // What hurts LiteRT comes first.
            let bits = breach.hurts.bits();
            groups.entry((bits.trailing_zeros(), bits, &breach.reason)).or_default().push(breach);
        }
        for ((.., reason), breaches) in groups {
            writeln!(f, "\n{}: {}", breaches[0].hurts().join(", "), Printable(reason))?;
            let mut operators = BTreeMap::<_, Vec<&str>>::new();
            breaches.iter().for_each(|b| operators.entry(&b.operator).or_default().push(&b.name));
            for (operator, names) in operators {
                let names = match &names[..] {
                    [first, rest @ ..] if !rest.is_empty() && !f.alternate() => {
                        vec![format!("{} and {} more", shortened(first), rest.len())]
                    }
                    all => all.iter().copied().map(shortened).collect(),
                };
                for name in names {
                    writeln!(f, "  {}", Printable(format!("{operator} {name}").trim_end()))?;
                }
            }
        }
        Ok(())
    }
}

fn cost_cells(weights: &Option<String>, bytes: ByteSize, macs: u64) -> [String; 3] {
    [
        weights.clone().unwrap_or_default(),
        if bytes.0 > 0 { bytes.to_string() } else { String::new() },
        if macs > 0 { three_digits(macs).trim_end().to_owned() } else { String::new() },
    ]
}

impl Display for Signature {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.key.is_empty() {
            writeln!(f, "Signature {}", Printable(&self.key))?;
        }
        let mut table = Table::new(["", "Name", "Type", "Shape", ">Scale", ">Zero point"]);
        for (side, borders) in [("in", &self.inputs), ("out", &self.outputs)] {
            for Border { name, dtype, shape, scale, zero_point } in borders {
                table.row([
                    side.to_owned(),
                    name.clone(),
                    dtype.clone(),
                    format!("{shape:?}").replace("-1", "?"),
                    scale.map(|scale| scale.to_string()).unwrap_or_default(),
                    zero_point.map(|zero| zero.to_string()).unwrap_or_default(),
                ]);
            }
        }
        table.fmt(f)
    }
}
