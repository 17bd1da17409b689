//! The facts about one operator that the rest of the program acts on.

use super::{Class, Commutes, Compute, Kernel, Layer, NoiseGain, Site, Violation};
use crate::model::ir::{Graph, NodeId, ValueId};
use crate::model::numeric::{Affine, Range};
use crate::model::schema::{ActivationFunctionType as Activation, BuiltinOperator, TensorType};
use crate::runtime::target::Backends;
use crate::support::error::Result;

/// Rewrites an operator's weights, biases and state, given the ranges seen of its state.
pub type LowerState =
    fn(&mut Graph, NodeId, Compute, &dyn Fn(ValueId) -> Option<Range>) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Descriptor {
    pub code: BuiltinOperator,
    pub custom: Option<&'static str>,
    /// Builds the kernel for whatever types the node has. It must not use the thread pool.
    pub prepare: fn(&Site) -> Result<Kernel>,
    /// The inputs that carry real numbers, as opposed to shapes, axes and indices. The integer
    /// form quantizes those of them that are float, and every float output.
    pub data: Operands,
    pub scales: Scales,
    pub class: Class,
    /// The fused activation that does the same.
    pub clamp: Option<Activation>,
    /// The inputs beyond which its result no longer changes, as far as int8 can tell.
    pub domain: Range,
    pub noise_gain: NoiseGain,
    pub commutes: Commutes,
    /// Who runs the operator on floats, or on plain integers if it has no float form.
    pub float: Backends,
    /// Who computes the int8 form correctly.
    pub int8: Backends,
    /// Who computes the int16 form correctly.
    pub int16: Backends,
    /// The types of data that TFLite Micro takes besides float32, int8 and int16, where known.
    pub micro_types: Option<&'static [TensorType]>,
    /// The back ends that fail this particular node in the given integer form, and why. It is
    /// asked of the float node, so it goes by shapes and options.
    pub refusals: fn(&Site, Compute) -> Vec<Violation>,
    /// The least output scale that the runtimes accept, given the scales of the data inputs.
    pub least_output_scale: fn(&[f32], Compute) -> f32,
    /// Why int8 is known to ruin this operator's result, although runtimes have a kernel.
    pub fragile: Option<&'static str>,
    pub layer: Option<Layer>,
    /// For recurrent operators. It is called once the data input and output have their final types.
    pub lower_state: Option<LowerState>,
    /// Whether the node may neither be folded nor dropped: it has effects, or draws random numbers.
    pub impure: bool,
    /// What the node, as it stands in a file, breaks beyond what the other fields say.
    pub violations: fn(&Site) -> Vec<Violation>,
    int8_version: Version,
    int16_version: Version,
    form_version: fn(&Site) -> Version,
}

/// A set of input positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operands {
    All,
    At(&'static [usize]),
}

impl Operands {
    pub fn contains(self, position: usize) -> bool {
        match self {
            Self::All => true,
            Self::At(positions) => positions.contains(&position),
        }
    }
}

/// How the integer form ties the parameters of its outputs to those of its inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scales {
    /// The kernel rescales.
    Free,
    /// All data share one scale and zero point, and each output element is one of the input
    /// elements, or zero. Clipping the inputs is then the same as clipping the output.
    Selected,
    /// All data share one scale and zero point, and outputs are averages of inputs.
    Averaged,
    /// The kernel dictates the output's parameters.
    Fixed { int8: Affine, int16: Affine },
}

/// An operator version, with the first runtime release that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub number: i32,
    pub release: [u32; 2],
}

/// Version `number`, first released in `major.minor`.
pub const fn v(number: i32, major: u32, minor: u32) -> Version {
    Version { number, release: [major, minor] }
}

impl Version {
    pub const FIRST: Self = v(1, 1, 5);
}

macro_rules! setters {
    ($($field:ident: $type:ty => $value:expr;)*) => {$(
        pub const fn $field(mut self, $field: $type) -> Self {
            self.$field = $value;
            self
        }
    )*};
}

impl Descriptor {
    /// An operator that LiteRT runs on floats only, with data in its first input.
    pub const fn new(code: BuiltinOperator, prepare: fn(&Site) -> Result<Kernel>) -> Self {
        Self {
            code,
            custom: None,
            prepare,
            data: Operands::At(&[0]),
            scales: Scales::Free,
            class: Class::empty(),
            clamp: None,
            domain: Range::ALL,
            noise_gain: NoiseGain::ByScales,
            commutes: Commutes::None,
            float: Backends::LITERT,
            int8: Backends::NONE,
            int16: Backends::NONE,
            micro_types: None,
            refusals: |_, _| Vec::new(),
            least_output_scale: |_, _| 0.0,
            fragile: None,
            layer: None,
            lower_state: None,
            impure: false,
            violations: |_| Vec::new(),
            int8_version: Version::FIRST,
            int16_version: Version::FIRST,
            form_version: |_| Version::FIRST,
        }
    }

    setters! {
        custom: &'static str => Some(custom);
        data: Operands => data;
        scales: Scales => scales;
        class: Class => class;
        clamp: Activation => Some(clamp);
        domain: Range => domain;
        noise_gain: NoiseGain => noise_gain;
        commutes: Commutes => commutes;
        float: Backends => float;
        micro_types: &'static [TensorType] => Some(micro_types);
        refusals: fn(&Site, Compute) -> Vec<Violation> => refusals;
        least_output_scale: fn(&[f32], Compute) -> f32 => least_output_scale;
        fragile: &'static str => Some(fragile);
        layer: Layer => Some(layer);
        lower_state: LowerState => Some(lower_state);
        violations: fn(&Site) -> Vec<Violation> => violations;
        form_version: fn(&Site) -> Version => form_version;
    }

    pub const fn int8(self, int8: Backends, int8_version: Version) -> Self {
        Self { int8, int8_version, ..self }
    }

    pub const fn int16(self, int16: Backends, int16_version: Version) -> Self {
        Self { int16, int16_version, ..self }
    }

    pub const fn impure(self) -> Self {
        Self { impure: true, ..self }
    }

    /// The type of the node's first data input.
    pub fn data_type(&self, site: &Site) -> Option<TensorType> {
        let position =
            (0..site.node.inputs.len()).find(|&position| self.data.contains(position))?;
        let position = self.layer.map_or(position, |layer| layer.input);
        site.optional_input(position).map(|value| value.dtype)
    }

    /// The version that the node needs as it stands.
    pub fn version(&self, site: &Site) -> Version {
        let by_type = match self.data_type(site) {
            Some(TensorType::INT8) => self.int8_version,
            Some(TensorType::INT16) => self.int16_version,
            _ => Version::FIRST,
        };
        by_type.max((self.form_version)(site))
    }
}
