//! Refuses a plan that is not what the user asked for, naming each operator at fault.

use std::collections::BTreeMap;

use crate::commands::options::Options;
use crate::model::ir::Model;
use crate::quantizer::plan::{Forms, Policy, Reason};
use crate::runtime::ops;

use crate::support::error::{Result, ensure, unsupported};
use crate::support::table::shortened;

pub fn check_plan(model: &Model, policy: &Policy, forms: &Forms, options: &Options) -> Result<()> {
    let lacks_samples = forms.values().any(|choice| choice.reason == Some(Reason::NoSamples));
    let has_integers = forms.values().any(|choice| choice.form.compute.is_integer());
    let wants_integers =
        options.is_static() || policy.fixed.values().any(|choice| choice.form.compute.is_integer());
    ensure!(
        !(wants_integers && lacks_samples) || (has_integers && !policy.integer_only),
        "integer activations need ranges: give --calibration samples or --statistics"
    );
    if !policy.integer_only {
        return Ok(());
    }
    let mut faults = BTreeMap::<(String, Reason), Vec<String>>::new();
    for (id, graph) in model.graphs() {
        for (at, node) in graph.nodes() {
            let is_absent = ops::descriptor(node).is_some_and(|descriptor| {
                !(descriptor.float | descriptor.int8).intersects(policy.target.kernels)
            });
            let reason = match forms.get(&(id, at)) {
                _ if is_absent => Some(Reason::Absent),
                Some(choice) if !choice.form.compute.is_integer() => {
                    choice.reason.clone().filter(|reason| *reason != Reason::KeptByUser)
                }
                _ => None,
            };
            if let Some(reason) = reason {
                faults
                    .entry((node.kind(), reason))
                    .or_default()
                    .push(format!("`{}`", shortened(graph.name_of(node))));
            }
        }
    }
    let fault = |((kind, reason), names): ((String, Reason), Vec<String>)| {
        format!("{kind} {} ({reason})", names.join(", "))
    };
    match Vec::from_iter(faults.into_iter().map(fault)) {
        faults if faults.is_empty() => Ok(()),
        faults => Err(unsupported!(
            "these operators cannot run in integers on this target: {}",
            faults.join("; ")
        )),
    }
}
