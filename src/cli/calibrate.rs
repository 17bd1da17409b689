//! `quantize calibrate`

use std::path::PathBuf;

use tflite_quantize::{ModelFile, Result, calibrate};

use super::{Console, DataArgs, Status};

#[derive(clap::Args)]
pub struct Args {
    /// The float .tflite file
    model: PathBuf,
    /// Sample inputs: a file or a folder; may be repeated
    #[arg(long, value_name = "[INPUT=]PATH", required = true)]
    calibration: Vec<PathBuf>,
    /// The statistics file to write, for --statistics
    #[arg(short, long, value_name = "STATS")]
    output: PathBuf,
    #[command(flatten)]
    reading: DataArgs,
}

pub fn run(args: Args, console: &Console) -> Result<Status> {
    let model = ModelFile::open(&args.model)?;
    let data = args.reading.data(&args.calibration);
    console.claim_output(
        &args.output,
        data.files()?.iter().map(PathBuf::as_path).chain(model.path()),
    )?;
    let calibration = calibrate(&model, &data, console)?;
    calibration.save(&args.output)?;
    console.notices(&calibration.notices);
    console.result(&calibration)?;
    Ok(Status::Done)
}
