//! Control flow and resource variables. The interpreter runs these itself.
//!
//! Values cross their borders as raw bytes, so the quantizer keeps those borders in float.

use super::Descriptor;
use crate::model::schema::BuiltinOperator as Op;
use crate::runtime::target::Backends;
use crate::support::error::unsupported;

pub(super) const fn control(code: Op) -> Descriptor {
    Descriptor::new(code, |_| Err(unsupported!("only the interpreter can run control flow")))
        .float(Backends::CPU)
}

pub const OPERATORS: &[Descriptor] = &[
    control(Op::IF),
    control(Op::WHILE),
    control(Op::CALL_ONCE).impure(),
    control(Op::VAR_HANDLE).impure(),
    control(Op::READ_VARIABLE).impure(),
    control(Op::ASSIGN_VARIABLE).impure(),
    control(Op::STABLEHLO_COMPOSITE).float(Backends::LITERT),
    control(Op::STABLEHLO_CASE).float(Backends::BUILTIN.union(Backends::XNNPACK)),
    control(Op::STABLEHLO_REDUCE_WINDOW).float(Backends::LITERT),
];
