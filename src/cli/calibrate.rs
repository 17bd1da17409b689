//! The `calibrate` job.

use std::path::PathBuf;

use tflite_quantize::{Error, ErrorKind, ModelFile, Result};

use super::{Console, DataArgs, Status};

#[derive(clap::Args)]
pub struct Args {
    /// The float .tflite file
    model: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Sample inputs: a file or a folder; may be repeated
    #[arg(long, value_name = "[INPUT=]PATH")]
    calibration: Vec<PathBuf>,
    // Last, as the help heading that it opens runs on.
    #[command(flatten)]
    reading: DataArgs,
}

pub fn run(args: Args, console: &Console) -> Result<Status> {
    let (model, data) = (ModelFile::open(&args.model)?, args.reading.data(&args.calibration));
    console.claim_output(&args.output, data.paths().chain(model.path()))?;
    // `console` is the job's `Progress`; end with `console.notices(..)` and `console.result(..)`.
    console.warn("this job is a placeholder");
    Err(Error::new(ErrorKind::Unsupported, "nothing was written"))
}
