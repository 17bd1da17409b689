//! All that is known about each operator: one [`Descriptor`], in the file of its family.
//!
//! An operator without a descriptor cannot be run, and passes through the quantizer unchanged.

mod activation;
mod arithmetic;
mod cast;
mod class;
mod control;
mod descriptor;
mod detection;
mod elementwise;
mod kernel;
mod layer;
mod layer_view;
mod layers;
mod logic;
mod movement;
mod normalization;
mod pool;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod scan;
mod search;
mod site;
mod spectral;
mod unary;
mod violation;

use std::collections::HashMap;
use std::sync::LazyLock;

pub use class::{Class, Commutes, NoiseGain};
pub use descriptor::{Descriptor, Operands, Scales, Version, v};
pub use kernel::{Inputs, Kernel, Operand, Outputs, kernel, single};
pub use layer::{Compute, Form, Granularity, Layer, LayerForm, LayerKind, WeightType};
pub use layer_view::LayerView;
pub use layers::replace_transpose_conv_bias;
pub use movement::stablehlo::stablehlo_scatter;
pub use site::{Site, activation_bounds, activation_codes};
pub use violation::{Effect, Violation};

use crate::model::ir::Node;
use crate::model::schema::{ActivationFunctionType, BuiltinOperator};

#[rustfmt::skip]
const FAMILIES: &[&[Descriptor]] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    cast::OPERATORS,
    control::OPERATORS,
    logic::OPERATORS,
    normalization::OPERATORS,
    quantize::OPERATORS,
    reduce::OPERATORS,
    resize::OPERATORS,
    scan::OPERATORS,
    unary::OPERATORS,
    layers::OPERATORS,
    pool::OPERATORS,
    movement::gather::OPERATORS,
    movement::generate::OPERATORS,
    movement::join::OPERATORS,
    movement::pad::OPERATORS,
    movement::rearrange::OPERATORS,
    movement::reshape::OPERATORS,
    movement::scatter::OPERATORS,
    movement::slice::OPERATORS,
    movement::stablehlo::OPERATORS,
    recurrent::lstm::OPERATORS,
    recurrent::rnn::OPERATORS,
    recurrent::svdf::OPERATORS,
    detection::OPERATORS,
    random::OPERATORS,
    search::OPERATORS,
    spectral::OPERATORS,
];

pub fn descriptors() -> impl Iterator<Item = &'static Descriptor> {
    FAMILIES.iter().copied().flatten()
}

pub fn descriptor(node: &Node) -> Option<&'static Descriptor> {
    static BUILTINS: LazyLock<HashMap<BuiltinOperator, &Descriptor>> =
        LazyLock::new(|| descriptors().map(|descriptor| (descriptor.code, descriptor)).collect());
    match node.code {
        BuiltinOperator::CUSTOM => {
            descriptors().find(|d| d.custom.is_some() && d.custom == node.custom_code.as_deref())
        }
        code => BUILTINS.get(&code).copied(),
    }
}

/// Whether the node's operator is of this class.
pub fn is(node: &Node, class: Class) -> bool {
    descriptor(node).is_some_and(|descriptor| descriptor.class.contains(class))
}

/// The activation that the node applies last, be it fused or the operator itself.
pub fn final_activation(node: &Node) -> ActivationFunctionType {
    descriptor(node).and_then(|descriptor| descriptor.clamp).unwrap_or(node.activation())
}
