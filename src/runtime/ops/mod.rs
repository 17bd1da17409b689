//! All that is known about each operator: one [`Descriptor`], in the file of its family.
//!
//! An operator without a descriptor cannot be run, and passes through the quantizer unchanged.

mod activation;
mod arithmetic;
mod cast;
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

use std::collections::HashMap;
use std::sync::LazyLock;

pub use descriptor::{Descriptor, Operands, Scales, Version, Violation, v};
pub use kernel::{Inputs, Kernel, Operand, Outputs, kernel, single};
pub use layer::{Compute, Form, Granularity, Layer, LayerForm, LayerKind, WeightType};
pub use layer_view::LayerView;
pub use layers::replace_transpose_conv_bias;
pub use movement::stablehlo::stablehlo_scatter;
pub use site::{Site, activation_bounds, activation_codes};

use crate::model::ir::Node;
use crate::model::schema::BuiltinOperator;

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
