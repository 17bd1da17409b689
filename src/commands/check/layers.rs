//! Finds the layers that cause the error, from the two files alone.
//!
//! A layer's accumulated error is what it shows in an ordinary run. Its own error is what it shows
//! when every earlier result is replaced by the reference's. A subgraph counts as one layer.
//! Where the candidate's channels were rescaled, the reference's are rescaled to match.

use std::collections::{HashMap, HashSet};

use super::gains::GainFit;
use super::scores::LayerScore;
use crate::data::Slot;
use crate::measure::metrics::Deviation;
use crate::model::ir::{Graph, GraphId, Links, Node, NodeId, Value, ValueId};
use crate::model::numeric::masks::is_mask;
use crate::model::schema::BuiltinOperator as Op;
use crate::model::tensor::Tensor;
use crate::runtime::interpreter::Observer;
use crate::support::error::Result;

/// A mask was narrowed on purpose if the candidate's is this many times smaller.
const MASK_NARROWING: f32 = 30.0;

/// The tensors of the candidate that have a counterpart in the reference.
pub struct Pairing<'a> {
    reference: (GraphId, &'a Graph),
    candidate: (GraphId, &'a Graph),
    layers: Vec<LayerPair>,
    by_candidate: HashMap<ValueId, usize>,
    wanted: HashSet<ValueId>,
}

struct LayerPair {
    node: NodeId,
    candidate: ValueId,
    reference: ValueId,
    gains: Option<Vec<f32>>,
}

/// Converters tell tensors of one origin apart by a number, which changes between conversions.
fn stem(value: &Value) -> &str {
    value.name.trim_end_matches(|c: char| c.is_ascii_digit())
}

impl<'a> Pairing<'a> {
    /// `inputs` pairs each input of the candidate with one of the reference.
    pub fn new(
        reference: (GraphId, &'a Graph),
        candidate: (GraphId, &'a Graph),
        inputs: impl Iterator<Item = (ValueId, ValueId)>,
    ) -> Self {
        let graph = candidate.1;
        let mut finder = Finder::new(reference.1, candidate.1);
        let mut counterparts: HashMap<_, _> = inputs.collect();
        let mut layers = Vec::new();
        for (id, node) in graph.nodes() {
            let source = node.operands().find_map(|operand| counterparts.get(&operand).copied());
            for (position, &output) in node.outputs.iter().enumerate() {
                let found = match node.code {
                    Op::QUANTIZE | Op::DEQUANTIZE => source,
                    _ => finder.counterpart(node, position, &graph[output], source),
                };
                let Some(found) = found else { continue };
                counterparts.insert(output, found);
                if node.code != Op::DEQUANTIZE && graph[output].is_real() {
                    layers.push(LayerPair {
                        node: id,
                        candidate: output,
                        reference: found,
                        gains: None,
                    });
                }
            }
        }
        let by_candidate = layers.iter().map(|pair| pair.candidate).zip(0..).collect();
        let wanted = layers.iter().map(|pair| pair.reference).collect();
        Self { reference, candidate, layers, by_candidate, wanted }
    }

    pub fn len(&self) -> usize {
        self.layers.len()
    }

    /// Adopts the gains that a [`Fitter`] found, and returns how many layers have some.
    pub fn rescale(&mut self, fits: &[GainFit]) -> usize {
        self.layers.iter_mut().zip(fits).for_each(|(pair, fit)| pair.gains = fit.gains());
        self.layers.iter().filter(|pair| pair.gains.is_some()).count()
    }

    pub fn recorder(&self) -> Recorder<'_> {
        Recorder { pairing: self, tensors: HashMap::new() }
    }

    /// Scores, given each layer's own and accumulated deviation.
    pub fn finish(&self, deviations: &[[Deviation; 2]]) -> Vec<LayerScore> {
        let graph = self.candidate.1;
        let score = |(pair, [own, accumulated]): (&LayerPair, &[Deviation; 2])| LayerScore {
            name: self.reference.1[pair.reference].name.to_string(),
            operator: graph[pair.node].kind(),
            dtype: graph[pair.candidate].dtype.to_string().to_lowercase(),
            own_sqnr_db: own.sqnr_db(),
            accumulated_sqnr_db: accumulated.sqnr_db(),
        };
        self.layers.iter().zip(deviations).map(score).collect()
    }
}

/// Looks for tensors in the reference: by name, or else by where they lie in the graph.
struct Finder<'a> {
    graph: &'a Graph,
    links: Links,
    /// None for a name that several tensors have.
    names: HashMap<&'a str, Option<ValueId>>,
    /// Whether the candidate's tool keeps names. A new name then means new contents.
    keeps_names: bool,
    taken: HashSet<ValueId>,
}

impl<'a> Finder<'a> {
    fn new(graph: &'a Graph, candidate: &Graph) -> Self {
        let mut names = HashMap::new();
        for &id in graph.nodes().flat_map(|(_, node)| &node.outputs) {
            names.entry(&*graph[id].name).and_modify(|found| *found = None).or_insert(Some(id));
        }
        let is_known = |(_, node): &(_, &Node)| {
            names.get(candidate.name_of(node)).is_some_and(Option::is_some)
        };
        let keeps_names = 3 * candidate.nodes().filter(is_known).count() > graph.order.len();
        Self { graph, links: graph.links(), names, keeps_names, taken: HashSet::new() }
    }

    /// The counterpart of `value`, an output of a node that reads the counterpart of `source`.
    fn counterpart(
        &mut self,
        node: &Node,
        position: usize,
        value: &Value,
        source: Option<ValueId>,
    ) -> Option<ValueId> {
        let fits = |id: &ValueId| self.graph[*id].shape == value.shape && !self.taken.contains(id);
        // An output's codes yield their name to it, and add their type.
        let suffix = format!("_{}", value.dtype).to_lowercase();
        let names = [Some(&*value.name), value.name.strip_suffix(&suffix)].into_iter().flatten();
        let by_name = names.filter_map(|name| *self.names.get(name)?).find(fits);
        let by_place = || {
            let readers = self.links.readers(source?).iter().map(|&reader| &self.graph[reader]);
            let alike = readers.filter(|reader| reader.code == node.code);
            let mut outputs = alike.filter_map(|r| r.outputs.get(position).copied()).filter(fits);
            let renumbered = outputs.clone().find(|&id| stem(&self.graph[id]) == stem(value));
            if self.keeps_names { renumbered } else { renumbered.or_else(|| outputs.next()) }
        };
        let found = by_name.or_else(by_place)?;
        self.taken.insert(found);
        Some(found)
    }
}

/// Keeps the reference's tensors for one sample.
pub struct Recorder<'a> {
    pairing: &'a Pairing<'a>,
    tensors: HashMap<ValueId, Tensor>,
}

impl Recorder<'_> {
    /// With `replaces`, each tensor is measured and then overwritten by the reference's.
    pub fn comparer(&self, replaces: bool) -> Comparer<'_> {
        let deviations = vec![Deviation::default(); self.pairing.len()];
        Comparer { recorded: self, replaces, deviations }
    }

    pub fn fitter<'a>(&'a self, fits: &'a mut [GainFit]) -> Fitter<'a> {
        Fitter { recorded: self, fits }
    }

    /// The layer that a tensor of the candidate belongs to, and the reference's tensor.
    fn find(&self, graph: GraphId, value: ValueId, tensor: &Tensor) -> Option<(usize, &Tensor)> {
        let layer = *self.pairing.by_candidate.get(&value)?;
        let want = self.tensors.get(&self.pairing.layers[layer].reference)?;
        (graph == self.pairing.candidate.0 && want.shape() == tensor.shape())
            .then_some((layer, want))
    }
}

impl Observer for Recorder<'_> {
    fn value(&mut self, graph: GraphId, value: ValueId, tensor: &mut Tensor) -> Result<()> {
        let (id, reference) = self.pairing.reference;
        if graph == id && self.pairing.wanted.contains(&value) {
            self.tensors.insert(value, reference.real(value, tensor.clone())?);
        }
        Ok(())
    }
}

pub struct Comparer<'a> {
    recorded: &'a Recorder<'a>,
    replaces: bool,
    pub deviations: Vec<Deviation>,
}

impl Observer for Comparer<'_> {
    fn value(&mut self, graph: GraphId, value: ValueId, tensor: &mut Tensor) -> Result<()> {
        let Some((layer, want)) = self.recorded.find(graph, value, tensor) else { return Ok(()) };
        let Pairing { candidate: (_, candidate), layers, .. } = self.recorded.pairing;
        let got = candidate.real(value, tensor.clone())?;
        let want = rescaled(unmasked(want, &got), layers[layer].gains.as_deref());
        self.deviations[layer] += Deviation::between(want.cast(), got.cast());
        if self.replaces {
            overwrite(tensor, &candidate[value], want);
        }
        Ok(())
    }
}

/// Fits each layer's gains. It replaces results too, so that earlier errors do not blur the fit.
pub struct Fitter<'a> {
    recorded: &'a Recorder<'a>,
    fits: &'a mut [GainFit],
}

impl Observer for Fitter<'_> {
    fn value(&mut self, graph: GraphId, value: ValueId, tensor: &mut Tensor) -> Result<()> {
        let Some((layer, want)) = self.recorded.find(graph, value, tensor) else { return Ok(()) };
        let Pairing { candidate: (_, candidate), reference: (_, reference), layers, .. } =
            self.recorded.pairing;
        // Nothing comes after an output that could undo a gain.
        if !reference.outputs.contains(&layers[layer].reference) {
            let fit = &mut self.fits[layer];
            let got = candidate.real(value, tensor.clone())?;
            let want = unmasked(want, &got);
            fit.add(want.shape().last().copied().unwrap_or(1), want.cast(), got.cast());
            if !fit.is_undecided() {
                overwrite(tensor, &candidate[value], rescaled(want, fit.gains().as_deref()));
            }
        }
        Ok(())
    }
}

/// `want`, with its masks as deep as those in `got`: one silences a softmax as well as the other.
fn unmasked(want: &Tensor, got: &Tensor) -> Tensor {
    let mut want = want.clone();
    for (want, &got) in want.cast_mut::<f32>().iter_mut().zip(got.cast::<f32>()) {
        if is_mask(*want) && got < 0.0 && *want < MASK_NARROWING * got {
            *want = got;
        }
    }
    want
}

fn rescaled(mut reals: Tensor, gains: Option<&[f32]>) -> Tensor {
    if let Some(gains) = gains {
        reals.cast_mut::<f32>().iter_mut().zip(gains.iter().cycle()).for_each(|(x, g)| *x *= g);
    }
    reals
}

/// A tensor that should hold infinities cannot be converted, and keeps its own values.
fn overwrite(tensor: &mut Tensor, value: &Value, reals: Tensor) {
    let slot = Slot { dtype: tensor.dtype(), affine: value.affine(), ..Slot::default() };
    if let Ok(exact) = slot.convert(reals, None) {
        *tensor = exact;
    }
}
