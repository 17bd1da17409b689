//! Seeded damage to a model: to its bytes, or to its graph, which gets further past the reader.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;

use crate::model::ir::{Graph, Model, Node, Value, ValueId};
use crate::model::schema::{BuiltinOperator, TensorType};
use crate::tflite;

const EDGES: [i32; 14] =
    [0, 1, 2, 3, -1, -2, 127, 255, 4096, 65536, 1 << 24, 1 << 30, i32::MAX, i32::MIN];
const SCALES: [f32; 9] = [0.0, -1.0, 1.0, 1e-38, 1e-12, 1e9, 3e38, f32::INFINITY, f32::NAN];
/// A constant this short may be a shape, an axis or a stride.
const SHORT_CONSTANT: usize = 64;

/// A sound model, to make mutants of.
pub struct Original {
    pub name: String,
    file: Bytes,
    model: Model,
    /// Everything but the weights, which are most of a file and can hold any bits.
    structure: Vec<usize>,
}

impl Original {
    pub fn new(name: String, file: Bytes) -> Self {
        let model = tflite::import(&file).unwrap();
        let mut is_weight = vec![false; file.len()];
        let values = model.graphs.iter().flat_map(Graph::values);
        for (address, len) in values.filter_map(|(_, value)| value.buffer_key()) {
            if len > SHORT_CONSTANT {
                is_weight[address - file.as_ptr().addr()..][..len].fill(true);
            }
        }
        let structure = (0..file.len()).filter(|&at| !is_weight[at]).collect();
        Self { name, file, model, structure }
    }

    pub fn mutant(&self, random: &mut Rng) -> Vec<u8> {
        let edits = [1, 1, 1, 2, 2, 4][random.usize(..6)];
        if random.bool() {
            let mut model = self.model.clone();
            for _ in 0..edits {
                let graph = random.usize(..model.graphs.len());
                damage_graph(&mut model.graphs[graph], random);
            }
            if let Ok(file) = tflite::export(&model) {
                return file.into();
            }
        }
        let mut file = self.file.to_vec();
        if random.usize(..10) == 0 {
            file.truncate(self.position(random));
        } else {
            (0..edits).for_each(|_| self.damage_bytes(&mut file, random));
        }
        file
    }

    fn position(&self, random: &mut Rng) -> usize {
        let anywhere = random.usize(..self.file.len());
        if random.usize(..20) == 0 { anywhere } else { pick(&self.structure, random) }
    }

    fn word(&self, random: &mut Rng) -> Range<usize> {
        let start = self.position(random).min(self.file.len() - 4) & !3;
        start..start + 4
    }

    fn damage_bytes(&self, file: &mut [u8], random: &mut Rng) {
        let word = self.word(random);
        match random.usize(..4) {
            0 => file[self.position(random)] ^= 1 << random.u32(..8),
            1 => file[self.position(random)] = random.u8(..),
            2 => file.copy_within(self.word(random), word.start),
            _ => damage_word(&mut file[word], random),
        }
    }
}

fn pick<T: Copy>(choices: &[T], random: &mut Rng) -> T {
    choices[random.usize(..choices.len())]
}

fn one_of<'a, T>(items: &'a mut [T], random: &mut Rng) -> Option<&'a mut T> {
    items.get_mut(random.usize(..items.len().max(1)))
}

fn other_than(number: i32, random: &mut Rng) -> i32 {
    if random.bool() { pick(&EDGES, random) } else { number.wrapping_add(random.i32(-4..=4)) }
}

fn damage_word(word: &mut [u8], random: &mut Rng) {
    let number = i32::from_le_bytes(word.try_into().unwrap());
    word.copy_from_slice(&other_than(number, random).to_le_bytes());
}

fn damage_graph(graph: &mut Graph, random: &mut Rng) {
    if graph.order.is_empty() || graph.value_count() == 0 {
        return;
    }
    let value = ValueId::new(random.usize(..graph.value_count()));
    if random.usize(..3) > 0 {
        return damage_value(&mut graph[value], random);
    }
    let node = pick(&graph.order, random);
    let donor = graph[pick(&graph.order, random)].clone();
    damage_node(&mut graph[node], donor, value, random);
}

fn damage_node(node: &mut Node, donor: Node, stranger: ValueId, random: &mut Rng) {
    match (random.usize(..8), one_of(&mut node.inputs, random)) {
        (0, Some(input)) => *input = None,
        (1 | 2, Some(input)) => *input = Some(stranger),
        (3, _) => node.inputs.truncate(random.usize(..=node.inputs.len())),
        (4, _) => node.inputs.push(Some(stranger)),
        (5, _) => (node.code, node.options) = (donor.code, donor.options),
        _ => node.code = pick(BuiltinOperator::NAMED, random).1,
    }
}

fn damage_value(value: &mut Value, random: &mut Rng) {
    match random.usize(..8) {
        0 => value.dtype = pick(TensorType::NAMED, random).1,
        1 => value.shape.insert(random.usize(..=value.shape.len()), random.usize(..3)),
        2 => value.shape.truncate(random.usize(..=value.shape.len())),
        3 | 4 if value.quantization.is_some() => damage_quantization(value, random),
        5 | 6 if value.data.as_ref().is_some_and(|data| data.len() <= SHORT_CONSTANT) => {
            let mut data = value.data.take().unwrap().to_vec();
            if let Some(word) = one_of(data.as_chunks_mut::<4>().0, random) {
                damage_word(word, random);
            }
            value.data = Some(data.into());
        }
        _ => {
            if let Some(axis) = one_of(&mut value.shape, random) {
                *axis = other_than(*axis as i32, random).max(0) as usize;
            }
        }
    }
}

fn damage_quantization(value: &mut Value, random: &mut Rng) {
    let Some(mut quantization) = value.quantization.take() else { return };
    let parameters = Arc::make_mut(&mut quantization);
    let scale = one_of(&mut parameters.scales, random);
    match (random.usize(..6), scale, one_of(&mut parameters.zero_points, random)) {
        (0, ..) => return,
        (1..4, Some(scale), _) => *scale = pick(&SCALES, random),
        (4, _, Some(zero_point)) => *zero_point = pick(&EDGES, random).into(),
        _ => parameters.axis = random.usize(..5),
    }
    value.quantization = Some(quantization);
}
