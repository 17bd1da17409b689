//! A float layer with constant weights, seen as a matrix with one row for each output channel.
//!
//! A row's columns run over the taps of the window, and within each over the input channels of the
//! row's group. A depthwise layer has one group for each input channel.

use ndarray::{ArrayView3, CowArray, Ix2};

use super::{Layer, LayerKind, Site, descriptor};
use crate::model::ir::{Graph, Model, Node, NodeKey, ValueId};
use crate::model::tensor::{Tensor, element_count};
use crate::support::error::{Result, invalid};

#[derive(Clone, Copy)]
pub struct LayerView {
    pub layer: Layer,
    pub input: ValueId,
    pub weights: ValueId,
    pub bias: Option<ValueId>,
    pub output: ValueId,
    /// The axis of the weights that runs over rows.
    pub axis: usize,
    pub rows: usize,
    pub taps: usize,
    /// The input channels of one group.
    pub depth: usize,
    pub groups: usize,
}

/// Weights with one row for each output channel.
pub type Matrix<'a> = CowArray<'a, f32, Ix2>;

impl LayerView {
    /// None unless the node is a well-formed layer whose weights and output are float32.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let layer = descriptor(node)?.layer?;
        let input = node.input(layer.input)?;
        let weights = node.input(layer.weights)?;
        let (&[output], stored) = (&node.outputs[..], &graph[weights]) else { return None };
        let takes_floats = graph[input].is_float() || layer.kind == LayerKind::Table;
        let has_weights = stored.is_float() && stored.is_constant() && stored.len() > 0;
        if !(takes_floats && graph[output].is_float() && has_weights) {
            return None;
        }
        let axis = layer.channel_axis(&Site::new(graph, node));
        let rows = *stored.shape.get(axis)?;
        let channels = graph[input].shape.last().copied();
        let (taps, depth, groups) = match (layer.kind, &stored.shape[..]) {
            (LayerKind::Conv, &[_, height, width, depth]) => {
                (height * width, depth, (channels.unwrap_or(depth) / depth).max(1))
            }
            (LayerKind::Transposed, &[_, height, width, depth]) => (height * width, depth, 1),
            (LayerKind::Depthwise, &[1, height, width, _]) => {
                (height * width, 1, channels.unwrap_or(rows))
            }
            (LayerKind::Dense, &[_, _]) | (LayerKind::MatMul | LayerKind::Table, &[_, _, ..]) => {
                (1, stored.len() / rows, 1)
            }
            _ => return None,
        };
        let bias = layer.bias.and_then(|at| node.input(at)).filter(|&bias| graph[bias].len() > 0);
        let fits = bias.is_none_or(|bias| graph[bias].is_float() && graph[bias].len() == rows);
        (fits && groups > 0 && rows.is_multiple_of(groups)).then_some(Self {
            layer,
            input,
            weights,
            bias,
            output,
            axis,
            rows,
            taps,
            depth,
            groups,
        })
    }

    /// Every such layer of a model, in execution order within each graph.
    pub fn all(model: &Model) -> impl Iterator<Item = (NodeKey, Self)> {
        model.graphs().flat_map(|(id, graph)| {
            graph.nodes().filter_map(move |(at, node)| Some(((id, at), Self::of(graph, node)?)))
        })
    }

    pub fn kind(&self) -> LayerKind {
        self.layer.kind
    }

    pub fn columns(&self) -> usize {
        self.taps * self.depth
    }

    pub fn weight_count(&self) -> usize {
        self.rows * self.columns()
    }

    pub fn input_channels(&self) -> usize {
        self.groups * self.depth
    }

    /// The input channels that `row` reads.
    pub fn channels_of(&self, row: usize) -> std::ops::Range<usize> {
        let first = row / (self.rows / self.groups) * self.depth;
        first..first + self.depth
    }

    /// Whether each output is one row times one patch of the input, plus a constant.
    pub fn is_affine(&self, graph: &Graph) -> bool {
        !matches!(self.kind(), LayerKind::MatMul | LayerKind::Table)
            && self.bias.is_none_or(|bias| graph[bias].is_constant())
    }

    /// The places at which one sample applies the matrix, by the declared shapes.
    pub fn positions(&self, graph: &Graph) -> usize {
        match self.kind() {
            LayerKind::Table => 0,
            _ => graph[self.output].len() / self.rows,
        }
    }

    pub fn macs(&self, graph: &Graph) -> f64 {
        self.positions(graph) as f64 * self.weight_count() as f64
    }

    /// `weights`, which have this layer's shape, as a matrix in standard layout.
    pub fn matrix<'a>(&self, weights: &'a Tensor) -> Result<Matrix<'a>> {
        let inner = element_count(&weights.shape()[self.axis + 1..]);
        let shape = (self.columns() / inner, self.rows, inner);
        let cube = ArrayView3::from_shape(shape, weights.values()?).map(CowArray::from);
        let by_row = cube.map_err(|error| invalid!("{error}"))?.permuted_axes([1, 0, 2]);
        let by_row = match by_row.is_standard_layout() {
            true => by_row,
            false => by_row.as_standard_layout().into_owned().into(),
        };
        by_row.into_shape_with_order((self.rows, self.columns())).map_err(|e| invalid!("{e}"))
    }

    /// The elements of a matrix in the order that weights of this `shape` are stored in.
    pub fn stored_order<T: Copy>(&self, shape: &[usize], matrix: Vec<T>) -> Vec<T> {
        let inner = element_count(&shape[self.axis + 1..]);
        if inner == self.columns() {
            return matrix;
        }
        let mut stored = Vec::with_capacity(matrix.len());
        for start in (0..self.columns()).step_by(inner) {
            matrix.chunks(self.columns()).for_each(|row| stored.extend(&row[start..][..inner]));
        }
        stored
    }

    /// The constant bias, or zeros.
    pub fn bias_values(&self, graph: &Graph) -> Result<Vec<f32>> {
        match self.bias {
            Some(bias) => Ok(graph[bias].tensor()?.values()?.to_vec()),
            None => Ok(vec![0.0; self.rows]),
        }
    }
}
