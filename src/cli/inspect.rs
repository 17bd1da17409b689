//! `quantize inspect`

use std::path::PathBuf;

use tflite_quantize::{ModelFile, Result, inspect};

use super::{Console, Status};

#[derive(clap::Args)]
pub struct Args {
    /// The .tflite file, from this tool or any other
    model: PathBuf,
    /// List every layer and every breach, not just the largest and the first
    #[arg(long)]
    layers: bool,
    /// The model to use in a .litertlm bundle, by type or position [default: the largest]
    #[arg(long, value_name = "NAME")]
    section: Option<String>,
}

pub fn run(args: Args, console: &Console) -> Result<Status> {
    let inspection = inspect(&ModelFile::open(&args.model)?.section(args.section))?;
    console.notices(&inspection.notices);
    match args.layers && console.shows_text() {
        true => console.print(format_args!("{inspection:#}"))?,
        false => console.result(&inspection)?,
    }
    Ok(Status::Done)
}
