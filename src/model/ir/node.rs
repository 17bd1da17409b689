//! One operator, with TFLite's own code and options.

use std::sync::Arc;

use bytes::Bytes;

use super::{GraphId, ValueId};
use crate::model::schema::{
    ActivationFunctionType, BuiltinOperator, BuiltinOptions, BuiltinOptions2, CustomOptionsFormat,
    OptionsTable,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub code: BuiltinOperator,
    pub custom_code: Option<Arc<str>>,
    /// The version in the source file. The exporter raises it where the form needs more.
    pub version: i32,
    /// `None` stands for an optional input that was left out.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<ValueId>,
    pub intermediates: Vec<ValueId>,
    pub options: BuiltinOptions,
    pub options_2: Option<Arc<BuiltinOptions2>>,
    pub custom_options: Bytes,
    pub custom_options_format: CustomOptionsFormat,
    pub mutating_variable_inputs: Vec<bool>,
    pub debug_metadata_index: Option<i32>,
}

/// The options tables that hold an activation applied to the operator's output.
macro_rules! fused_activation {
    ($options:expr, $table:ident => $field:expr) => {{
        use BuiltinOptions as B;
        match $options {
            B::Conv2DOptions($table) => Some($field),
            B::Conv3DOptions($table) => Some($field),
            B::DepthwiseConv2DOptions($table) => Some($field),
            B::TransposeConvOptions($table) => Some($field),
            B::FullyConnectedOptions($table) => Some($field),
            B::Pool2DOptions($table) => Some($field),
            B::AddOptions($table) => Some($field),
            B::SubOptions($table) => Some($field),
            B::MulOptions($table) => Some($field),
            B::DivOptions($table) => Some($field),
            B::ConcatenationOptions($table) => Some($field),
            B::L2NormOptions($table) => Some($field),
            _ => None,
        }
    }};
}

impl Node {
    pub fn new(code: BuiltinOperator, inputs: &[ValueId], outputs: &[ValueId]) -> Self {
        let inputs = inputs.iter().copied().map(Some).collect();
        Self { code, version: 1, inputs, outputs: outputs.to_vec(), ..Self::default() }
    }

    pub fn with(self, options: impl Into<BuiltinOptions>) -> Self {
        Self { options: options.into(), ..self }
    }

    /// The builtin's name, or the custom code.
    pub fn kind(&self) -> String {
        match &self.custom_code {
            Some(custom) if self.code == BuiltinOperator::CUSTOM => custom.to_string(),
            _ => self.code.to_string(),
        }
    }

    pub fn input(&self, position: usize) -> Option<ValueId> {
        self.inputs.get(position).copied().flatten()
    }

    /// The inputs that are present.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().copied().flatten()
    }

    /// The options, or their defaults if the node has none of this type.
    pub fn options<T: OptionsTable>(&self) -> T {
        T::of(&self.options).cloned().unwrap_or_default()
    }

    pub fn activation(&self) -> ActivationFunctionType {
        fused_activation!(&self.options, table => table.fused_activation_function)
            .unwrap_or_default()
    }

    pub fn activation_mut(&mut self) -> Option<&mut ActivationFunctionType> {
        fused_activation!(&mut self.options, table => &mut table.fused_activation_function)
    }

    /// Does nothing to a node that cannot hold one.
    pub fn set_activation(&mut self, activation: ActivationFunctionType) {
        if let Some(slot) = self.activation_mut() {
            *slot = activation;
        }
    }

    /// The subgraphs that the options name: condition before body, `then` before `else`.
    pub fn callees(&self) -> Vec<GraphId> {
        use {BuiltinOptions as A, BuiltinOptions2 as B};
        let indices = match (&self.options, self.options_2.as_deref()) {
            (A::IfOptions(o), _) => vec![o.then_subgraph_index, o.else_subgraph_index],
            (A::WhileOptions(o), _) => vec![o.cond_subgraph_index, o.body_subgraph_index],
            (A::CallOnceOptions(o), _) => vec![o.init_subgraph_index],
            (A::CallOptions(o), _) => vec![o.subgraph as i32],
            (_, Some(B::StableHLOCompositeOptions(o))) => vec![o.decomposition_subgraph_index],
            (_, Some(B::StablehloWhileOptions(o))) => {
                vec![o.cond_subgraph_index, o.body_subgraph_index]
            }
            (_, Some(B::StablehloCaseOptions(o))) => o.branch_subgraph_indices.clone(),
            (_, Some(B::StablehloCustomCallOptions(o))) => o.called_computations.clone(),
            (_, Some(B::StablehloReduceOptions(o))) => vec![o.body_subgraph_index],
            (_, Some(B::StablehloReduceWindowOptions(o))) => vec![o.body_subgraph_index],
            (_, Some(B::StablehloScatterOptions(o))) => vec![o.update_computation_subgraph_index],
            (_, Some(B::StablehloSortOptions(o))) => vec![o.comparator_subgraph_index],
            _ => vec![],
        };
        indices.into_iter().map(|index| GraphId::new(index as usize)).collect()
    }
}
