//! Builds small float graphs with seeded weights.

use fastrand::Rng;

use crate::model::ir::{Graph, GraphId, Model, Node, Port, Signature, Value, ValueId};
use crate::model::schema::{BuiltinOperator as Op, TensorType as T, *};
use crate::model::tensor::{Element, Tensor, element_count};

/// A graph under construction. The result of each operator is named `KIND_N`, counting from 0.
pub struct Net {
    pub graph: Graph,
    pub rng: Rng,
}

impl Net {
    pub fn new(seed: u64) -> Self {
        Self { graph: Graph::default(), rng: Rng::with_seed(seed) }
    }

    /// A graph with the one float input `x`.
    pub fn with_input(shape: &[usize]) -> (Self, ValueId) {
        let mut net = Self::new(7);
        let x = net.input("x", T::FLOAT32, shape);
        (net, x)
    }

    pub fn input(&mut self, name: &str, dtype: T, shape: &[usize]) -> ValueId {
        let input = self.graph.add_value(Value::new(name, dtype, shape));
        self.graph.inputs.push(input);
        input
    }

    pub fn shape(&self, value: ValueId) -> Vec<usize> {
        self.graph[value].shape.to_vec()
    }

    pub fn width(&self, value: ValueId) -> usize {
        *self.graph[value].shape.last().unwrap()
    }

    /// The shape of `value` with another last axis.
    pub fn widened(&self, value: ValueId, width: usize) -> Vec<usize> {
        let shape = self.shape(value);
        [&shape[..shape.len() - 1], &[width]].concat()
    }

    pub fn constant<E: Element>(&mut self, shape: &[usize], values: &[E]) -> ValueId {
        let name = format!("constant_{}", self.graph.value_count());
        self.graph.add_value(Value::constant(name, Tensor::new(shape, values).unwrap()))
    }

    pub fn ints(&mut self, values: &[i32]) -> ValueId {
        self.constant(&[values.len()], values)
    }

    pub fn scalar(&mut self, value: f32) -> ValueId {
        self.constant(&[], &[value])
    }

    /// A constant of values within `peak` of zero.
    pub fn noise(&mut self, shape: &[usize], peak: f32) -> ValueId {
        let values = (0..element_count(shape)).map(|_| peak * (2.0 * self.rng.f32() - 1.0));
        let values = Vec::from_iter(values);
        self.constant(shape, &values)
    }

    /// Weights that keep the variance of `fan_in` inputs.
    pub fn weights(&mut self, shape: &[usize], fan_in: usize) -> ValueId {
        self.noise(shape, (3.0 / fan_in as f32).sqrt())
    }

    /// Replaces each element of a float constant, given its position.
    pub fn edit(&mut self, constant: ValueId, change: impl Fn(usize, f32) -> f32) {
        let old = self.graph[constant].tensor().unwrap();
        let new = old.values().unwrap().iter().enumerate().map(|(at, &x)| change(at, x));
        let new = Tensor::new(old.shape(), &Vec::from_iter(new)).unwrap();
        self.graph[constant].data = Some(new.into_bytes());
    }

    /// The node that was added last.
    pub fn last(&mut self) -> &mut Node {
        let id = *self.graph.order.last().unwrap();
        &mut self.graph[id]
    }

    /// Sets the options of the last node, and returns its first output.
    pub fn with(&mut self, options: impl Into<BuiltinOptions>) -> ValueId {
        self.last().options = options.into();
        self.last().outputs[0]
    }

    pub fn typed(&mut self, code: Op, inputs: &[ValueId], dtype: T, shape: &[usize]) -> ValueId {
        let count = self.graph.nodes().filter(|(_, node)| node.code == code).count();
        let output = self.graph.add_value(Value::new(format!("{code}_{count}"), dtype, shape));
        self.graph.push(Node::new(code, inputs, &[output]));
        match code {
            Op::ADD => self.with(AddOptions::default()),
            Op::SUB => self.with(SubOptions::default()),
            Op::MUL => self.with(MulOptions::default()),
            Op::DIV => self.with(DivOptions::default()),
            Op::SOFTMAX => self.with(SoftmaxOptions { beta: 1.0 }),
            Op::FULLY_CONNECTED => {
                self.with(FullyConnectedOptions { keep_num_dims: true, ..Default::default() })
            }
            Op::BATCH_MATMUL => self.with(BatchMatMulOptions::default()),
            Op::GATHER => self.with(GatherOptions::default()),
            Op::MEAN | Op::SUM => self.with(ReducerOptions { keep_dims: true }),
            _ => output,
        }
    }

    pub fn shaped(&mut self, code: Op, inputs: &[ValueId], shape: &[usize]) -> ValueId {
        self.typed(code, inputs, T::FLOAT32, shape)
    }

    /// An operator whose float result has the shape of its first input.
    pub fn op(&mut self, code: Op, inputs: &[ValueId]) -> ValueId {
        self.shaped(code, inputs, &self.shape(inputs[0]))
    }

    pub fn op_scalar(&mut self, code: Op, x: ValueId, scalar: f32) -> ValueId {
        let scalar = self.scalar(scalar);
        self.op(code, &[x, scalar])
    }

    /// The weights and the bias of a dense layer.
    pub fn parameters(&mut self, depth: usize, rows: usize) -> [ValueId; 2] {
        [self.weights(&[rows, depth], depth), self.noise(&[rows], 0.2)]
    }

    pub fn dense_with(&mut self, x: ValueId, [weights, bias]: [ValueId; 2]) -> ValueId {
        let shape = self.widened(x, self.shape(weights)[0]);
        self.shaped(Op::FULLY_CONNECTED, &[x, weights, bias], &shape)
    }

    pub fn dense(&mut self, x: ValueId, rows: usize) -> ValueId {
        let parameters = self.parameters(self.width(x), rows);
        self.dense_with(x, parameters)
    }

    pub fn dense_relu(&mut self, x: ValueId, rows: usize) -> ValueId {
        let linear = self.dense(x, rows);
        self.op(Op::RELU, &[linear])
    }

    pub fn conv(&mut self, x: ValueId, rows: usize, side: usize, groups: usize) -> ValueId {
        let depth = self.width(x) / groups;
        let weights = self.weights(&[rows, side, side, depth], side * side * depth);
        let bias = self.noise(&[rows], 0.2);
        self.shaped(Op::CONV_2D, &[x, weights, bias], &self.widened(x, rows));
        self.with(Conv2DOptions { stride_w: 1, stride_h: 1, ..Default::default() })
    }

    pub fn depthwise(&mut self, x: ValueId, multiplier: usize, dilation: i32) -> ValueId {
        let rows = self.width(x) * multiplier;
        let weights = self.weights(&[1, 3, 3, rows], 9);
        let bias = self.noise(&[rows], 0.2);
        self.shaped(Op::DEPTHWISE_CONV_2D, &[x, weights, bias], &self.widened(x, rows));
        self.with(DepthwiseConv2DOptions {
            stride_w: 1,
            stride_h: 1,
            depth_multiplier: multiplier as i32,
            dilation_w_factor: dilation,
            dilation_h_factor: dilation,
            ..Default::default()
        })
    }

    /// Doubles the height and the width.
    pub fn transposed_conv(&mut self, x: ValueId, rows: usize) -> ValueId {
        let [batch, height, width, depth] = self.shape(x)[..] else { panic!("not an image") };
        let shape = [batch, 2 * height, 2 * width, rows];
        let sizes = self.ints(&shape.map(|len| len as i32));
        let weights = self.weights(&[rows, 2, 2, depth], depth);
        let bias = self.noise(&[rows], 0.2);
        self.shaped(Op::TRANSPOSE_CONV, &[sizes, weights, x, bias], &shape);
        self.last().version = 3;
        self.with(TransposeConvOptions { stride_w: 2, stride_h: 2, ..Default::default() })
    }

    /// Pools windows of `side` by `side`, without padding.
    pub fn pool(&mut self, code: Op, x: ValueId, side: usize) -> ValueId {
        let [batch, height, width, depth] = self.shape(x)[..] else { panic!("not an image") };
        self.shaped(code, &[x], &[batch, height / side, width / side, depth]);
        let side = side as i32;
        self.with(Pool2DOptions {
            padding: Padding::VALID,
            stride_w: side,
            stride_h: side,
            filter_width: side,
            filter_height: side,
            ..Default::default()
        })
    }

    pub fn reshape(&mut self, x: ValueId, shape: &[usize]) -> ValueId {
        let sizes = self.ints(&Vec::from_iter(shape.iter().map(|&len| len as i32)));
        self.shaped(Op::RESHAPE, &[x, sizes], shape)
    }

    /// Joins along the last axis.
    pub fn concat(&mut self, parts: &[ValueId]) -> ValueId {
        let shape = self.widened(parts[0], parts.iter().map(|&part| self.width(part)).sum());
        self.shaped(Op::CONCATENATION, parts, &shape);
        self.with(ConcatenationOptions { axis: shape.len() as i32 - 1, ..Default::default() })
    }

    /// Reduces the last axis to one element.
    pub fn reduce(&mut self, code: Op, x: ValueId) -> ValueId {
        let axis = self.ints(&[self.shape(x).len() as i32 - 1]);
        self.shaped(code, &[x, axis], &self.widened(x, 1))
    }

    /// A layer norm, decomposed as converters do it.
    pub fn norm(&mut self, x: ValueId) -> ValueId {
        let mean = self.reduce(Op::MEAN, x);
        let squares = self.op(Op::SQUARED_DIFFERENCE, &[x, mean]);
        let variance = self.reduce(Op::MEAN, squares);
        let shifted = self.op_scalar(Op::ADD, variance, 1e-5);
        let factor = self.op(Op::RSQRT, &[shifted]);
        let centred = self.op(Op::SUB, &[x, mean]);
        self.op(Op::MUL, &[centred, factor])
    }

    /// A node that runs subgraphs, with one result like each of `like`.
    pub fn call(&mut self, code: Op, inputs: &[ValueId], like: &[ValueId]) -> Vec<ValueId> {
        let result = |&id: &ValueId| {
            self.graph.add_value(self.graph[id].sibling("_result", self.graph[id].dtype))
        };
        let outputs = Vec::from_iter(like.iter().map(result));
        self.graph.push(Node::new(code, inputs, &outputs));
        outputs
    }

    pub fn finish(mut self, outputs: &[ValueId]) -> Graph {
        self.graph.outputs = outputs.to_vec();
        self.graph
    }

    pub fn model(self, outputs: &[ValueId]) -> Model {
        signed(vec![self.finish(outputs)], &["main"])
    }
}

/// A model whose first graphs have the signatures `keys`. Their outputs are `y0`, `y1` and so on.
pub fn signed(graphs: Vec<Graph>, keys: &[&str]) -> Model {
    let signature = |(index, (key, graph)): (usize, (&&str, &Graph))| {
        let input = |&value: &ValueId| Port { name: graph[value].name.to_string(), value };
        let output = |(at, &value): (usize, &ValueId)| Port { name: format!("y{at}"), value };
        Signature {
            key: key.to_string(),
            graph: GraphId::new(index),
            inputs: graph.inputs.iter().map(input).collect(),
            outputs: graph.outputs.iter().enumerate().map(output).collect(),
        }
    };
    let signatures = keys.iter().zip(&graphs).enumerate().map(signature).collect();
    Model { graphs, signatures, ..Model::default() }
}

/// Two dense layers with a ReLU between them.
pub fn perceptron() -> Model {
    let (mut net, x) = Net::with_input(&[1, 64]);
    let hidden = net.dense_relu(x, 128);
    let y = net.dense(hidden, 64);
    net.model(&[y])
}
