//! A model as text, one node to a line.

use std::fmt::{self, Display, Formatter};

use super::{Details, Graph, Model, Value};
use crate::model::schema::ActivationFunctionType;
use crate::support::error::Printable;

impl Display for Model {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.graphs().try_for_each(|(id, graph)| write!(f, "graph {id:?}\n{graph}"))
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for &input in &self.inputs {
            writeln!(
                f,
                "  {input:?}: {} = input \"{}\"",
                self[input],
                Printable(&self[input].name)
            )?;
        }
        for (_, node) in self.nodes() {
            let outputs: Vec<_> =
                node.outputs.iter().map(|&id| format!("{id:?}: {}", self[id])).collect();
            let operand = |input: &Option<_>| match *input {
                Some(id) if Value::is_constant(&self[id]) => format!("const {}", self[id]),
                Some(id) => format!("{id:?}"),
                None => "_".to_owned(),
            };
            let callees = node.callees().into_iter().map(|callee| format!("{callee:?}"));
            let operands: Vec<_> = node.inputs.iter().map(operand).chain(callees).collect();
            write!(
                f,
                "  {} = {}({})",
                outputs.join(", "),
                Printable(&node.kind()),
                operands.join(", ")
            )?;
            if node.activation() != ActivationFunctionType::NONE {
                write!(f, " {}", node.activation())?;
            }
            writeln!(f, " \"{}\"", Printable(self.name_of(node)))?;
        }
        writeln!(f, "  return {:?}", self.outputs)
    }
}

/// The type alone, such as `INT8[1, 10]<0.0039, -128>`.
impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        match (self.affine(), self.coding()) {
            (Some(affine), _) => write!(f, "<{}, {}>", affine.scale, affine.zero_point),
            (_, Some(quantization)) => match quantization.details {
                Details::Blockwise { block_size, .. } => write!(f, "<blocks of {block_size}>"),
                _ => write!(f, "<axis {}>", quantization.axis),
            },
            _ => Ok(()),
        }
    }
}
