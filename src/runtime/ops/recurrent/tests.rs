//! Lowers the float oracle cases, and compares the results with those of the float node.

use crate::model::ir::{GraphId, Model, ValueId};
use crate::model::numeric::{Affine, Codes, Range, decibels};
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::interpreter::{Observer, Program, Worker};
use crate::runtime::ops::movement::integer_tensor;
use crate::runtime::ops::{self, Compute, Site};
use crate::runtime::target::{Backends, Rounding};
use crate::support::error::Result;
use crate::testing::oracle;
use crate::tflite;

struct Ranges(Vec<Range>);

impl Observer for Ranges {
    fn value(&mut self, _: GraphId, id: ValueId, tensor: &mut Tensor) -> Result<()> {
        let range = &mut self.0[id.index()];
        *range = range.union(Range::of(tensor.to_f32()?.iter().copied()));
        Ok(())
    }
}

/// The real values of the first output over a few seeded samples, and the range of every value.
fn run(model: &Model) -> (Vec<f32>, Vec<Range>) {
    let graph = &model.graphs[0];
    let program = Program::new(model, Rounding::Reference);
    let mut random = fastrand::Rng::with_seed(1);
    let mut worker = Worker::default();
    let mut results = Vec::new();
    let mut ranges = Ranges(vec![Range::ZERO; graph.value_count()]);
    for _ in 0..8 {
        let input = |&id: &ValueId| {
            let value = &graph[id];
            let reals: Vec<_> = (0..value.len()).map(|_| 2.0 * random.f32() - 1.0).collect();
            let Some(affine) = value.affine() else { return Tensor::new(&value.shape, &reals) };
            let codes = reals.iter().map(|&x| affine.quantize(x, value.dtype.codes().unwrap()));
            integer_tensor(value.dtype, &value.shape, codes.map(i64::from), &mut Pool::default())
        };
        let inputs = graph.inputs.iter().map(input).collect::<Result<_>>().unwrap();
        let output = program.run(&mut worker, GraphId::new(0), inputs, &mut ranges).unwrap();
        let output = graph.real(graph.outputs[0], output[0].clone()).unwrap();
        results.extend_from_slice(output.values().unwrap());
    }
    (results, ranges.0)
}

fn lowered(mut model: Model, compute: Compute, ranges: &[Range]) -> Model {
    let graph = &mut model.graphs[0];
    for id in [graph.inputs[0], graph.outputs[0]] {
        let affine = match compute {
            Compute::Int8 => Affine::asymmetric(ranges[id.index()], Codes::INT8),
            Compute::Int16 => Affine::symmetric(ranges[id.index()], Codes::INT16),
            Compute::Dynamic | Compute::Float => break,
        };
        graph[id].dtype = compute.dtype();
        graph[id] = graph[id].clone().quantized(affine);
    }
    let node = graph.order[0];
    let lower = ops::descriptor(&graph[node]).unwrap().lower_state.unwrap();
    lower(graph, node, compute, &|id| ranges.get(id.index()).copied()).unwrap();
    tflite::import(&tflite::export(&model).unwrap()).unwrap()
}

#[test]
fn every_accepted_form_is_sound_and_close_to_float() {
    let mut tried = Vec::new();
    for (name, file) in oracle::models().filter(|(name, _)| name.contains("-float32-float")) {
        let model = tflite::import(&file).unwrap();
        let site = Site::new(&model.graphs[0], &model.graphs[0][model.graphs[0].order[0]]);
        let Some(descriptor) = ops::descriptor(site.node).filter(|d| d.lower_state.is_some())
        else {
            continue;
        };
        let (expected, ranges) = run(&model);
        for (compute, runs) in [
            (Compute::Dynamic, Backends::LITERT),
            (Compute::Int8, descriptor.int8),
            (Compute::Int16, descriptor.int16),
        ] {
            let refusals = (descriptor.refusals)(&site, compute);
            let runs = refusals.iter().fold(runs, |runs, refusal| runs - refusal.hurts);
            if runs.is_empty() {
                continue;
            }
            let model = lowered(model.clone(), compute, &ranges);
            let site = Site::new(&model.graphs[0], &model.graphs[0][model.graphs[0].order[0]]);
            assert!(site.input(2).unwrap().is_quantized(), "{name}");
            let violations = (descriptor.violations)(&site);
            assert!(violations.iter().all(|b| !b.hurts.intersects(runs)), "{name}: {violations:?}");
            let signal = expected.iter().map(|&x| f64::from(x * x)).sum();
            let errors = expected.iter().zip(run(&model).0).map(|(a, b)| f64::from(a - b).powi(2));
            let ratio = decibels(signal, errors.sum());
            assert!(ratio > 30.0, "{name} in {compute:?}: {ratio} dB");
            tried.push(compute);
        }
    }
    assert!([Compute::Dynamic, Compute::Int8, Compute::Int16].iter().all(|c| tried.contains(c)));
}
