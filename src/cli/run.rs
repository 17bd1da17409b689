//! `quantize run`

use std::path::PathBuf;

use tflite_quantize::{ModelFile, Result, RunOptions, run_to_npz};

use super::{Console, DataArgs, Status};

#[derive(clap::Args)]
pub struct Args {
    /// The .tflite file to run, float or quantized
    model: PathBuf,
    /// Sample inputs: a file or a folder; may be repeated
    #[arg(long, value_name = "[INPUT=]PATH", required = true)]
    data: Vec<PathBuf>,
    /// The .npz file to write: one array for each output, in the output's own type
    #[arg(short, long, value_name = "OUTPUTS.npz")]
    output: PathBuf,
    /// The model to use in a .litertlm bundle, by type or position [default: the largest]
    #[arg(long, value_name = "NAME")]
    section: Option<String>,
    #[command(flatten)]
    options: RunOptions,
    #[command(flatten)]
    reading: DataArgs,
}

pub fn run(args: Args, console: &Console) -> Result<Status> {
    let model = ModelFile::open(&args.model)?.section(args.section);
    let data = args.reading.data(&args.data);
    console.claim_output(
        &args.output,
        data.files()?.iter().map(PathBuf::as_path).chain(model.path()),
    )?;
    let summary = run_to_npz(&model, &data, &args.options, console, &args.output)?;
    console.notices(&summary.notices);
    console.result(&summary)?;
    Ok(Status::Done)
}
